"""llama.cpp's ladder. The first rung that has a layout is the answer.

A freer device holds whatever a fuller one does, so each rung sorts and takes from the top. None lists
combinations.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from meshd.serving.placement.layers import Shape, Team, deal, deal_all
from meshd.serving.placement.supply import Card, Layout, MemberSupply, Share, base_ram, usable, within_ram
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import ModelSpec

Pool = tuple[MemberSupply, list[Card]]
_OTHER_MAINS = 2


class Ladder:
    def __init__(self, job: JobDocument, model: ModelSpec, hosts: Sequence[MemberSupply]) -> None:
        self._job = job
        self._model = model
        self._hosts = [host for host in hosts if host.has_engine]
        self._shape = Shape(model)
        self._ram = base_ram(job, model)
        self._all_pools = [(host, cards) for host in hosts for cards in host.pools.values()]
        self._pools = [pool for pool in self._all_pools if pool[0].has_engine]
        # How many devices the job insists on, or 0.
        self._count = len(set(job.needs.devices)) or int(job.needs.gpus)

    def layouts(self) -> list[Layout]:
        needs = self._job.needs
        if needs.devices and len(self._all_pools) > 1:
            return self._chosen_members()
        offload = self._model.cpu_offload
        rungs = (
            (self._one_device, self._count <= 1),
            (self._several_devices, self._count != 1),
            (self._several_members, self._model.distributed and not self._count),
            (self._partial, offload),
            (self._cpu_only, (offload or needs.backends == ["cpu"]) and not needs.device_count),
        )
        return next(filter(None, (rung() for rung, allowed in rungs if allowed)), [])

    def _one_device(self) -> list[Layout]:
        shape, found = self._shape, []
        layers = (shape.blocks + 1,)
        for host, cards in self._pools:
            for card in cards:
                vram = shape.vram(card, shape.blocks, output=True)
                if vram <= card.free and self._ram + vram * card.unified <= host.ram:
                    found.append([Share(host, (card,), (vram,), self._ram, layers, card)])
        return found

    def _several_devices(self) -> list[Layout]:
        counted = [
            (count, host, cards)
            for host, cards in self._pools
            if self._ram <= host.ram and (count := self._count or self._fewest(cards))
        ]
        fewest = min((count for count, _, _ in counted), default=0)
        layouts = (self._split(host, cards, count) for count, host, cards in counted if count == fewest)
        return list(filter(None, layouts))

    def _fewest(self, cards: list[Card]) -> int:
        team = Team(self._shape)
        team.recruit(cards)
        return len(team.cards) if team.complete else 0

    def _split(self, host: MemberSupply, cards: list[Card], count: int) -> Layout | None:
        """On the freest devices, or for binpack on the fullest that will do."""
        if count > len(cards):
            return None
        start = 0
        if self._job.strategy == "binpack":
            while start + count < len(cards) and self._hold_all(cards[start + 1 : start + 1 + count]):
                start += 1
        return self._whole([(host, cards[start : start + count])])

    def _hold_all(self, cards: list[Card]) -> bool:
        return self._fewest(cards) == len(cards)

    def _several_members(self) -> list[Layout]:
        by_backend: dict[str, list[Pool]] = {}
        for host, cards in self._all_pools:
            by_backend.setdefault(cards[0].device.backend, []).append((host, cards))
        return list(filter(None, map(self._gather, by_backend.values())))

    def _gather(self, pools: list[Pool]) -> Layout | None:
        mains = self._largest_first(pool for pool in pools if self._may_lead(pool[0]))
        helpers = self._largest_first(self._as_helper(pool) for pool in pools if self._may_help(pool[0]))
        if mains and (layout := self._recruit(mains[0], helpers)):
            return layout
        # Another main may do: one that cannot be a subordinate, or that has more RAM to spare for being one.
        lent = {host.order: self._blocks(cards) for host, cards in helpers}
        others = sorted(mains[1:], key=lambda pool: lent.get(pool[0].order, 0) - self._blocks(pool[1]))
        return next(filter(None, (self._recruit(main, helpers) for main in others[:_OTHER_MAINS])), None)

    def _largest_first(self, pools: Iterable[Pool]) -> list[Pool]:
        useful = ((host, list(filter(self._shape.holds_a_layer, cards))) for host, cards in pools)
        return sorted((pool for pool in useful if pool[1]), key=lambda pool: -usable(pool[1]))

    def _blocks(self, cards: list[Card]) -> int:
        return sum(map(self._shape.capacity, cards))

    def _as_helper(self, pool: Pool) -> Pool:
        """A subordinate needs none of the main's RAM, which leaves more to a unified device."""
        host, cards = pool
        return host, within_ram(cards, host.ram - self._job.needs.memory)

    def _may_lead(self, host: MemberSupply) -> bool:
        return host.has_engine and self._ram <= host.ram

    def _may_help(self, host: MemberSupply) -> bool:
        return host.member.rpc is not False and self._job.needs.memory <= host.ram

    def _recruit(self, main: Pool, helpers: list[Pool]) -> Layout | None:
        team, taken = Team(self._shape), list[Pool]()
        for host, cards in chain([main], (pool for pool in helpers if pool[0] is not main[0])):
            before = len(team.cards)
            team.recruit(cards)
            if joined := team.cards[before:]:
                taken.append((host, joined))
            if team.complete:
                return self._whole(taken)
        return None

    def _chosen_members(self) -> list[Layout]:
        pools = sorted(self._all_pools, key=lambda pool: -usable(pool[1]))
        backends = {cards[0].device.backend for _, cards in pools}
        if len(backends) > 1 or sum(len(cards) for _, cards in pools) < self._count:
            return []
        pools.sort(key=lambda pool: (self._may_help(pool[0]), not self._may_lead(pool[0])))
        able = self._may_lead(pools[0][0]) and all(self._may_help(host) for host, _ in pools[1:])
        layout = self._whole([pools[0], *map(self._as_helper, pools[1:])]) if able else None
        return [layout] if layout else []

    def _whole(self, pools: Sequence[Pool]) -> Layout | None:
        """Every layer, on exactly these devices. The first member is the main."""
        pools = [(host, _by_index(cards)) for host, cards in pools]
        # llama.cpp's own order: the subordinates' devices, then the main's.
        cards = [card for _, cards in (*pools[1:], pools[0]) for card in cards]
        if (dealt := deal_all(self._shape, cards)) is None:
            return None
        counts, holder = dealt
        blocks = dict(zip(map(id, cards), counts, strict=True))
        rams = [self._ram] + [self._job.needs.memory] * (len(pools) - 1)
        layout = [
            self._share(host, own, [blocks[id(card)] for card in own], cards[holder], ram)
            for (host, own), ram in zip(pools, rams, strict=True)
        ]
        return layout if all(share.ram_claim <= share.host.ram for share in layout) else None

    def _share(
        self, host: MemberSupply, cards: list[Card], blocks: list[int], output: Card | None, ram: int
    ) -> Share:
        held = [(card, count, card is output) for card, count in zip(cards, blocks, strict=True)]
        vram = [self._shape.vram(*each) for each in held]
        layers = [count + is_output for _, count, is_output in held]
        return Share(host, cards, vram, ram, layers, output if any(each[2] for each in held) else None)

    def _partial(self) -> list[Layout]:
        options = [
            (option, host, cards) for host, cards in self._pools if (option := self._most(host, cards))
        ]
        best = max((option for option, _, _ in options), default=None)
        return [
            [self._offload(host, cards[: -option[1]], option[0])]
            for option, host, cards in options
            if option == best
        ]

    def _most(self, host: MemberSupply, cards: list[Card]) -> tuple[int, int] | None:
        """The most blocks that the member offloads, and minus the fewest devices that take them."""
        shape, best, held, unified = self._shape, None, 0, 0
        for count, card in enumerate(cards[: self._count or None], 1):
            if (capacity := shape.capacity(card)) < 1 or count > shape.blocks:
                break
            held = min(shape.blocks, held + capacity)
            unified += card.unified
            if count < self._count or (best and held == best[0]):
                continue
            ram = self._offload(host, cards[:count], held).ram_claim if unified else self._ram_beside(held)
            if ram <= host.ram:
                best = held, -count
        return best

    def _offload(self, host: MemberSupply, cards: list[Card], blocks: int) -> Share:
        cards = _by_index(cards)
        counts = deal(blocks, cards, [self._shape.capacity(card) for card in cards], None)
        return self._share(host, cards, counts, None, self._ram_beside(blocks))

    def _ram_beside(self, offloaded: int) -> int:
        return max(self._job.needs.memory, (self._model.ram or 0) + self._shape.ram(offloaded))

    def _cpu_only(self) -> list[Layout]:
        ram = self._ram_beside(0)
        return [[Share(host, [], [], ram)] for host in self._hosts if ram <= host.ram]


def _by_index(cards: list[Card]) -> list[Card]:
    return sorted(cards, key=lambda card: card.device.index)
