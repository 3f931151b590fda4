"""How many items go into one lease. A lease fills one slot, so the least is one call: an item, or a batch."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

from meshd_protocol.chunks import AppendedChunk
from meshd_protocol.limits import KIB
from meshd_protocol.ranges import Ranges

TARGET_SECONDS = 0.25
# A runner hands back the items it has not started once a lease has taken this long.
OVERRUN_SECONDS = 2 * TARGET_SECONDS
# A lease with less work than this costs more in messages than a shorter tail saves.
_WORTHWHILE_SECONDS = 0.03
_LEASES_A_SECOND = 250
# About what the leader and the member spend on a lease.
_MIN_SECONDS = 0.008
_MIN_OVERRUN_SECONDS = 0.08
_GROWTH = 8
_MAX_ITEMS = 250_000
# A few stored batches. More would hold the daemon up while it packs them.
_MAX_BYTES = 1500 * KIB
# A member holds a lease's inputs in memory. Only to fill one batch does it take more than a few chunks.
_MAX_CHUNKS = 4
_MAX_CHUNKS_A_BATCH = 256
# Appended chunks can be as small as one input.
_MAX_APPENDED, _MAX_APPENDED_BYTES = 16, 1024 * KIB


@dataclass(frozen=True)
class Pace:
    """How a job's items have gone on one member."""

    item_seconds: float
    item_bytes: float
    # The most items that came back in one batch. Growth from here bounds the cost of a wrong guess.
    proven: int


def target_seconds(fleet_slots: int) -> float:
    """How long a lease should run. It grows as the fleet fills, which bounds the leader's message rate."""
    return max(TARGET_SECONDS, fleet_slots / _LEASES_A_SECOND)


def worth_queueing(pace: Pace | None, batch: int = 1, target: float = TARGET_SECONDS) -> bool:
    """Whether a second lease should wait behind the first. Behind long calls it would be hoarded."""
    return pace is not None and pace.item_seconds * batch < target


def updated_pace(earlier: Pace | None, items: int, seconds: float, size: int) -> Pace:
    item_seconds, item_bytes = max(seconds / items, 1e-9), size / items
    if earlier is None:
        return Pace(item_seconds, item_bytes, items)
    # A slowdown is believed sooner than a speed-up: too long a lease does more harm than too short a one.
    if item_seconds > earlier.item_seconds or items <= earlier.proven / 2:
        item_seconds = (item_seconds + earlier.item_seconds) / 2
    return Pace(item_seconds, item_bytes, max(items, earlier.proven))


def equivalent_slots(pace: Pace, slots: Mapping[str, int], paces: Mapping[str, Pace]) -> float:
    """How many slots of this pace would do the work of all of a job's. A slow member's share is smaller."""
    return sum(
        count * pace.item_seconds / paces.get(name, pace).item_seconds for name, count in slots.items()
    )


def lease_size(
    pace: Pace | None,
    *,
    queued: int,
    members: int,
    slots: float,
    batch: int = 1,
    target: float = TARGET_SECONDS,
) -> int:
    """Returns a number of items. `members` are those eligible, and `slots` is from `equivalent_slots`."""
    if pace is None:
        return batch
    size = min(
        target / pace.item_seconds,
        _MAX_BYTES / max(pace.item_bytes, 1),
        _grown(pace),
        _MAX_ITEMS,
        max(queued / (2 * members), _MIN_SECONDS / pace.item_seconds),
        max(queued / (2 * max(slots, 1)), _WORTHWHILE_SECONDS * target / TARGET_SECONDS / pace.item_seconds),
    )
    return whole_batches(int(size), batch)


def busy_floor(pace: Pace | None, batch: int = 1) -> int:
    """The size of a busy member's lease: one call, or several if they are very quick."""
    # A lease for each would load the machine more than they do: the daemon runs at normal priority.
    return whole_batches(int(_WORTHWHILE_SECONDS / pace.item_seconds), batch) if pace else batch


def _grown(pace: Pace) -> float:
    """Limits a lease's growth: one step, or two while a lease is still less work than it costs."""
    return max(_GROWTH * pace.proven, min(_GROWTH**2 * pace.proven, _MIN_SECONDS / pace.item_seconds))


def overrun_seconds(pace: Pace | None, items: int, target: float = TARGET_SECONDS) -> float:
    """How long a lease may run before its unstarted items are handed back."""
    # The short leases at a job's end get less, since other slots are about to be idle.
    longest = OVERRUN_SECONDS * target / TARGET_SECONDS
    if pace is None or target > TARGET_SECONDS:
        return longest
    return min(longest, max(_MIN_OVERRUN_SECONDS, 2 * items * pace.item_seconds))


def whole_batches(size: int, batch: int) -> int:
    return max(1, size // batch) * batch


def within_chunks(items: Ranges, bounds: list[int], batch: int = 1) -> tuple[Ranges, list[int]]:
    """As many of `items` as a member should fetch the inputs of, and the bounds of the chunks they are in."""
    first = bisect_right(bounds, items.first) - 1

    def count_in(chunks: int) -> int:
        return len(items & Ranges.span(0, bounds[min(first + chunks, len(bounds) - 1)]))

    count = count_in(_MAX_CHUNKS)
    if count < len(items):
        items = items.slice(0, min(whole_batches(count, batch), count_in(_MAX_CHUNKS_A_BATCH)))
    return items, bounds[first : bisect_left(bounds, items.bounds[-1]) + 1]


def within_appended(
    items: Ranges, chunks: list[AppendedChunk], batch: int = 1
) -> tuple[Ranges, list[AppendedChunk]]:
    """Like `within_chunks`, for the inputs of an `open` job."""
    taken, rest, size = list[AppendedChunk](), items, 0
    while rest and len(taken) < _MAX_CHUNKS_A_BATCH:
        enough = len(taken) >= _MAX_APPENDED or size >= _MAX_APPENDED_BYTES
        if enough and len(items) - len(rest) >= batch:
            break
        taken.append(chunk := chunks[bisect_right(chunks, rest.first, key=lambda each: each.start) - 1])
        rest, size = rest - Ranges.span(0, chunk.stop), size + chunk.size
    return items - rest, taken
