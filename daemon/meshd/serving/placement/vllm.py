"""vLLM's ladder. It takes a fixed share of each device, and splits a model only into equal parts."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from meshd.serving.placement.supply import UNKNOWN, Card, Layout, MemberSupply, Share
from meshd_protocol.job import JobDocument
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec


def need_of(job: JobDocument, model: ModelSpec) -> int:
    return job.needs.vram or int(1.2 * (model.weight_bytes or 0)) + 2 * GIB


class Ladder:
    def __init__(self, job: JobDocument, model: ModelSpec, hosts: Sequence[MemberSupply]) -> None:
        self._job = job
        self._model = model
        self.need = need_of(job, model)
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
        ram = self._job.needs.memory
        return [
            [Share(host, (card,), (claim,), ram)]
            for host, cards in self.pools
            for card in cards
            if (claim := self.claim(card)) >= self.need and ram + claim * card.unified <= host.ram
        ]

    def _several_devices(self) -> list[Layout]:
        shares = [share for host, cards in self.pools if (share := self._enough(host, cards))]
        fewest = min((len(share.cards) for share in shares), default=0)
        return [[share] for share in shares if len(share.cards) == fewest]

    def _enough(self, host: MemberSupply, cards: list[Card]) -> Share | None:
        """The freest first. Failing that the largest, which are not always the same."""
        for ordered in (cards, sorted(cards, key=self.claim, reverse=True)):
            for count, held in enumerate(accumulate(map(self.claim, ordered)), 1):
                if held >= self.need and self.divides(count) and self._count in (0, count):
                    return self._share(host, ordered[:count])
        return None

    def _several_members(self) -> list[Layout]:
        whole = [
            share
            for host, cards in self.pools
            if len(cards) == sum([each.backend == cards[0].device.backend for each in host.member.devices])
            and self.divides(len(cards))
            and (share := self._share(host, cards))
        ]
        whole.sort(key=_size, reverse=True)
        # A pipeline's stages are equal, so members with the very same devices are tried first.
        for kind in (_models, _backend):
            alike: dict[object, list[Share]] = {}
            for share in whole:
                alike.setdefault(kind(share), []).append(share)
            for shares in alike.values():
                held = list(accumulate(sum(share.vram) for share in shares))
                if held[-1] >= self.need:
                    return [shares[: bisect_left(held, self.need) + 1]]
        return []

    def _chosen_members(self) -> list[Layout]:
        shares = [share for host, cards in self.pools if (share := self._share(host, cards))]
        kinds = set(map(_backend, shares))
        fits = (
            sum(len(share.cards) for share in shares) == self._count
            and len(kinds) == 1
            and self.divides(len(shares[0].cards))
            and sum(sum(share.vram) for share in shares) >= self.need
        )
        return [sorted(shares, key=_size, reverse=True)] if fits else []

    def _share(self, host: MemberSupply, cards: list[Card]) -> Share | None:
        cards = sorted(cards, key=lambda card: card.device.index)
        share = Share(host, cards, [self.claim(card) for card in cards], self._job.needs.memory)
        return share if share.ram_claim <= host.ram else None


def _backend(share: Share) -> object:
    return share.cards[0].device.backend, len(share.cards)


def _models(share: Share) -> object:
    return share.cards[0].device.backend, *sorted([card.device.name for card in share.cards])


def _size(share: Share) -> tuple[int, int]:
    return len(share.cards), sum(share.vram)
