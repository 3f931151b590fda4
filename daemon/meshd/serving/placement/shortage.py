"""Why a model has no candidate, and what would give it one."""

from collections.abc import Iterator, Sequence

from meshd.serving.placement import llama, vllm
from meshd.serving.placement.layers import Shape
from meshd.serving.placement.supply import Card, MemberSupply, base_ram, has_cpus, hosts, usable
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import ModelSpec
from meshd_protocol.units import format_size


def shortfall(job: JobDocument, model: ModelSpec, members: Sequence[MemberView]) -> str:
    able = hosts(job, model, members)
    if not any(host.has_engine for host in able):
        if all(has_cpus(job, member) for member in members):
            return f"no member that can take the job offers the engine {model.engine}"
        return f"no member with {model.engine} has {job.needs.cpus:g} CPUs free"
    if job.needs.devices and (why := _chosen(job, able)):
        return why
    reasons = _vllm(job, model, able) if model.engine == "vllm" else _llama(job, model, able)
    return "; ".join([*reasons, *_remedies(job, model, able)])


def _chosen(job: JobDocument, able: Sequence[MemberSupply]) -> str | None:
    cards = [(host, card) for host in able for cards in host.pools.values() for card in cards]
    found = {f"{host.member.name}:{card.device.key}" for host, card in cards}
    if missing := [name for name in job.needs.devices if name not in found]:
        return f"{', '.join(missing[:8])} of needs.devices cannot be used: absent, unhealthy or held back"
    if len(backends := sorted({card.device.backend for _, card in cards})) > 1:
        return f"needs.devices mixes the backends {' and '.join(backends)}, and one model takes only one"
    return None


def _llama(job: JobDocument, model: ModelSpec, able: Sequence[MemberSupply]) -> Iterator[str]:
    shape, roomiest = Shape(model), max(able, key=lambda host: host.ram)
    has_ram = f"the most that a member has free is {format_size(roomiest.ram)} ({roomiest.member.name})"
    if (ram := base_ram(job, model)) > roomiest.ram:
        yield f"needs {format_size(ram)} of RAM beside its VRAM, and {has_ram}"
        return
    if pools := [(host, cards) for host in able for cards in host.pools.values()]:
        host, cards = max(pools, key=lambda pool: usable(pool[1]))
        need = shape.vram(cards[0], shape.blocks, output=True)
        yield (
            f"needs {format_size(need)} of VRAM for its {shape.blocks + 1} layers, and "
            f"{format_size(shape.overhead(cards[0]))} more for each further device"
        )
        yield f"the most on one member is {_amount(usable(cards), cards, host)}"
        if host.ram < ram or any(card.usable < card.free for card in cards):
            yield f"that member has only {format_size(host.ram)} of RAM free"
        if model.distributed or (job.needs.devices and len(pools) > 1):
            yield from _llama_together(pools)
    else:
        yield "no member has a device that it can use"
    yield from _count(job)
    whole = (model.ram or 0) + shape.ram(0)
    if (model.cpu_offload or job.needs.backends == ["cpu"]) and whole > roomiest.ram:
        yield f"on CPUs alone it needs {format_size(whole)} of RAM, and {has_ram}"


def _llama_together(pools: Sequence[tuple[MemberSupply, list[Card]]]) -> Iterator[str]:
    by_backend: dict[str, int] = {}
    for _, cards in pools:
        backend = cards[0].device.backend
        by_backend[backend] = by_backend.get(backend, 0) + usable(cards)
    backend = max(by_backend, key=by_backend.__getitem__)
    yield f"all {backend} devices together have {format_size(by_backend[backend])}"
    if aloof := {host.member.name for host, _ in pools if host.member.rpc is False}:
        more = f" and {len(aloof) - 1} more" if len(aloof) > 1 else ""
        yield f'{min(aloof)}{more} cannot be a subordinate without "llama.cpp-rpc" in [engines]'


def _vllm(job: JobDocument, model: ModelSpec, able: Sequence[MemberSupply]) -> Iterator[str]:
    ladder = vllm.Ladder(job, model, able)
    yield f"needs {format_size(ladder.need)} of VRAM"
    if not any(host.pools for host in able):
        yield "no member has a device that it can use"
        return
    if all(host.ram < job.needs.memory for host in able):
        yield f"no member has {format_size(job.needs.memory)} of RAM free"
        return
    cards = [card for host in able for cards in host.pools.values() for card in cards]
    if full := sum(not ladder.qualifies(card) for card in cards):
        yield f"{full} of {_devices(len(cards))} cannot spare the {model.utilization:.0%} that vLLM takes"
    if not ladder.pools:
        return
    host, cards = max(ladder.pools, key=lambda pool: sum(map(ladder.claim, pool[1])))
    most = sum(map(ladder.claim, cards))
    yield f"the most on one member is {_amount(most, cards, host)} at utilization {model.utilization:g}"
    if most < ladder.need:
        if model.distributed or job.needs.devices:
            yield "no set of members with equal devices has enough, in a count that divides its heads"
    elif cards[0].unified and job.needs.memory + most > host.ram:
        yield f"that memory is unified, and only {format_size(host.ram)} of RAM is free"
    elif not job.needs.gpus or not ladder.divides(int(job.needs.gpus) or 1):
        yield f"{_splittable(model)} not divisible by any count of devices that is enough"
    yield from _count(job)


def _splittable(model: ModelSpec) -> str:
    counts = ((model.heads, "attention heads"), (model.vocabulary, "vocabulary entries"))
    return f"its {' and '.join(f'{count} {what}' for count, what in counts if count)} are"


def _count(job: JobDocument) -> Iterator[str]:
    if job.needs.devices:
        yield "each of needs.devices has to take a part"
    elif job.needs.gpus >= 1:
        yield f"needs.gpus asks for exactly {_devices(int(job.needs.gpus))} of one member"


def _remedies(job: JobDocument, model: ModelSpec, able: Sequence[MemberSupply]) -> Iterator[str]:
    ladder = vllm.Ladder if model.engine == "vllm" else llama.Ladder
    for option in ("distributed",) if model.engine == "vllm" else ("distributed", "cpu_offload"):
        changed = model.model_copy(update={option: True})
        if not getattr(model, option) and ladder(job, changed, able).layouts():
            yield f"it would fit with model.{option}"


def _amount(size: int, cards: Sequence[Card], host: MemberSupply) -> str:
    return f"{format_size(size)} usable ({host.member.name}, {_devices(len(cards))})"


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"
