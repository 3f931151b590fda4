"""Prints the status of jobs and items."""

import shlex
import time
from typing import TYPE_CHECKING

from meshd.cli.render.progress import format_duration
from meshd.cli.terminal import print_table

if TYPE_CHECKING:
    from meshd_protocol.answers import ItemRun, ItemStatus, JobStatus
    from meshd_protocol.history import JobUse

_MAX_INPUT_CHARS = 1000


def outcome_line(status: "JobStatus", *, suggest_follow: bool = False) -> str:
    """A job's state and counts in one line."""
    failed = f", {status.failed:,} failed" if status.failed else ""
    reason = f"; {status.reason}" if status.reason else ""
    if suggest_follow and not status.state.final:
        reason += "; --follow waits for the rest"
    counts = f"{status.succeeded:,} of {status.total:,} succeeded{failed}"
    return f"job {status.id} {status.state}: {counts}{reason}"


def print_jobs(every: list["JobStatus"]) -> None:
    heading = ("JOB", "STATE", "SUCCEEDED", "FAILED", "RUNNING", "USER", "SUBMITTED", "ELAPSED", "NAME")
    rows: list[tuple[object, ...]] = [heading]
    for job in every:
        counts = (None if job.service else f"{job.succeeded}/{job.total}", job.failed, job.running)
        times = _local_time(job.submitted_at), format_duration(job.seconds)
        rows.append(
            (job.id, "held" if job.held else job.state, *counts, job.user, *times, job.name or job.program)
        )
    print_table(rows)


def print_job(now: "JobStatus") -> None:
    kinds = {"total", "running", "queued"} | (set() if now.service else {"succeeded", "failed"})
    counts = ", ".join(f"{count:,} {kind}" for kind, count in now.model_dump(include=kinds).items())
    rows = {
        "job": now.id,
        "state": now.state,
        "reason": now.reason,
        "warning": now.warning,
        "transfers": ", ".join(map(str, now.transfers)) or None,
        "name": now.name,
        "program": now.program,
        "retry of": now.retry_of and f"job {now.retry_of}, where {now.inherited:,} succeeded",
        "user": now.user,
        "holds": ", ".join(
            f"{kind} {count:g}" for kind, count in (("cpus", now.cpus), ("gpus", now.gpus)) if count
        )
        or None,
        "priority": now.priority or None,
        "max parallel": now.max_parallel,
        "submitted": _local_time(now.submitted_at),
        "elapsed": format_duration(now.seconds),
        "replicas" if now.service else "items": counts,
        "by member": ", ".join(f"{name} {count:,}" for name, count in sorted(now.by_member.items())) or None,
        **(_use_rows(now.use) if now.use else {}),
    }
    print_table(row for row in rows.items() if row[1] is not None)


def _use_rows(use: "JobUse") -> dict[str, str | None]:
    from meshd_protocol.units import format_size

    memory = f"memory {format_size(use.memory)}" if use.memory else "no memory"
    mean = format_duration(use.seconds / use.runs)
    busy = f"cpus {use.cpu_seconds / use.seconds:.2f}, " if use.seconds else ""
    return {
        "claimed": f"cpus {use.cpus:g}, {memory}, for each item",
        "used": f"{busy}peak memory {format_size(use.peak_memory)}, {mean} a run",
        "advice": use.advice,
    }


def print_item(item: "ItemStatus") -> None:
    from meshd.runner.template import as_text

    given = None if item.input is None else as_text(item.input)
    if given and len(given) > _MAX_INPUT_CHARS:
        given = given[:_MAX_INPUT_CHARS] + "..."
    rows: list[tuple[str, object]] = [
        ("item", f"{item.index} of job {item.job}"),
        ("state", item.state),
        ("input", given),
        ("not shown", f"{item.earlier_runs:,} earlier runs" if item.earlier_runs else None),
    ]
    for run in item.runs:
        rows += [("", ""), *_run_rows(run)]
    print_table(row for row in rows if row[1] is not None)


def _run_rows(run: "ItemRun") -> list[tuple[str, object]]:
    from meshd.cli.render.members import size

    return [
        ("attempt", run.attempt),
        ("rank", run.rank),
        ("member", run.member),
        ("arguments", None if run.arguments is None else shlex.join(run.arguments)),
        ("directory", run.directory),
        ("devices", ", ".join(run.devices) or None),
        ("peak memory", size(run.peak_memory)),
        ("time", None if run.seconds is None else format_duration(run.seconds)),
        ("cpu time", None if run.cpu_seconds is None else format_duration(run.cpu_seconds)),
        ("ending", f"{run.ending}: {run.error}" if run.error else run.ending),
    ]


def _local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
