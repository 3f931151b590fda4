"""How much room each stream gets.

The server sets a stream's room aside, and without a limit of its own it grants three quarters of the disk's
free space at each start. A store that took all of that could not be opened again once it had filled. So a
fleet takes half of what the server would grant, and meshd's own servers are told to grant twice their room.
"""

from meshd_protocol.limits import GIB, MIB

GRANT_A_BYTE = 2
# For each of the streams that hold the leader's own data: a share of the room, the least and the most. The
# least holds what can be written between two snapshots. Most of it stays empty.
_OWN = {
    "journal": (1 / 32, 48 * MIB, GIB // 2),
    "submissions": (1 / 32, 48 * MIB, GIB // 2),
    "snapshots": (1 / 16, 16 * MIB, 4 * GIB),
}
_MIN_DATA = 12 * MIB
# Of the disk's free space and the store's own files together, what is left to the machine's owner.
_OWNERS_SHARE = 1 / 4


def stream_sizes(grant: int) -> dict[str, int]:
    """By role. `grant` is all that the server would set aside for this fleet."""
    room = grant // GRANT_A_BYTE
    own = {role: int(min(max(least, room * share), most)) for role, (share, least, most) in _OWN.items()}
    data = max(_MIN_DATA, min(room - sum(own.values()) // 2, grant - sum(own.values())))
    return own | {"results": data // 3, "objects": data - data // 3}


def grant_for_disk(*, free: int, stored: int, set_aside: int) -> int:
    """A server's `max_file_store`. It covers what is `set_aside` already, or those streams would not open."""
    room = int((free + stored) * (1 - _OWNERS_SHARE))
    return max(GRANT_A_BYTE * room, set_aside + set_aside // 4 + 128 * MIB)
