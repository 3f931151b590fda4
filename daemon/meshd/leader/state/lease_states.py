"""The states of a lease and of a gang, and every transition between them.

Leases are soft state. The leader grants one, and from then on believes its holder's heartbeats. A new
leader knows none, and adopts those that heartbeats list. Whatever its state, a lease keeps its items out
of the job's queue until it has `ENDED`, which it does when it has no items left.

`LeaseTable` makes every transition, and refuses one that is not listed here.
"""

from collections.abc import Mapping, Set
from enum import Enum, auto
from typing import TypeVar

State = TypeVar("State", "LeaseState", "GangState")


class LeaseState(Enum):
    # This leader granted it, and no heartbeat has listed it yet.
    GRANTED = auto()
    # Known only from the journal: its holder led the last epoch, and has not been heard since.
    UNCONFIRMED = auto()
    # A heartbeat has listed it. An adopted lease begins here.
    HELD = auto()
    # A gang's part that has been told to start since a heartbeat last listed it.
    STARTING = auto()
    # Its holder is being told to stop it.
    REVOKED = auto()
    # A lost member's `no_overlap` lease, which may still run. It has no slot, and waits out its period.
    EXPIRING = auto()
    ENDED = auto()


_STOPPING = {LeaseState.REVOKED, LeaseState.EXPIRING, LeaseState.ENDED}
LEASE_TRANSITIONS: Mapping[LeaseState, Set[LeaseState]] = {
    LeaseState.GRANTED: {LeaseState.HELD, *_STOPPING},
    # Its holder's first heartbeat ends it, and what that lists is adopted afresh.
    LeaseState.UNCONFIRMED: _STOPPING,
    LeaseState.HELD: {LeaseState.STARTING, *_STOPPING},
    # A part that is listed as still waiting has missed its start, and is told again.
    LeaseState.STARTING: {LeaseState.HELD, *_STOPPING},
    LeaseState.REVOKED: {LeaseState.EXPIRING, LeaseState.ENDED},
    LeaseState.EXPIRING: {LeaseState.ENDED},
    LeaseState.ENDED: set(),
}
# The states in which a member that this leader hears runs the lease, or is about to.
ACTIVE = frozenset({LeaseState.GRANTED, LeaseState.HELD, LeaseState.STARTING})


class GangState(Enum):
    # Its parts came from heartbeats or the journal, and it has not yet been seen whole.
    ADOPTED = auto()
    # Its parts take their claims, and run nothing until heartbeats have listed them all.
    WAITING = auto()
    RUNNING = auto()
    # It has lost a part, so the others are being stopped.
    BROKEN = auto()
    # Broken, and an eviction or a loss has been counted against its item. Further ones do not count.
    INTERRUPTED = auto()
    ENDED = auto()


BREAKING_UP = frozenset({GangState.BROKEN, GangState.INTERRUPTED})
GANG_TRANSITIONS: Mapping[GangState, Set[GangState]] = {
    GangState.ADOPTED: {GangState.WAITING, GangState.RUNNING, *BREAKING_UP},
    GangState.WAITING: {GangState.RUNNING, *BREAKING_UP},
    GangState.RUNNING: {GangState.ENDED, *BREAKING_UP},
    GangState.BROKEN: {GangState.INTERRUPTED, GangState.ENDED},
    GangState.INTERRUPTED: {GangState.ENDED},
    GangState.ENDED: set(),
}


def checked(old: State, new: State) -> State:
    """Returns `new` if `old` may become it. Any other move is a fault in the leader, and ends its term."""
    allowed = LEASE_TRANSITIONS[old] if isinstance(old, LeaseState) else GANG_TRANSITIONS[old]
    if new is not old and new not in allowed:
        raise AssertionError(f"{old} cannot become {new}")
    return new
