"""Runs an engine's planner over the members, and ranks its layouts as candidates, scored from 0 to 100."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from meshd.base.tuning import uncollected
from meshd.serving.placement.llama import LlamaPlanner
from meshd.serving.placement.planner import (
    Layout,
    MemberResources,
    MemberShare,
    Planner,
    free_resources,
    has_cpus,
)
from meshd.serving.placement.vllm import VllmPlanner
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import Candidate, ModelSpec

MAX_CANDIDATES = 1000
_MAIN_WEIGHT = 5
_PLANNERS: dict[str, type[Planner]] = {"llama.cpp": LlamaPlanner, "vllm": VllmPlanner}

# By member, the device keys of each replica that the job has there.
OwnReplicas = Mapping[str, Sequence[Sequence[str]]]


@uncollected()
def candidates(
    job: JobDocument,
    model: ModelSpec,
    members: Sequence[MemberView],
    own: OwnReplicas | None = None,
    limit: int = MAX_CANDIDATES,
) -> list[Candidate]:
    """Where a model fits now, best first. On equal scores, every member's freest device goes first."""
    if job.prefer:
        members = sorted(members, key=lambda member: -len(job.prefer.items() & member.labels.items()))
    layouts = _PLANNERS[model.engine](job, model, free_resources(job, model, members)).layouts()
    values = _binpack_scores(layouts) if job.strategy == "binpack" else _spread_scores(layouts, own or {})
    # `turns` counts each member's layouts so far, so that members with equal scores alternate.
    ranks, turns = [], [0] * len(members)
    # A download takes longer than any score is worth, but replicas that are to be spread still are.
    cached, apart = job.cached_as, own or {} if job.strategy == "spread" else {}
    holders = (
        {each.name for each in members if cached in each.models and each.name not in apart} if cached else ()
    )
    for at, value in enumerate(values):
        order = layouts[at][0].host.order
        turns[order] += 1
        # Rounded, so that the order in which floats were added cannot break a tie.
        fetches = layouts[at][0].host.member.name not in holders
        ranks.append((fetches, -round(value, 6), turns[order] * len(members) + order, at))
    ranks.sort()
    return [_candidate(model, layouts[at], -score) for _, score, _, at in ranks[:limit]]


def shortfall(job: JobDocument, model: ModelSpec, members: Sequence[MemberView]) -> str:
    """Say why a model has no candidate, and which options would give it one."""
    able = free_resources(job, model, members)
    if not any(host.has_engine for host in able):
        if all(has_cpus(job, member) for member in members):
            return f"no member that can take the job offers the engine {model.engine}"
        return f"no member with {model.engine} has {job.needs.cpus:g} CPUs free"
    if job.needs.devices and (why := _explain_chosen_devices(job, able)):
        return why
    planner = _PLANNERS[model.engine]
    reasons = list(planner(job, model, able).explain())
    for option in planner.options:
        changed = model.model_copy(update={option: True})
        if not getattr(model, option) and planner(job, changed, able).layouts():
            reasons.append(f"it would fit with model.{option}")
    return "; ".join(reasons)


def _explain_chosen_devices(job: JobDocument, able: Sequence[MemberResources]) -> str | None:
    cards = [(host, card) for host in able for cards in host.pools.values() for card in cards]
    found = {f"{host.member.name}:{card.device.key}" for host, card in cards}
    if missing := [name for name in job.needs.devices if name not in found]:
        return f"{', '.join(missing[:8])} of needs.devices cannot be used: absent, unhealthy or held back"
    if len(backends := sorted({card.device.backend for _, card in cards})) > 1:
        return f"needs.devices mixes the backends {' and '.join(backends)}, and one model takes only one"
    return None


def _candidate(model: ModelSpec, layout: Layout, score: float) -> Candidate:
    main, *rest = layout
    layered = model.engine == "llama.cpp"
    split = layered and (bool(rest) or len(main.cards) > 1)
    subordinates = [_part(share, sum(share.layers) if layered else None, split, 0, []) for share in rest]
    offloaded = sum([sum(share.layers) for share in layout]) if layered else None
    candidate = _part(main, offloaded, split, score, subordinates)
    stages = 1 if layered else sum([share.stages for share in layout])
    return candidate if stages == 1 else candidate.model_copy(update={"pipeline_parallel": stages})


def _part(
    share: MemberShare, offloaded: int | None, split: bool, score: float, subordinates: list[Candidate]
) -> Candidate:
    member, devices = share.host.member, [card.device for card in share.cards]
    indexes = [device.index for device in devices]
    return Candidate(
        member=member.name,
        address=member.address,
        backend=devices[0].backend if devices else "cpu",
        gpu_indexes=indexes,
        gpu_addresses=[device.address for device in devices if device.address],
        total_gpus=len(member.devices),
        vram=dict(zip(indexes, share.vram, strict=True)),
        ram=share.ram_claim,
        offload_layers=offloaded,
        tensor_split=[card.free for card in share.cards] if split else [],
        layers=dict(zip(indexes, share.layers, strict=False)),
        output_index=share.output.device.index if share.output else None,
        unified=bool(devices) and devices[0].unified,
        score=score,
        subordinates=subordinates,
    )


def _binpack_scores(layouts: Iterable[Layout]) -> list[float]:
    """Score each layout by how full it leaves its members."""
    return [
        (_MAIN_WEIGHT * _fullness(main) + sum(map(_fullness, rest))) / (_MAIN_WEIGHT + len(rest))
        for main, *rest in layouts
    ]


def _fullness(share: MemberShare) -> float:
    # Unified memory has its own term, so it is not counted in this one again.
    ram = share.ram / (share.host.ram or 1)
    if not share.cards:
        return 100 * ram
    vram = max([claim / (card.free or 1) for card, claim in zip(share.cards, share.vram, strict=True)])
    return 100 * (ram + 2 * vram) / 3


def _spread_scores(layouts: Sequence[Layout], own: OwnReplicas) -> list[float]:
    """Score each layout by how few replicas its main's member and devices have, above all of this job."""
    members = {layout[0].host.member.name: layout[0].host.member for layout in layouts}
    ours = {name: len(own.get(name, ())) for name in members}
    others = {name: max(0, member.replicas - ours[name]) for name, member in members.items()}
    weights = _member_weights(ours, others)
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


def _member_weights(ours: Mapping[str, int], others: Mapping[str, int]) -> dict[str, float]:
    few_ours, few_others = _inverse_scale(ours), _inverse_scale(others)
    some_without = 0 in ours.values()

    def weight(name: str) -> float:
        if not ours[name]:
            return 0.85 + 0.15 * few_others(name)
        if some_without:
            return 0.45 + 0.35 * few_ours(name) + 0.20 * few_others(name)
        return 0.50 + 0.25 * few_ours(name) + 0.15 * few_others(name)

    return {name: weight(name) for name in ours}


def _inverse_scale(counts: Mapping[str, int]) -> Callable[[str], float]:
    """A function that gives 1 to the name with the lowest count, down to 0 for the highest."""
    low, high = min(counts.values(), default=0), max(counts.values(), default=0)
    return lambda name: 1 - (counts[name] - low) / (high - low or 1)
