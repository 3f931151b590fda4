"""Keeps each shape's eligible members up to date, and each job in the shape that it belongs to."""

from collections.abc import Mapping

from meshd.leader.books import Job, Member
from meshd.leader.members import views
from meshd.leader.term import Term
from meshd.scheduling.classes import SchedulingClass, class_key
from meshd.scheduling.sizes import asking_for
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Refusal

_SPARE_SHAPES = 16
# Beyond these, requests for memory are rounded.
_EXACT_SHAPES = 48


def refresh(term: Term, member: Member) -> None:
    """Call it after any change to a member. Only a change that can affect eligibility visits the shapes."""
    member.measured = None
    if (signature := views.signature(member)) == member.signature:
        return
    before, was_joining = member.standing, member.name in term.joining
    member.signature = signature
    member.standing = standing = views.standing(member, leader=member.record.incarnation == term.setting.me)
    member.room.resize(standing.cpus or 0, standing.memory or 0)
    if views.joining(member):
        term.joining.add(member.name)
    else:
        term.joining.discard(member.name)
    if standing.memory and term.sizes.add(standing.memory):
        _round_down_to(term, standing.memory)
    if not (was_joining and member.name in term.joining):
        term.freed_members.add(member.name)
        for shape in term.shapes.values():
            _reconsider(term, shape, member)
    for program in before.failed.keys() - standing.failed.keys():
        term.marked[program].remove(member.name)
        if not term.marked[program]:
            del term.marked[program]
    for program in sorted(standing.failed.keys() - before.failed.keys()):
        term.marked.setdefault(program, set()).add(member.name)
        for job in term.jobs.values():
            if not job.shape.marked and job.document.program_key == program:
                reshape(term, job)


def shape_for(term: Term, document: JobDocument) -> SchedulingClass:
    """For a job that no member has refused yet. The caller puts the job in it with `enter`."""
    memory = document.needs.memory
    # On unified memory, `vram` comes on top, and the rounded sum might never fit.
    roundable = memory and not (document.model or document.needs.vram)
    if roundable and len(term.shapes) - len(term.spare_shapes) >= _EXACT_SHAPES:
        memory = term.sizes.rounded(memory)
    return _shape(term, document, memory, {})


def enter(term: Term, job: Job) -> None:
    job.shape.jobs[job.id] = None
    term.spare_shapes.pop(job.shape.key, None)
    term.repicked_jobs[job.id] = job
    term.touch(job)


def leave(term: Term, job: Job) -> None:
    shape = job.shape
    del shape.jobs[job.id]
    term.repicked_jobs.pop(job.id, None)
    if not shape.jobs:
        term.repicked_shapes.pop(shape, None)
        term.spare_shapes[shape.key] = None
        if len(term.spare_shapes) > _SPARE_SHAPES:
            oldest = next(iter(term.spare_shapes))
            del term.spare_shapes[oldest], term.shapes[oldest]


def reshape(term: Term, job: Job) -> None:
    """Call it when the job's refusals have changed, or its program is first marked."""
    document, old = job.document, job.shape
    marked, memory = _marked(term, document), old.document.needs.memory
    key = class_key(document, memory, job.refusals, marked=marked)
    if key not in term.shapes:
        shape = term.shapes[key] = old.variant(key, asking_for(document, memory), job.refusals, marked=marked)
        names = {
            name
            for name in {*old.refusals, *job.refusals}
            if old.refusals.get(name) is not job.refusals.get(name)
        }
        for name in names | term.marked.get(document.program_key, set()):
            shape.consider(term.members[name].standing)
    _move(term, job, term.shapes[key])


def _shape(
    term: Term, document: JobDocument, memory: int, refusals: Mapping[str, Refusal]
) -> SchedulingClass:
    marked = _marked(term, document)
    key = class_key(document, memory, refusals, marked=marked)
    if key not in term.shapes:
        shape = term.shapes[key] = SchedulingClass(key, asking_for(document, memory), marked, dict(refusals))
        # One that is joining is considered when it has joined.
        for name, member in term.members.items():
            if name not in term.joining:
                shape.consider(member.standing)
    return term.shapes[key]


def _round_down_to(term: Term, size: int) -> None:
    """Jobs that fit a member of this size must not be rounded up past it."""
    next_step = term.sizes.rounded(size + 1)
    for shape in [each for each in term.shapes.values() if size < each.document.needs.memory <= next_step]:
        for job in [term.jobs[each] for each in shape.jobs]:
            if job.document.needs.memory <= size:
                _move(term, job, _shape(term, job.document, size, job.refusals))


def _move(term: Term, job: Job, shape: SchedulingClass) -> None:
    if shape is not job.shape:
        term.spare_shapes.pop(shape.key, None)
        leave(term, job)
        job.shape = shape
        enter(term, job)
        term.stirred = True


def _marked(term: Term, document: JobDocument) -> bool:
    return bool(document.program) or (bool(term.marked) and document.program_key in term.marked)


def _reconsider(term: Term, shape: SchedulingClass, member: Member) -> None:
    viable, served = shape.viable, shape.eligible
    changed = shape.consider(member.standing)
    if not shape.jobs:
        return
    if changed:
        term.repicked_shapes[shape] = None
    term.stirred |= served is not shape.eligible
    # With nowhere to run, a job that was refused or marked may have to fail, or to be given another chance.
    stranded = not viable and (shape.refusals or shape.document.program_key in term.marked)
    if viable != shape.viable or stranded:
        jobs = map(term.jobs.__getitem__, shape.jobs)
        term.changed_jobs |= {job.id: job for job in jobs if not term.adopting(job)}
