"""Places a model for vLLM, which takes a fixed share of each device and splits a model only evenly."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from meshd.serving.placement import planner
from meshd_protocol.job import JobDocument
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec
from meshd_protocol.units import format_size


def required_vram(job: JobDocument, model: ModelSpec) -> int:
    """The bytes of VRAM that the whole model needs."""
    return job.needs.vram or int(1.2 * (model.weight_bytes or 0)) + 2 * GIB


class VllmPlanner(planner.Planner):
    options = ("distributed",)

    def __init__(self, job: JobDocument, model: ModelSpec, hosts: Sequence[planner.MemberResources]) -> None:
        super().__init__(job, model, hosts)
        self._need = required_vram(job, model)
        self._pools = [
            (host, able)
            for host in hosts
            if job.needs.memory <= host.ram
            for cards in host.pools.values()
            if (able := [card for card in cards if self._has_room(card)])
        ]

    def layouts(self) -> list[planner.Layout]:
        if self._job.needs.devices and len(self._pools) > 1:
            return self._chosen_members()
        rungs = (
            (self._one_device, self._count <= 1),
            (self._several_devices, self._count != 1),
            (self._several_members, self._model.distributed and not self._count),
        )
        return next(filter(None, (rung() for rung, allowed in rungs if allowed)), [])

    def explain(self) -> Iterator[str]:
        job, model = self._job, self._model
        yield f"needs {format_size(self._need)} of VRAM"
        if not any(host.pools for host in self._hosts):
            yield "no member has a device that it can use"
            return
        if all(host.ram < job.needs.memory for host in self._hosts):
            yield f"no member has {format_size(job.needs.memory)} of RAM free"
            return
        cards = [card for host in self._hosts for cards in host.pools.values() for card in cards]
        if full := sum(not self._has_room(card) for card in cards):
            devices = planner.format_devices(len(cards))
            yield f"{full} of {devices} cannot spare the {model.utilization:.0%} that vLLM takes"
        if not self._pools:
            return
        host, cards = max(self._pools, key=lambda pool: sum(map(self._claim, pool[1])))
        most = sum(map(self._claim, cards))
        amount = planner.format_usable(most, cards, host)
        yield f"the most on one member is {amount} at utilization {model.utilization:g}"
        if most < self._need:
            if model.distributed or job.needs.devices:
                yield "no set of members with equal devices has enough, in a count that divides its heads"
        elif cards[0].unified and job.needs.memory + most > host.ram:
            yield f"that memory is unified, and only {format_size(host.ram)} of RAM is free"
        elif not job.needs.gpus or not self._divides(int(job.needs.gpus) or 1):
            yield f"{_format_dimensions(model)} not divisible by any count of devices that is enough"
        yield from self._explain_count()

    def _has_room(self, card: planner.Card) -> bool:
        return card.total > 0 and card.free / card.total >= self._model.utilization

    def _claim(self, card: planner.Card) -> int:
        return self._need if card.total == planner.UNKNOWN else int(card.total * self._model.utilization)

    def _divides(self, count: int) -> bool:
        """Whether the model can be split evenly over this many devices."""
        return not (self._model.heads or 0) % count and not (self._model.vocabulary or 0) % count

    def _one_device(self) -> list[planner.Layout]:
        ram = self._job.needs.memory
        return [
            [planner.MemberShare(host, (card,), (claim,), ram)]
            for host, cards in self._pools
            for card in cards
            if (claim := self._claim(card)) >= self._need and ram + (claim if card.unified else 0) <= host.ram
        ]

    def _several_devices(self) -> list[planner.Layout]:
        shares = [share for host, cards in self._pools if (share := self._fewest_devices(host, cards))]
        fewest = min((len(share.cards) for share in shares), default=0)
        return [[share] for share in shares if len(share.cards) == fewest]

    def _fewest_devices(
        self, host: planner.MemberResources, cards: list[planner.Card]
    ) -> planner.MemberShare | None:
        """The fewest devices of a member that will do: the freest, or failing that the largest."""
        for ordered in (cards, sorted(cards, key=self._claim, reverse=True)):
            for count, held in enumerate(accumulate(map(self._claim, ordered)), 1):
                if held >= self._need and self._divides(count) and self._count in (0, count):
                    return self._share(host, ordered[:count])
        return None

    def _several_members(self) -> list[planner.Layout]:
        whole = [
            share
            for host, cards in self._pools
            if len(cards) == sum([each.backend == cards[0].device.backend for each in host.member.devices])
            and self._divides(len(cards))
            and (share := self._share(host, cards))
        ]
        whole.sort(key=_size, reverse=True)
        # A pipeline's stages are equal, so members with the very same devices are tried first.
        for kind in (_device_models, _backend_and_count):
            alike: dict[object, list[planner.MemberShare]] = {}
            for share in whole:
                alike.setdefault(kind(share), []).append(share)
            for shares in alike.values():
                held = list(accumulate(sum(share.vram) for share in shares))
                if held[-1] >= self._need:
                    return [shares[: bisect_left(held, self._need) + 1]]
        return []

    def _chosen_members(self) -> list[planner.Layout]:
        shares = [share for host, cards in self._pools if (share := self._share(host, cards))]
        kinds = set(map(_backend_and_count, shares))
        fits = (
            sum(len(share.cards) for share in shares) == self._count
            and len(kinds) == 1
            and self._divides(len(shares[0].cards))
            and sum(sum(share.vram) for share in shares) >= self._need
        )
        return [sorted(shares, key=_size, reverse=True)] if fits else []

    def _share(self, host: planner.MemberResources, cards: list[planner.Card]) -> planner.MemberShare | None:
        cards = sorted(cards, key=lambda card: card.device.index)
        share = planner.MemberShare(
            host, cards, [self._claim(card) for card in cards], self._job.needs.memory
        )
        return share if share.ram_claim <= host.ram else None


def _format_dimensions(model: ModelSpec) -> str:
    counts = ((model.heads, "attention heads"), (model.vocabulary, "vocabulary entries"))
    return f"its {' and '.join(f'{count} {what}' for count, what in counts if count)} are"


def _backend_and_count(share: planner.MemberShare) -> object:
    return share.cards[0].device.backend, len(share.cards)


def _device_models(share: planner.MemberShare) -> object:
    return share.cards[0].device.backend, *sorted([card.device.name for card in share.cards])


def _size(share: planner.MemberShare) -> tuple[int, int]:
    return len(share.cards), sum(share.vram)
