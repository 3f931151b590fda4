"""Splits llama.cpp's layers over devices. Each device holds a run of neighbouring blocks.

Devices are chosen before their order is known, by what they could hold wherever in the model it lay. Where
blocks differ that is too little, so they are then packed exactly, as `llama_model::load_tensors` deals them.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile
from operator import sub
from typing import NamedTuple, TypeVar

from meshd.serving.placement.planner import Card
from meshd_protocol.limits import MIB
from meshd_protocol.placement import ModelSpec

# What a device's driver and libraries take, before the compute buffer.
RUNTIME_BYTES = 500 * MIB


T = TypeVar("T")


class Portion(NamedTuple):
    """What one device holds."""

    card: Card
    blocks: int
    output: bool
    vram: int


class LayerSizes:
    """The sizes of a model's layers, and how many of them a device can hold."""

    def __init__(self, model: ModelSpec) -> None:
        self.blocks = model.layers or 0
        self.output = model.output_bytes or 0
        self._overhead = RUNTIME_BYTES if model.device_overhead is None else model.device_overhead
        self._unified_overhead = self._overhead if model.unified_overhead is None else model.unified_overhead
        even = (model.layer_bytes or 0) + (model.kv_bytes_per_layer or 0)
        # The bytes of the first n blocks.
        self._first = [0, *accumulate(model.block_bytes or [even] * self.blocks)]
        # The bytes of the heaviest n neighbours, wherever in the model they lie.
        self._heaviest = self._first
        self.uneven = bool(model.block_bytes)
        if self.uneven:
            self._heaviest = [max(map(sub, self._first[n:], self._first)) for n in range(self.blocks + 1)]

    def overhead(self, card: Card) -> int:
        return self._unified_overhead if card.unified else self._overhead

    def vram(self, card: Card, blocks: int, output: bool, stop: int | None = None) -> int:
        """What a device claims to hold this many blocks before `stop`, and perhaps the output."""
        stop = self.blocks if stop is None else stop
        return self.overhead(card) + self._first[stop] - self._first[stop - blocks] + self.output * output

    def portion(self, card: Card, blocks: int, stop: int, *, output: bool, whole: bool) -> Portion:
        vram = self.vram(card, blocks, output, stop)
        if not whole and stop < self.blocks:
            # Recent builds count the output among the offloaded layers, so each run begins a block later.
            vram = max(vram, self.vram(card, blocks, output, stop + 1))
        return Portion(card, blocks, output, vram)

    def capacity(self, card: Card, output: bool = False) -> int:
        """The most blocks that are sure to fit, or -1 when there is no room even for none."""
        room = card.usable - self.overhead(card) - (self.output if output else 0)
        return bisect_right(self._heaviest, room) - 1

    def holds_a_layer(self, card: Card) -> bool:
        return self.capacity(card) > 0 or self.capacity(card, output=True) >= 0

    def ram(self, offloaded: int) -> int:
        """What stays in RAM when the last `offloaded` blocks are on devices, and the output is not."""
        return self._first[self.blocks - offloaded] + self.output


class DeviceSet:
    """Devices gathered one at a time, with a running answer to whether they hold the whole model."""

    def __init__(self, sizes: LayerSizes) -> None:
        self._sizes = sizes
        self.cards: list[Card] = []
        self.blocks = 0
        # The fewest blocks that any of them gives up to hold the output.
        self._output_cost: int | None = None

    def extend(self, cards: Iterable[Card]) -> None:
        """Add devices in order until they hold the model, passing over those that would add nothing."""
        for card in cards:
            plain, with_output = self._sizes.capacity(card), self._sizes.capacity(card, output=True)
            cost = plain - with_output
            cheaper_output = with_output >= 0 and (self._output_cost is None or cost < self._output_cost)
            if cheaper_output:
                self._output_cost = cost
            if cheaper_output or plain > 0:
                self.cards.append(card)
                self.blocks += plain
            if self.holds_model:
                return

    @property
    def holds_model(self) -> bool:
        return self._output_cost is not None and self.blocks - self._output_cost >= self._sizes.blocks

    @property
    def may_hold_model(self) -> bool:
        """Whether it is worth packing them exactly."""
        sizes = self._sizes
        if self.holds_model or not sizes.uneven:
            return self.holds_model
        return sum([card.usable - sizes.overhead(card) for card in self.cards]) >= sizes.ram(0)


