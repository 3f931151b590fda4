"""From layouts to the candidates that are shown and granted."""

from collections.abc import Sequence

from meshd.base.garbage import uncollected
from meshd.serving.placement import llama, scores, vllm
from meshd.serving.placement.supply import Layout, Share, hosts
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import Candidate, ModelSpec

MOST_CANDIDATES = 1000


@uncollected()
def candidates(
    job: JobDocument,
    model: ModelSpec,
    members: Sequence[MemberView],
    own: scores.Own | None = None,
    limit: int = MOST_CANDIDATES,
) -> list[Candidate]:
    """Best first. Among equal scores, each member's freest device comes before any member's second."""
    if job.prefer:
        members = sorted(members, key=lambda member: -len(job.prefer.items() & member.labels.items()))
    ladder = vllm.Ladder if model.engine == "vllm" else llama.Ladder
    layouts = ladder(job, model, hosts(job, model, members)).layouts()
    values = scores.binpack(layouts) if job.strategy == "binpack" else scores.spread(layouts, own or {})
    ranks, turns = [], [0] * len(members)
    for at, value in enumerate(values):
        order = layouts[at][0].host.order
        turns[order] += 1
        # Rounded, so that the order in which floats were added cannot break a tie.
        ranks.append((-round(value, 6), turns[order] * len(members) + order, at))
    ranks.sort()
    return [_candidate(model, layouts[at], -score) for score, _, at in ranks[:limit]]


def _candidate(model: ModelSpec, layout: Layout, score: float) -> Candidate:
    main, *rest = layout
    layered = model.engine == "llama.cpp"
    split = layered and (bool(rest) or len(main.cards) > 1)
    subordinates = [_part(share, sum(share.layers) if layered else None, split, 0, []) for share in rest]
    offloaded = sum([sum(share.layers) for share in layout]) if layered else None
    return _part(main, offloaded, split, score, subordinates)


def _part(
    share: Share, offloaded: int | None, split: bool, score: float, subordinates: list[Candidate]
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
