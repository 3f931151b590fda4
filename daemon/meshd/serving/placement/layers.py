"""How many of a GGUF model's layers a device holds, and how they are dealt out over several."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import sub

from meshd.serving.placement.supply import Card
from meshd_protocol.limits import MIB
from meshd_protocol.placement import ModelSpec

# What a device's driver and libraries take, before the compute buffer.
RUNTIME_BYTES = 500 * MIB


class Shape:
    def __init__(self, model: ModelSpec) -> None:
        self.blocks = model.layers or 0
        self.output = model.output_bytes or 0
        self._overhead = RUNTIME_BYTES if model.device_overhead is None else model.device_overhead
        self._unified_overhead = self._overhead if model.unified_overhead is None else model.unified_overhead
        even = (model.layer_bytes or 0) + (model.kv_bytes_per_layer or 0)
        # The bytes of the first n blocks.
        self.first = [0, *accumulate(model.block_bytes or [even] * self.blocks)]
        # The bytes of the heaviest n neighbours, so that a claim holds wherever in the model they lie.
        self._heaviest = self.first
        if model.block_bytes:
            self._heaviest = [max(map(sub, self.first[n:], self.first)) for n in range(self.blocks + 1)]

    def overhead(self, card: Card) -> int:
        return self._unified_overhead if card.unified else self._overhead

    def vram(self, card: Card, blocks: int, output: bool) -> int:
        return self.overhead(card) + self._heaviest[blocks] + self.output * output

    def capacity(self, card: Card, output: bool = False) -> int:
        """The most blocks that fit, or -1 when there is no room even for none."""
        return bisect_right(self._heaviest, card.usable - self.overhead(card) - self.output * output) - 1

    def holds_a_layer(self, card: Card) -> bool:
        return self.capacity(card) > 0 or self.capacity(card, output=True) >= 0

    def ram(self, offloaded: int) -> int:
        """What stays in RAM when the last `offloaded` blocks are on devices, and the output is not."""
        return self.first[self.blocks - offloaded] + self.output


class Team:
    """Devices gathered one at a time, with a running answer to whether they hold the whole model."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.cards: list[Card] = []
        self.blocks = 0
        # The fewest blocks that any of them gives up to hold the output.
        self._loss: int | None = None

    def recruit(self, cards: Iterable[Card]) -> None:
        """Takes devices in order until it is complete, passing over those that would add nothing."""
        for card in cards:
            plain, with_output = self._shape.capacity(card), self._shape.capacity(card, output=True)
            eases = with_output >= 0 and (self._loss is None or plain - with_output < self._loss)
            if eases:
                self._loss = plain - with_output
            if eases or plain > 0:
                self.cards.append(card)
                self.blocks += plain
            if self.complete:
                return

    @property
    def complete(self) -> bool:
        return self._loss is not None and self.blocks - self._loss >= self._shape.blocks


def deal_all(shape: Shape, cards: Sequence[Card]) -> tuple[list[int], int] | None:
    """Each device's blocks, and which holds the output: the last one that can. Every device gets a layer."""
    capacities = [shape.capacity(card) for card in cards]
    spare = sum(capacities) - shape.blocks
    empty = [at for at, capacity in enumerate(capacities) if capacity < 1]
    if len(empty) > 1 or len(cards) > shape.blocks + 1:
        return None
    for holder in empty or reversed(range(len(cards))):
        left = shape.capacity(cards[holder], output=True)
        if left >= 0 and capacities[holder] - left <= spare:
            capacities[holder] = left
            return deal(shape.blocks, cards, capacities, holder), holder
    return None


def deal(blocks: int, cards: Sequence[Card], capacities: Sequence[int], holder: int | None) -> list[int]:
    """As near to the devices' free bytes in proportion as whole blocks and their capacities allow."""
    free = sum([card.free for card in cards]) or 1
    quotas = [blocks * card.free / free for card in cards]
    least = [int(at != holder) for at in range(len(cards))]
    counts = [
        min(most, max(fewest, int(quota)))
        for quota, fewest, most in zip(quotas, least, capacities, strict=True)
    ]
    missing = blocks - sum(counts)
    step, bounds = (1, capacities) if missing > 0 else (-1, least)
    furthest = [(step * (n - quotas[at]), at) for at, n in enumerate(counts) if n != bounds[at]]
    heapq.heapify(furthest)
    for _ in range(abs(missing)):
        gap, at = heapq.heappop(furthest)
        counts[at] += step
        if counts[at] != bounds[at]:
            heapq.heappush(furthest, (gap + 1, at))
    return counts
