"""Works out which of a member's slots have to end before a job fits there."""

from dataclasses import dataclass

from meshd.leader.state.entities import Member, OpenJob, Slot
from meshd.scheduling.claims import claim_for
from meshd_protocol.claims import Claim


@dataclass(frozen=True)
class Target:
    """A member to reserve, and what the job will claim there."""

    member: Member
    claim: Claim
    # The age of the oldest lease that has to end. What has run long is likely to go on.
    cost: float = 0
    # Whether the end of that one slot alone would make room, and whether the end of any would.
    one_suffices: bool = False
    any_suffices: bool = False


def target_on(member: Member, job: OpenJob, now: float) -> Target | None:
    """Finds what the job would claim on the member once the fewest and youngest slots have ended."""
    document, view, capacity = job.scheduling_class.document, member.view, member.capacity.copy()
    if claim := claim_for(document, view, capacity):
        return Target(member, claim, 0, one_suffices=True, any_suffices=True)
    slots = sorted(passing_slots(member, job), key=lambda slot: -slot.leases[0].since)
    suffices = {}
    for kind, ended in {_kind(slot): slot.claim for slot in slots}.items():
        capacity.remove(ended)
        suffices[kind] = claim_for(document, view, capacity) is not None
        capacity.add(ended)
    for slot in slots:
        capacity.remove(slot.claim)
        if claim := claim_for(document, view, capacity):
            return Target(
                member, claim, now - slot.leases[0].since, suffices[_kind(slot)], all(suffices.values())
            )
    return None


def passing_slots(member: Member, job: OpenJob) -> list[Slot]:
    """The slots that are worth waiting for. The end of the job's own would gain it nothing."""
    return [slot for slot in member.slots.values() if slot.job is not job and not slot.permanent]


def _kind(slot: Slot) -> tuple[object, ...]:
    return slot.job.scheduling_class, *(each.key for each in slot.claim.devices)
