"""Where a job's first item or replica would go, for `meshd plan`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshd.scheduling import picks
from meshd.scheduling.capacity import Capacity, claim_for
from meshd.scheduling.filter import rejections
from meshd.scheduling.picks import gang_shortfall, pick_gang
from meshd.scheduling.score import natural
from meshd.serving.placement.ranking import MAX_CANDIDATES, candidates, shortfall
from meshd_protocol.fleet import MemberView, Pick
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import Candidate, ModelSpec
from meshd_protocol.resources import Claim


@dataclass(frozen=True)
class Preview:
    candidates: list[Candidate] = field(default_factory=list)
    shortfall: str | None = None


def preview(job: JobDocument, members: Sequence[MemberView], picked: Sequence[Pick]) -> Preview:
    """Preview a job's placement. One that takes neither devices nor several members has only its picks."""
    scores = {each.member: each.score or 0 for each in picked if each.eligible}
    if not scores:
        return Preview(shortfall=picks.shortfall(picked))
    if job.model:
        return _model(job, job.model, members)
    if not job.slot_needs.device_count and job.gang == 1:
        return Preview()
    by_name = {member.name: member for member in members}
    eligible = [by_name[name] for name in scores]
    parts = {
        member.name: _part(member, claim, scores[member.name])
        for member in eligible
        if (claim := claim_for(job, member, Capacity.of(member)))
    }
    if job.gang == 1 and parts:
        return Preview([*parts.values()][:MAX_CANDIDATES])
    if job.gang != 1 and (gang := pick_gang(job, map(by_name.__getitem__, parts))):
        first, *rest = (parts[member.name] for member in gang)
        return Preview([first.model_copy(update={"subordinates": rest})])
    waits = f"it would wait: {len(parts)} of {len(eligible)} eligible members have room now"
    return Preview(shortfall=gang_shortfall(job, eligible) or f"{waits}, and it needs {job.gang_size}")


def _model(job: JobDocument, model: ModelSpec, members: Sequence[MemberView]) -> Preview:
    """Place a model as the leader does: busy members count only when the idle ones cannot hold it."""
    able = [member for member in members if not any(rejections(job, member))]
    able.sort(key=lambda member: natural(member.name))
    idle = [member for member in able if not member.busy]
    found = candidates(job, model, idle) or (candidates(job, model, able) if len(idle) < len(able) else [])
    return Preview(found, None if found else f"the model does not fit: {shortfall(job, model, able)}")


def _part(member: MemberView, claim: Claim, score: float) -> Candidate:
    present = {device.key: device for device in member.devices}
    devices = [present[each.key] for each in claim.devices]
    return Candidate(
        member=member.name,
        address=member.address,
        backend=devices[0].backend if devices else "cpu",
        gpu_indexes=[device.index for device in devices],
        gpu_addresses=[device.address for device in devices if device.address],
        total_gpus=len(member.devices),
        vram={each.index: each.memory for each in claim.devices},
        ram=claim.memory,
        unified=any(device.unified for device in devices),
        score=score,
    )
