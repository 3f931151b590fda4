"""What a huge job, and a long history, cost."""

import time
from collections import defaultdict

from tests.benchmarks.measuring import Figures, memory_mib, running_fleet, spread, timed
from tests.fleet.harness import Fleet, wait_until

JOBS = 10_000
JOBS_AT_ONCE = 50


def billion(rounds: int) -> Figures:
    samples = defaultdict(list)
    with running_fleet("only", cpus=2) as fleet:
        for _ in range(rounds):
            for step, seconds in _billion_items(fleet).items():
                samples[step].append(seconds * 1000)
    for step, milliseconds in samples.items():
        yield f"{step}, ms", spread(milliseconds, ".0f")


def _billion_items(fleet: Fleet) -> dict[str, float]:
    start = time.perf_counter()
    job = fleet.submit(program="square", count=10**9)
    submit = time.perf_counter() - start
    wait_until(lambda: fleet.status(job)["succeeded"] > 500_000, "the job to reach full speed")
    return {
        "submit": submit,
        "status while it runs": timed(lambda: fleet.status(job)),
        "cancel, until final": timed(lambda: (fleet.api("cancel", job=job), fleet.wait(job))),
    }


def history(rounds: int) -> Figures:
    with running_fleet("a", "b") as fleet:
        yield "takeover before, s", spread([_takeover(fleet) for _ in range(rounds)])
        leader = fleet.leader()
        yield "leader's memory before any job, MiB", f"{memory_mib(leader, 'VmRSS'):.1f}"
        done = 0
        for mark in (JOBS // 10, JOBS // 2, JOBS):
            _run_and_forget(fleet, mark - done)
            done = mark
            yield f"leader's memory after {done:,} jobs, MiB", f"{memory_mib(leader, 'VmRSS'):.1f}"
        if fleet.leader() is not leader or fleet.api("jobs")["jobs"]:
            raise AssertionError("the leader changed, or a job was not forgotten")
        yield "takeover after, s", spread([_takeover(fleet) for _ in range(rounds)])


def _run_and_forget(fleet: Fleet, count: int) -> None:
    for _ in range(count // JOBS_AT_ONCE):
        with fleet.connect() as bus:
            jobs = [
                bus.request("meshd.api.submit", {"program": "square"})["job"] for _ in range(JOBS_AT_ONCE)
            ]
            for job in jobs:
                ended = bus.request("meshd.api.wait", {"job": job})
                forgotten = bus.request("meshd.api.forget", {"job": job})
                if ended.get("state") != "done" or "error" in forgotten:
                    raise AssertionError(f"job {job}: {ended}, {forgotten}")


def _takeover(fleet: Fleet) -> float:
    """From the leader's death to its successor's first answer. The dead daemon is then started again."""
    victim = fleet.leader()
    victim.kill()
    seconds = timed(lambda: fleet.api("jobs"))
    wait_until(lambda: not fleet.members()[victim.name]["up"], "the old leader to be given up")
    victim.start()
    fleet.wait_up(victim.name)
    return seconds
