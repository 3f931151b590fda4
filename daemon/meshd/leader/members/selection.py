"""Keeps each shape's eligible members up to date, and each job in the shape that it belongs to."""

from meshd.leader.books import Job, Member
from meshd.leader.members import views
from meshd.leader.term import Term
from meshd.scheduling.shape import Shape, shape_key
from meshd_protocol.job import JobDocument

_SPARE_SHAPES = 16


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


def shape_for(term: Term, document: JobDocument) -> Shape:
    """For a job that no member has refused yet. The caller puts the job in it with `enter`."""
    marked = _marked(term, document)
    key = shape_key(document, {}, marked=marked)
    if key not in term.shapes:
        shape = term.shapes[key] = Shape(key, document, marked)
        # One that is joining is considered when it has joined.
        for name, member in term.members.items():
            if name not in term.joining:
                shape.consider(member.standing)
    return term.shapes[key]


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
    marked = _marked(term, document)
    key = shape_key(document, job.refusals, marked=marked)
    if key not in term.shapes:
        shape = term.shapes[key] = old.variant(key, document, job.refusals, marked=marked)
        names = {
            name
            for name in {*old.refusals, *job.refusals}
            if old.refusals.get(name) is not job.refusals.get(name)
        }
        for name in names | term.marked.get(document.program_key, set()):
            shape.consider(term.members[name].standing)
    shape = term.shapes[key]
    if shape is not old:
        term.spare_shapes.pop(key, None)
        leave(term, job)
        job.shape = shape
        enter(term, job)
        term.stirred = True


def _marked(term: Term, document: JobDocument) -> bool:
    return bool(document.program) or (bool(term.marked) and document.program_key in term.marked)


def _reconsider(term: Term, shape: Shape, member: Member) -> None:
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
