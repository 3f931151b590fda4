"""Publishes picks when a job is admitted and when a member's eligibility for it changes.

They cost a pass over the members, so they have a budget. Beyond it they wait, the newest job first.
"""

from meshd.base.effects import Publish
from meshd.leader.books import Job
from meshd.leader.term import Term
from meshd.scheduling.picks import pick
from meshd_protocol.fleet import Pick
from meshd_protocol.messages import Picks

# Each is about 300 bytes, and they go out in one message.
MOST_PICKS = 2000
_PICKS_A_SECOND = 200
_BURST_SECONDS = 4.0


def picks_of(term: Term, job: Job) -> list[Pick]:
    return pick(job.document, (member.view for member in term.members.values()), job.refusals)[:MOST_PICKS]


def publish_picks(term: Term) -> None:
    # During adoption every member is still joining, which says nothing about any job.
    if term.awaited:
        return
    published = set()
    while (term.repicked_jobs or term.repicked_shapes) and term.picks_paid_at <= term.now + _BURST_SECONDS:
        if not term.repicked_jobs:
            shape, _ = term.repicked_shapes.popitem()
            term.repicked_jobs = {job: term.jobs[job] for job in shape.jobs if job not in published}
        else:
            job_id, job = term.repicked_jobs.popitem()
            published.add(job_id)
            term.picks_paid_at = max(term.picks_paid_at, term.now) + len(term.members) / _PICKS_A_SECOND
            picks = Picks(job=job_id, epoch=term.epoch, picks=picks_of(term, job))
            term.emit(Publish(term.setting.subjects.picks(job_id), picks))
