"""Layouts scored from 0 to 100."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from meshd.serving.placement.supply import Layout, Share

_MAIN_WEIGHT = 5

# By member, the device keys of each replica that the job has there.
Own = Mapping[str, Sequence[Sequence[str]]]


def binpack(layouts: Iterable[Layout]) -> list[float]:
    return [
        (_MAIN_WEIGHT * _fullness(main) + sum(map(_fullness, rest))) / (_MAIN_WEIGHT + len(rest))
        for main, *rest in layouts
    ]


def _fullness(share: Share) -> float:
    # Unified memory has its own term, so it is not counted in this one again.
    ram = share.ram / (share.host.ram or 1)
    if not share.cards:
        return 100 * ram
    vram = max([claim / (card.free or 1) for card, claim in zip(share.cards, share.vram, strict=True)])
    return 100 * (ram + 2 * vram) / 3


def spread(layouts: Sequence[Layout], own: Own) -> list[float]:
    members = {layout[0].host.member.name: layout[0].host.member for layout in layouts}
    ours = {name: len(own.get(name, ())) for name in members}
    others = {name: max(0, member.replicas - ours[name]) for name, member in members.items()}
    weights = _weights(ours, others)
    on_devices = {name: Counter(key for keys in own[name] for key in keys) for name in own.keys() & members}
    scores = []
    for layout in layouts:
        main = layout[0]
        name = main.host.member.name
        counts, room = on_devices.get(name), 0.0
        for card in main.cards:
            count = counts[card.device.key] if counts else 0
            room += _room(count, max(0, card.device.replicas - count)) / len(main.cards)
        if not main.cards:
            room = _room(ours[name], others[name])
        scores.append(100 * (0.85 * weights[name] + 0.15 * room))
    return scores


def _room(ours: int, others: int) -> float:
    return 1 / (1 + ours + 0.2 * others)


def _weights(ours: Mapping[str, int], others: Mapping[str, int]) -> dict[str, float]:
    few_ours, few_others = _inverse(ours), _inverse(others)
    some_without = 0 in ours.values()

    def weight(name: str) -> float:
        if not ours[name]:
            return 0.85 + 0.15 * few_others(name)
        if some_without:
            return 0.45 + 0.35 * few_ours(name) + 0.20 * few_others(name)
        return 0.50 + 0.25 * few_ours(name) + 0.15 * few_others(name)

    return {name: weight(name) for name in ours}


def _inverse(counts: Mapping[str, int]) -> Callable[[str], float]:
    low, high = min(counts.values(), default=0), max(counts.values(), default=0)
    return lambda name: 1 - (counts[name] - low) / (high - low or 1)
