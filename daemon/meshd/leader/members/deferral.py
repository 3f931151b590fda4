"""Holds a heartbeat back until the results that it names are folded. Before that, it would requeue them."""

from collections.abc import Callable
from heapq import heappop, heappush

from meshd.leader.books import Member
from meshd.leader.events import CatchUp
from meshd.leader.term import Term
from meshd_protocol.messages import Heartbeat


class Deferral:
    def __init__(self, term: Term, reconcile: Callable[[Member, Heartbeat], None]) -> None:
        self._term = term
        self._reconcile = reconcile
        self._catch_ups = 0
        self._caught_up = 0
        self._deferring: dict[str, Member] = {}
        # A heap of the results sequence that each of them waits for.
        self._awaiting: list[tuple[int, str]] = []

    def add(self, member: Member, heartbeat: Heartbeat) -> None:
        # The oldest is kept, so that a leader that lags still gets to believe one of them.
        member.deferred[1:] = []
        member.deferred.append((heartbeat, self._catch_ups + 1))
        self._believe(member)
        self._catch_up()

    def caught_up(self) -> None:
        self._caught_up = self._catch_ups
        deferring, self._awaiting = list(self._deferring.values()), []
        for member in deferring:
            self._believe(member)
        self._catch_up()

    def folded(self) -> None:
        while self._awaiting and self._awaiting[0][0] <= self._term.ledger.results_seq:
            if member := self._deferring.get(heappop(self._awaiting)[1]):
                self._believe(member)

    def _believe(self, member: Member) -> None:
        """Reconciles the heartbeats whose results have been folded."""
        while member.deferred:
            heartbeat, catch_up = member.deferred[0]
            folded = heartbeat.results_seq <= self._term.ledger.results_seq
            # That sequence never comes if it was purged, or belongs to a store that was wiped.
            if not (folded or catch_up <= self._caught_up or _unchanged(member.checked, heartbeat)):
                self._deferring[member.name] = member
                heappush(self._awaiting, (heartbeat.results_seq, member.name))
                return
            del member.deferred[0]
            member.checked = heartbeat
            self._reconcile(member, heartbeat)
        self._deferring.pop(member.name, None)

    def _catch_up(self) -> None:
        if self._deferring and self._caught_up == self._catch_ups:
            self._catch_ups += 1
            self._term.at_once.append(CatchUp())


def _unchanged(old: Heartbeat | None, new: Heartbeat) -> bool:
    """The sequence alone does not show that: a store that was rolled back gives it out again."""
    if old is None:
        return False
    return (old.results_seq, old.serial, old.leases) == (new.results_seq, new.serial, new.leases)
