"""Places a GGUF model for llama.cpp, which splits a model over devices in whole layers.

A model's layers are its blocks and one output layer. A freer device holds whatever a fuller one does, so
each rung of the ladder sorts the devices and takes from the top. None tries combinations.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from meshd.serving.placement.layers import (
    DeviceSet,
    LayerSizes,
    Portion,
    most_offloaded,
    split_model,
    split_partly,
)
from meshd.serving.placement.planner import (
    Card,
    Layout,
    MemberResources,
    MemberShare,
    Planner,
    base_ram,
    format_usable,
    usable,
    within_ram,
)
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import ModelSpec
from meshd_protocol.units import format_size

_MAX_OTHER_MAINS = 2

# A member, and its devices of one backend.
Pool = tuple[MemberResources, list[Card]]


class LlamaPlanner(Planner):
    options = ("distributed", "cpu_offload")

    def __init__(self, job: JobDocument, model: ModelSpec, hosts: Sequence[MemberResources]) -> None:
        super().__init__(job, model, hosts)
        self._sizes = LayerSizes(model)
        self._ram = base_ram(job, model)
        self._all_pools = [(host, cards) for host in hosts for cards in host.pools.values()]
        self._pools = [pool for pool in self._all_pools if pool[0].has_engine]

    def layouts(self) -> list[Layout]:
        needs = self._job.needs
        if needs.devices and len(self._all_pools) > 1:
            return self._chosen_members()
        offload = self._model.cpu_offload
        rungs = (
            (self._one_device, self._count <= 1),
            (self._several_devices, self._count != 1),
            (self._several_members, self._model.distributed and not self._count),
            (self._partial_offload, offload),
            (self._cpu_only, (offload or needs.backends == ["cpu"]) and not needs.device_count),
        )
        return next(filter(None, (rung() for rung, allowed in rungs if allowed)), [])

    def explain(self) -> Iterator[str]:
        job, model, sizes, pools = self._job, self._model, self._sizes, self._all_pools
        roomiest = max(self._hosts, key=lambda host: host.ram)
        has_ram = f"the most that a member has free is {format_size(roomiest.ram)} ({roomiest.member.name})"
        if self._ram > roomiest.ram:
            yield f"needs {format_size(self._ram)} of RAM beside its VRAM, and {has_ram}"
            return
        if pools:
            host, cards = max(pools, key=lambda pool: usable(pool[1]))
            need = sizes.vram(cards[0], sizes.blocks, output=True)
            yield (
                f"needs {format_size(need)} of VRAM for its {sizes.blocks + 1} layers, and "
                f"{format_size(sizes.overhead(cards[0]))} more for each further device"
            )
            yield f"the most on one member is {format_usable(usable(cards), cards, host)}"
            if host.ram < self._ram or any(card.usable < card.free for card in cards):
                yield f"that member has only {format_size(host.ram)} of RAM free"
            if model.distributed or (job.needs.devices and len(pools) > 1):
                yield from _explain_distributed(pools)
        else:
            yield "no member has a device that it can use"
        yield from self._explain_count()
        whole = (model.ram or 0) + sizes.ram(0)
        if (model.cpu_offload or job.needs.backends == ["cpu"]) and whole > roomiest.ram:
            yield f"on CPUs alone it needs {format_size(whole)} of RAM, and {has_ram}"

    def _one_device(self) -> list[Layout]:
        sizes, found = self._sizes, []
        layers = (sizes.blocks + 1,)
        for host, cards in self._pools:
            for card in cards:
                vram = sizes.vram(card, sizes.blocks, output=True)
                if vram <= card.free and self._ram + (vram if card.unified else 0) <= host.ram:
                    found.append([MemberShare(host, (card,), (vram,), self._ram, layers, card)])
        return found

    def _several_devices(self) -> list[Layout]:
        counted = [
            (count, host, cards)
            for host, cards in self._pools
            if self._ram <= host.ram and (count := self._count or self._fewest_devices(cards))
        ]
        fewest = min((count for count, _, _ in counted), default=0)
        layouts = (self._on_devices(host, cards, count) for count, host, cards in counted if count == fewest)
        return list(filter(None, layouts))

    def _fewest_devices(self, cards: list[Card]) -> int:
        chosen = DeviceSet(self._sizes)
        chosen.extend(cards)
        sure = len(chosen.cards) if chosen.holds_model else 0
        fewer = range(2, sure or len(cards) + 1) if self._sizes.uneven and chosen.may_hold_model else ()
        return next((count for count in fewer if split_model(self._sizes, _by_index(cards[:count]))), sure)

    def _on_devices(self, host: MemberResources, cards: list[Card], count: int) -> Layout | None:
        """A layout on `count` devices of a member: the freest, or for binpack the fullest that will do."""
        if count > len(cards):
            return None
        start = 0
        if self._job.strategy == "binpack":
            while start + count < len(cards) and self._hold_all(cards[start + 1 : start + 1 + count]):
                start += 1
        return self._all_layers_on([(host, cards[start : start + count])])

    def _hold_all(self, cards: list[Card]) -> bool:
        return self._fewest_devices(cards) == len(cards)

    def _several_members(self) -> list[Layout]:
        by_backend: dict[str, list[Pool]] = {}
        for host, cards in self._all_pools:
            by_backend.setdefault(cards[0].device.backend, []).append((host, cards))
        return list(filter(None, map(self._distribute, by_backend.values())))

    def _distribute(self, pools: list[Pool]) -> Layout | None:
        """A layout over several members of one backend, with the largest as the main if possible."""
        mains = self._largest_first(pool for pool in pools if self._can_be_main(pool[0]))
        able = (self._as_subordinate(pool) for pool in pools if self._can_be_subordinate(pool[0]))
        subordinates = self._largest_first(able)
        if mains and (layout := self._around_main(mains[0], subordinates)):
            return layout
        # Another main may do: one that cannot be a subordinate, or that has more RAM to spare for being one.
        lent = {host.order: self._blocks(cards) for host, cards in subordinates}
        others = sorted(mains[1:], key=lambda pool: lent.get(pool[0].order, 0) - self._blocks(pool[1]))
        layouts = (self._around_main(main, subordinates) for main in others[:_MAX_OTHER_MAINS])
        return next(filter(None, layouts), None)

    def _largest_first(self, pools: Iterable[Pool]) -> list[Pool]:
        useful = ((host, list(filter(self._sizes.holds_a_layer, cards))) for host, cards in pools)
        return sorted((pool for pool in useful if pool[1]), key=lambda pool: -usable(pool[1]))

    def _blocks(self, cards: list[Card]) -> int:
        return sum(map(self._sizes.capacity, cards))

    def _as_subordinate(self, pool: Pool) -> Pool:
        """The pool of a subordinate. It needs none of the main's RAM, so unified devices get more."""
        host, cards = pool
        return host, within_ram(cards, host.ram - self._job.needs.memory)

    def _can_be_main(self, host: MemberResources) -> bool:
        return host.has_engine and self._ram <= host.ram

    def _can_be_subordinate(self, host: MemberResources) -> bool:
        return host.member.rpc is not False and self._job.needs.memory <= host.ram

    def _around_main(self, main: Pool, subordinates: list[Pool]) -> Layout | None:
        """A layout on this main and as many of the subordinates as it takes, in their order."""
        chosen, taken = DeviceSet(self._sizes), list[Pool]()
        for host, cards in chain([main], (pool for pool in subordinates if pool[0] is not main[0])):
            before = len(chosen.cards)
            chosen.extend(cards)
            if joined := chosen.cards[before:]:
                taken.append((host, joined))
            if chosen.may_hold_model and ((layout := self._all_layers_on(taken)) or chosen.holds_model):
                return layout
        return None

    def _chosen_members(self) -> list[Layout]:
        """The layout on the devices that `needs.devices` names, when they are in several pools."""
        pools = sorted(self._all_pools, key=lambda pool: -usable(pool[1]))
        backends = {cards[0].device.backend for _, cards in pools}
        if len(backends) > 1 or sum(len(cards) for _, cards in pools) < self._count:
            return []
        pools.sort(key=lambda pool: (self._can_be_subordinate(pool[0]), not self._can_be_main(pool[0])))
        able = self._can_be_main(pools[0][0]) and all(self._can_be_subordinate(host) for host, _ in pools[1:])
        layout = self._all_layers_on([pools[0], *map(self._as_subordinate, pools[1:])]) if able else None
        return [layout] if layout else []

    def _all_layers_on(self, pools: Sequence[Pool]) -> Layout | None:
        """A layout with every layer on exactly these devices. The first member is the main."""
        pools = [(host, _by_index(cards)) for host, cards in pools]
        # llama.cpp's own order: the subordinates' devices, then the main's.
        cards = [card for _, cards in (*pools[1:], pools[0]) for card in cards]
        if (split := split_model(self._sizes, cards)) is None:
            return None
        by_card = {id(each.card): each for each in split}
        rams = [self._ram] + [self._job.needs.memory] * (len(pools) - 1)
        layout = [
            _share(host, [by_card[id(card)] for card in own], ram)
            for (host, own), ram in zip(pools, rams, strict=True)
        ]
        return layout if all(share.ram_claim <= share.host.ram for share in layout) else None

    def _partial_offload(self) -> list[Layout]:
        options = [
            (option, host, cards) for host, cards in self._pools if (option := self._max_offload(host, cards))
        ]
        best = max((option for option, _, _ in options), default=None)
        chosen = ((option, host, cards) for option, host, cards in options if option == best)
        return [[self._offload(host, cards[: -option[1]], option[0])] for option, host, cards in chosen]

    def _max_offload(self, host: MemberResources, cards: list[Card]) -> tuple[int, int] | None:
        """The most blocks that the member offloads, and minus the fewest devices that take them."""
        best, unified = None, False
        for count, card in enumerate(cards[: self._count or None], 1):
            if not (held := most_offloaded(self._sizes, _by_index(cards[:count]))):
                break
            unified |= card.unified
            if count < self._count or (best and held <= best[0]):
                continue
            ram = self._offload(host, cards[:count], held).ram_claim if unified else self._ram_beside(held)
            if ram <= host.ram:
                best = held, -count
        return best

    def _offload(self, host: MemberResources, cards: list[Card], blocks: int) -> MemberShare:
        return _share(host, split_partly(self._sizes, _by_index(cards), blocks), self._ram_beside(blocks))

    def _ram_beside(self, offloaded: int) -> int:
        return max(self._job.needs.memory, (self._model.ram or 0) + self._sizes.ram(offloaded))

    def _cpu_only(self) -> list[Layout]:
        ram = self._ram_beside(0)
        able = (host for host in self._hosts if host.has_engine and ram <= host.ram)
        return [[MemberShare(host, [], [], ram)] for host in able]


def _share(host: MemberResources, portions: Sequence[Portion], ram: int) -> MemberShare:
    cards, vram = [each.card for each in portions], [each.vram for each in portions]
    output = next((each.card for each in portions if each.output), None)
    return MemberShare(host, cards, vram, ram, [each.blocks + each.output for each in portions], output)


def _explain_distributed(pools: Sequence[Pool]) -> Iterator[str]:
    by_backend: dict[str, int] = {}
    for _, cards in pools:
        backend = cards[0].device.backend
        by_backend[backend] = by_backend.get(backend, 0) + usable(cards)
    backend = max(by_backend, key=by_backend.__getitem__)
    yield f"all {backend} devices together have {format_size(by_backend[backend])}"
    if without_rpc := {host.member.name for host, _ in pools if host.member.rpc is False}:
        more = f" and {len(without_rpc) - 1} more" if len(without_rpc) > 1 else ""
        yield f'{min(without_rpc)}{more} cannot be a subordinate without "llama.cpp-rpc" in [engines]'


def _by_index(cards: list[Card]) -> list[Card]:
    return sorted(cards, key=lambda card: card.device.index)
