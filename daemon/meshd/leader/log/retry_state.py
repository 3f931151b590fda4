"""The past runs of unsettled items, and what they add up to: attempts spent, and evidence of crashes."""

from functools import cached_property
from typing import Literal

from meshd_protocol.models import WireModel
from meshd_protocol.ranges import Ranges

CRASH_LIMIT = 3
# A member that was lost under the item before, or that may only be asleep, says little about the item.
_WEAK_LOSSES_FOR_ONE = 4


class PastRun(WireModel):
    """A run that gave no result. A `failed` one costs an attempt, `forgiven` if its member is then marked."""

    member: str
    # For a loss, the `Incarnation.label` of the daemon that was lost.
    lease: str = ""
    ending: Literal["failed", "forgiven", "lost", "outgrew"]
    # The memory that it outgrew, which costs no attempt.
    memory: int = 0
    # A loss long into the run, of a daemon that has not been seen to have died.
    doubtful: bool = False


class RetryState(WireModel):
    """Unsettled items that share one history."""

    items: Ranges
    tries: tuple[PastRun, ...] = ()
    # Only counted: they cost nothing and say nothing about a member, and there is no limit to them.
    evictions: int = 0

    def of(self, items: Ranges) -> "RetryState":
        return RetryState(items=items, tries=self.tries, evictions=self.evictions)

    @property
    def starts(self) -> int:
        return len(self.tries) + self.evictions

    @cached_property
    def charged(self) -> int:
        return sum(each.ending == "failed" for each in self.tries)

    @cached_property
    def crashes(self) -> int:
        """The evidence that its items take members down, counted in members."""
        losses = [each for each in self.tries if each.ending == "lost"]
        members = {each.member for each in losses if each.lease and not each.doubtful}
        strong = len(members) + sum(not each.lease for each in losses)
        return strong + (len(losses) - strong) // _WEAK_LOSSES_FOR_ONE

    @cached_property
    def failed_on(self) -> frozenset[str]:
        return frozenset(each.member for each in self.tries if each.ending in ("failed", "forgiven"))

    @cached_property
    def outgrew(self) -> int:
        return max((each.memory for each in self.tries), default=0)

    def after(self, latest: PastRun) -> "RetryState":
        return RetryState(items=self.items, tries=(*self.tries, latest), evictions=self.evictions)

    def evicted(self) -> "RetryState":
        return RetryState(items=self.items, tries=self.tries, evictions=self.evictions + 1)

    def forgiven_on(self, member: str) -> "RetryState":
        def forgiven(each: PastRun) -> PastRun:
            refund = each.member == member and each.ending == "failed"
            return PastRun(member=member, lease=each.lease, ending="forgiven") if refund else each

        return RetryState(items=self.items, tries=tuple(map(forgiven, self.tries)), evictions=self.evictions)

    def without_losses(self, start: str | None = None) -> "RetryState":
        """Drops the losses of one daemon's start, or all. Each still counts as a start of the items."""
        tries = tuple(each for each in self.tries if each.ending != "lost" or start not in (None, each.lease))
        return RetryState(items=self.items, tries=tries, evictions=self.starts - len(tries))

    def with_death_of(self, start: str) -> "RetryState":
        sure = {"doubtful": False}
        tries = (each.model_copy(update=sure) if each.lease == start else each for each in self.tries)
        return RetryState(items=self.items, tries=tuple(tries), evictions=self.evictions)

    def ran_under(self, lease: str) -> bool:
        return any(each.lease == lease for each in self.tries)


def split_by_items(retries: list[RetryState], items: Ranges) -> tuple[list[RetryState], list[RetryState]]:
    """Returns the retry states without `items`, and those of `items`."""
    kept, taken = [], []
    for retry in retries:
        if common := retry.items & items:
            taken.append(retry.of(common))
            if rest := retry.items - common:
                kept.append(retry.of(rest))
        else:
            kept.append(retry)
    return kept, taken
