"""Places a model for vLLM, which takes a fixed share of each device and splits a model only evenly.

Devices are tensor parallel where a count that vLLM loads is enough, and otherwise stages of a pipeline.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product

from meshd.serving.placement import planner
from meshd_protocol.job import JobDocument
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec
from meshd_protocol.units import format_size

_RUNTIME_BYTES = 2 * GIB
_VOCABULARY_STEP = 64


def required_vram(job: JobDocument, model: ModelSpec, tensor_parallel: int = 1) -> int:
    """The bytes of VRAM that the whole model needs. Devices that outnumber its KV heads each copy one."""
    weights, copies = model.weight_bytes or 0, max(1, tensor_parallel // (model.kv_heads or tensor_parallel))
    return (
        job.needs.vram
        or max(int(1.2 * weights), weights + (model.cache_bytes or 0) * copies) + _RUNTIME_BYTES
    )


def loads_in_parallel(model: ModelSpec, count: int) -> bool:
    """Whether vLLM loads the model with this `--tensor-parallel-size`."""
    kv_heads, vocabulary = (
        model.kv_heads or count,
        -(-(model.vocabulary or 0) // _VOCABULARY_STEP) * _VOCABULARY_STEP,
    )
    return (
        # `ModelConfig.verify_with_parallel_config`.
        (model.heads or 0) % count == 0
        # Each model's attention asserts it, as `LlamaAttention` does.
        and (kv_heads % count == 0 or count % kv_heads == 0)
        # `VocabParallelEmbedding` pads it, and then divides it.
        and vocabulary % count == 0
        # `ColumnParallelLinear`, and for quantised weights `validate_fp8_block_shape`.
        and (model.split_units or 0) % count == 0
    )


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
        rungs: tuple[tuple[Callable[[], list[planner.Layout]], bool], ...] = (
            (self._one_device, self._count <= 1),
            (partial(self._several_devices, pipelined=False), self._count != 1),
            (partial(self._several_devices, pipelined=True), self._count != 1),
            (self._several_members, self._model.distributed and not self._count),
        )
        return next(filter(None, (rung() for rung, allowed in rungs if allowed)), [])

    def explain(self) -> Iterator[str]:
        job, model = self._job, self._model
        cache = (
            f", with {format_size(model.cache_bytes)} of cache for its context" if model.cache_bytes else ""
        )
        yield f"needs {format_size(self._need)} of VRAM{'' if job.needs.vram else cache}"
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
                yield "no set of members with equal devices has enough"
        elif cards[0].unified and job.needs.memory + most > host.ram:
            yield f"that memory is unified, and only {format_size(host.ram)} of RAM is free"
        elif not self._count:
            yield "vLLM cannot split it over any count of devices that is enough"
        yield from self._explain_count()

    def _has_room(self, card: planner.Card) -> bool:
        return card.total > 0 and card.free / card.total >= self._model.utilization

    def _claim(self, card: planner.Card) -> int:
        return self._need if card.total == planner.UNKNOWN else int(card.total * self._model.utilization)

    def _fits(self, layout: planner.Layout) -> bool:
        """Whether equal shares hold the model, with a layer for each stage."""
        stages, width = sum([share.stages for share in layout]), len(layout[0].cards) // layout[0].stages
        held = sum([sum(share.vram) for share in layout])
        return stages <= (self._model.layers or stages) and held >= required_vram(
            self._job, self._model, width
        )

    def _one_device(self) -> list[planner.Layout]:
        ram = self._job.needs.memory
        return [
            [planner.MemberShare(host, (card,), (claim,), ram)]
            for host, cards in self._pools
            for card in cards
            if (claim := self._claim(card)) >= self._need and ram + (claim if card.unified else 0) <= host.ram
        ]

    def _several_devices(self, *, pipelined: bool) -> list[planner.Layout]:
        shares = [
            share for pool in self._pools if (share := self._fewest_devices(*pool, pipelined=pipelined))
        ]
        fewest = min((len(share.cards) for share in shares), default=0)
        return [[share] for share in shares if len(share.cards) == fewest]

    def _fewest_devices(
        self, host: planner.MemberResources, cards: list[planner.Card], *, pipelined: bool
    ) -> planner.MemberShare | None:
        """The fewest devices of a member that will do: the freest, or failing that the largest."""
        for ordered in (cards, sorted(cards, key=self._claim, reverse=True)):
            for count, held in enumerate(accumulate(map(self._claim, ordered)), 1):
                if held >= self._need and self._count in (0, count):
                    for share in self._shares(host, ordered[:count]):
                        if (pipelined or share.stages == 1) and self._fits([share]):
                            return share
        return None

    def _several_members(self) -> list[planner.Layout]:
        whole = [
            share
            for host, cards in self._pools
            if len(cards) == sum([each.backend == cards[0].device.backend for each in host.member.devices])
            and (share := self._share(host, cards))
        ]
        whole.sort(key=_size, reverse=True)
        # A pipeline's stages are equal, so members with the very same devices are tried first.
        for pipelined, kind in product((False, True), (_device_models, _backend_and_count)):
            alike: dict[object, list[planner.MemberShare]] = {}
            for share in whole:
                if pipelined or share.stages == 1:
                    alike.setdefault(kind(share), []).append(share)
            for shares in alike.values():
                need = required_vram(self._job, self._model, len(shares[0].cards) // shares[0].stages)
                held = list(accumulate(sum(share.vram) for share in shares))
                if self._fits(layout := shares[: bisect_left(held, need) + 1]):
                    return [layout]
        return []

    def _chosen_members(self) -> list[planner.Layout]:
        shares = [share for host, cards in self._pools if (share := self._share(host, cards))]
        kinds = set(map(_backend_and_count, shares))
        fits = (
            sum(len(share.cards) for share in shares) == self._count
            and len(kinds) == 1
            and self._fits(shares)
        )
        return [sorted(shares, key=_size, reverse=True)] if fits else []

    def _share(self, host: planner.MemberResources, cards: list[planner.Card]) -> planner.MemberShare | None:
        return next(self._shares(host, cards), None)

    def _shares(
        self, host: planner.MemberResources, cards: list[planner.Card]
    ) -> Iterator[planner.MemberShare]:
        """Each way in which vLLM can use all of these devices, with the fewest stages first."""
        cards = sorted(cards, key=lambda card: card.device.index)
        claims = [self._claim(card) for card in cards]
        for stages in range(1, len(cards) + 1):
            if len(cards) % stages == 0 and loads_in_parallel(self._model, len(cards) // stages):
                share = planner.MemberShare(host, cards, claims, self._job.needs.memory, stages=stages)
                if share.ram_claim <= host.ram:
                    yield share


def _backend_and_count(share: planner.MemberShare) -> object:
    return share.cards[0].device.backend, len(share.cards)


def _device_models(share: planner.MemberShare) -> object:
    return share.cards[0].device.backend, *sorted([card.device.name for card in share.cards])


def _size(share: planner.MemberShare) -> tuple[int, int]:
    return len(share.cards), sum(share.vram)
