"""Counts each run once: in its job's totals and timeline, and in the fleet's usage."""

from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.usage import MeteredRun, UsageBook
from meshd_protocol.journal import UnreportedRun
from meshd_protocol.results import ResultBatch, RunUse

_MAX_LOST_RUNS = 2000


def meter_batch(job: JobRecord, batch: ResultBatch, use: RunUse, book: UsageBook) -> None:
    items, seconds = batch.items or batch.stopped, batch.seconds
    ended_at, count = max(use.ended_at, job.admitted.submitted_at), len(items)
    if batch.stopped:
        job.timeline.add(
            batch.member, "evicted" if use.taken_back else "stopped", ended_at, seconds, 1, items.first
        )
    else:
        if won := items - batch.failed:
            job.timeline.add(batch.member, "succeeded", ended_at, seconds, len(won), won.first)
        if batch.failed:
            job.timeline.add(batch.member, "failed", ended_at, seconds, len(batch.failed), batch.failed.first)
        runs, total, cpu_seconds, peak = job.used
        job.used = runs + count, total + seconds, cpu_seconds + use.cpu_seconds, max(peak, use.peak_memory)
    # Its member was only cut off, and the run was counted up to then.
    if lost := job.lost_runs.pop(batch.lease, None):
        seconds, count = max(0, seconds - lost[1]), count - 1
    held = use.millicpus, use.device_millis
    book.add(
        MeteredRun(
            job.user or "", batch.member, ended_at, seconds, *held, count, use.cpu_seconds, use.taken_back
        )
    )


def meter_loss(job: JobRecord, member: str, lost: UnreportedRun, clock: float, book: UsageBook) -> None:
    run = unreported(job, member, lost, clock)
    book.add(run._replace(runs=int(lost.lease not in job.lost_runs)))
    job.timeline.add(member, "lost", run.ended_at, run.seconds, 1, lost.position)
    job.lost_runs[lost.lease] = lost.position, lost.seconds
    if len(job.lost_runs) > _MAX_LOST_RUNS:
        del job.lost_runs[next(iter(job.lost_runs))]


def unreported(job: JobRecord, member: str, run: UnreportedRun, clock: float) -> MeteredRun:
    """The part of a run without a result that has not been counted yet."""
    seconds = max(0, run.seconds - job.lost_runs.get(run.lease, (0, 0))[1])
    ended_at = job.wall_time(clock - run.age)
    return MeteredRun(job.user or "", member, ended_at, seconds, run.millicpus, run.device_millis)
