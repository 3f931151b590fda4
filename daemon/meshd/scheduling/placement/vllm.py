"""vLLM's ladder. It takes a fixed share of each device, and splits a model only into equal parts."""

from collections.abc import Sequence

from meshd.scheduling.placement.supply import UNKNOWN, Card, Host, Layout, Share
from meshd_protocol.job import JobDocument
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec


class Ladder:
    def __init__(self, job: JobDocument, model: ModelSpec, hosts: Sequence[Host]) -> None:
        self._job = job
        self._model = model
        self.need = job.needs.vram or int(1.2 * (model.weight_bytes or 0)) + 2 * GIB
        # How many devices the job insists on, or 0.
        self._count = len(set(job.needs.devices)) or int(job.needs.gpus)
        self.pools = [
            (host, able)
            for host in hosts
            if job.needs.memory <= host.ram
            for cards in host.pools.values()
            if (able := [card for card in cards if self.qualifies(card)])
        ]

    def layouts(self) -> list[Layout]:
        if self._job.needs.devices and len(self.pools) > 1:
            return self._chosen_members()
        rungs = (
            (self._one_device, self._count <= 1),
            (self._several_devices, self._count != 1),
            (self._several_members, self._model.distributed and not self._count),
        )
        return next(filter(None, (rung() for rung, allowed in rungs if allowed)), [])

    def qualifies(self, card: Card) -> bool:
        return card.total > 0 and card.free / card.total >= self._model.utilization

    def claim(self, card: Card) -> int:
        return self.need if card.total == UNKNOWN else int(card.total * self._model.utilization)

    def divides(self, count: int) -> bool:
        return not (self._model.heads or 0) % count and not (self._model.vocabulary or 0) % count

    def _one_device(self) -> list[Layout]:
        shares = (
            self._share(host, [card])
            for host, cards in self.pools
            for card in cards
            if self.claim(card) >= self.need
        )
        return [[share] for share in shares if share]

    def _several_devices(self) -> list[Layout]:
        shares = [share for host, cards in self.pools if (share := self._enough(host, cards))]
        fewest = min((len(share.cards) for share in shares), default=0)
        return [[share] for share in shares if len(share.cards) == fewest]

    def _enough(self, host: Host, cards: list[Card]) -> Share | None:
        held = 0
        for count, card in enumerate(cards, 1):
            held += self.claim(card)
            if held >= self.need and self.divides(count) and self._count in (0, count):
                return self._share(host, cards[:count])
        return None

    def _several_members(self) -> list[Layout]:
        alike: dict[tuple[object, ...], list[Share]] = {}
        for host, cards in self.pools:
            backend = cards[0].device.backend
            whole = len(cards) == sum([device.backend == backend for device in host.member.devices])
            if whole and self.divides(len(cards)) and (share := self._share(host, cards)):
                kind = backend, *sorted([card.device.name for card in cards])
                alike.setdefault(kind, []).append(share)
        for shares in alike.values():
            shares.sort(key=_size, reverse=True)
        for shares in sorted(alike.values(), key=lambda shares: _size(shares[0]), reverse=True):
            held = 0
            for count, share in enumerate(shares, 1):
                held += sum(share.vram)
                if held >= self.need:
                    return [shares[:count]]
        return []

    def _chosen_members(self) -> list[Layout]:
        shares = [share for host, cards in self.pools if (share := self._share(host, cards))]
        kinds = {(share.cards[0].device.backend, len(share.cards)) for share in shares}
        fits = (
            sum(len(share.cards) for share in shares) == self._count
            and len(kinds) == 1
            and self.divides(len(shares[0].cards))
            and sum(sum(share.vram) for share in shares) >= self.need
        )
        return [sorted(shares, key=_size, reverse=True)] if fits else []

    def _share(self, host: Host, cards: list[Card]) -> Share | None:
        cards = sorted(cards, key=lambda card: card.device.index)
        share = Share(host, cards, [self.claim(card) for card in cards], self._job.needs.memory)
        return share if share.ram_claim <= host.ram else None


def _size(share: Share) -> tuple[int, int]:
    return len(share.cards), sum(share.vram)