def split_model(sizes: LayerSizes, cards: Sequence[Card]) -> list[Portion] | None:
    """Split every layer over the devices, so that each gets at least one. None if that cannot be done.

    The output's holder is the last device that can be, and goes to the end of their order.
    """
    if len(cards) > sizes.blocks + 1:
        return None
    capacities = [sizes.capacity(card) for card in cards]
    spare = sum(capacities) - sizes.blocks
    empty = [at for at, capacity in enumerate(capacities) if capacity < 1]
    for holder in (empty or reversed(range(len(cards)))) if len(empty) < 2 else ():
        left = sizes.capacity(cards[holder], output=True)
        if left >= 0 and capacities[holder] - left <= spare:
            capacities[holder] = left
            counts = _apportion(sizes.blocks, cards, capacities, holder)
            return _portions(sizes, _with_last(cards, holder), _with_last(counts, holder), whole=True)
    for holder in reversed(range(len(cards))) if sizes.uneven else ():
        if sum(counts := _packed(sizes, ordered := _with_last(cards, holder), whole=True)) == sizes.blocks:
            return _portions(sizes, ordered, counts, whole=True)
    return None


def most_offloaded(sizes: LayerSizes, cards: Sequence[Card]) -> int:
    """How many of the last blocks these devices hold in this order. 0 unless each holds one."""
    capacities = [sizes.capacity(card) for card in cards]
    sure = min(sizes.blocks, sum(capacities)) if min(capacities) > 0 and len(cards) <= sizes.blocks else 0
    return max(sure, sum(_packed(sizes, cards, whole=False))) if sizes.uneven else sure


def split_partly(sizes: LayerSizes, cards: Sequence[Card], blocks: int) -> list[Portion]:
    """Split the last blocks, as many as `most_offloaded` gave, over the devices."""
    capacities = [sizes.capacity(card) for card in cards]
    if min(capacities) > 0 and sum(capacities) >= blocks:
        return _portions(sizes, cards, _apportion(blocks, cards, capacities, None), whole=False)
    return _portions(sizes, cards, _packed(sizes, cards, whole=False), whole=False)


def _with_last(items: Sequence[T], at: int) -> list[T]:
    return [*items[:at], *items[at + 1 :], items[at]]


def _portions(
    sizes: LayerSizes, cards: Sequence[Card], counts: Sequence[int], *, whole: bool
) -> list[Portion]:
    first = sizes.blocks - sum(counts)
    return [
        sizes.portion(card, count, first + end, output=whole and card is cards[-1], whole=whole)
        for card, count, end in zip(cards, counts, accumulate(counts), strict=True)
    ]


def _packed(sizes: LayerSizes, cards: Sequence[Card], *, whole: bool) -> list[int]:
    """Fill the devices from the last block backwards. Empty if one of them would hold nothing."""
    counts, stop = list[int](), sizes.blocks
    for before, card in reversed(list(enumerate(cards))):
        output = whole and not counts
        claims = (
            sizes.portion(card, n, stop, output=output, whole=whole).vram for n in range(stop - before + 1)
        )
        count = len(list(takewhile(card.usable.__ge__, claims))) - 1
        if count < (0 if output else 1):
            return []
        counts.insert(0, count)
        stop -= count
    return counts


def _apportion(
    blocks: int, cards: Sequence[Card], capacities: Sequence[int], holder: int | None
) -> list[int]:
    """Share blocks out in proportion to free bytes, as nearly as whole blocks and the capacities allow."""
    free = sum([card.free for card in cards]) or 1
    quotas = [blocks * card.free / free for card in cards]
    minimums = [0 if at == holder else 1 for at in range(len(cards))]
    counts = [
        min(most, max(fewest, int(quota)))
        for quota, fewest, most in zip(quotas, minimums, capacities, strict=True)
    ]
    missing = blocks - sum(counts)
    step, bounds = (1, capacities) if missing > 0 else (-1, minimums)
    furthest = [(step * (n - quotas[at]), at) for at, n in enumerate(counts) if n != bounds[at]]
    heapq.heapify(furthest)
    for _ in range(abs(missing)):
        gap, at = heapq.heappop(furthest)
        counts[at] += step
        if counts[at] != bounds[at]:
            heapq.heappush(furthest, (gap + 1, at))
    return counts
