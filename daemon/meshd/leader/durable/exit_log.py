"""What the replicas of a service printed. Only the latest is kept, so that a crash loop stays small."""

from typing import NamedTuple

from meshd_protocol.limits import MIB

_LEAST_EXITS = 100
_EXITS_A_REPLICA = 3
_MOST_BYTES = 64 * MIB


class Exit(NamedTuple):
    seq: int
    size: int
    # The object that holds the batch's body, if it is not in the batch.
    spilled: str | None


def surplus(exits: list[Exit], replicas: int, through_seq: int) -> list[Exit]:
    """The oldest exits, which are to go. A replay needs those after a snapshot's `through_seq`."""
    count, size = len(exits) - _LEAST_EXITS - _EXITS_A_REPLICA * replicas, sum(each.size for each in exits)
    going: list[Exit] = []
    for each in exits[:-1]:
        if each.seq > through_seq or (len(going) >= count and size <= _MOST_BYTES):
            break
        going.append(each)
        size -= each.size
    return going
