"""Measures meshd on this machine, on loopback. Each figure is a median, with its range."""

import argparse
import os
import platform
import subprocess

import psutil

from tests.benchmarks import (
    balance,
    dashboard,
    footprint,
    gateway,
    growth,
    large_fleet,
    owner,
    placement,
    recovery,
    scale,
    small_jobs,
    throughput,
)
from tests.fleet.harness import find_server

BENCHMARKS = {
    each.__name__: each
    for each in (
        throughput.calls,
        throughput.futures,
        throughput.long_calls,
        throughput.commands,
        throughput.one_call,
        throughput.latency,
        throughput.array,
        small_jobs.small_jobs,
        balance.uneven,
        balance.tail,
        footprint.idle,
        footprint.startup,
        growth.tenfold,
        recovery.leader,
        recovery.member,
        scale.billion,
        scale.history,
        large_fleet.large_fleet,
        placement.models,
        gateway.gateway,
        dashboard.dashboard,
        owner.slowdown,
        owner.notice,
        owner.pause,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="samples for each figure (default: 3)")
    args = parser.parse_args()
    if set(args.names) - BENCHMARKS.keys() or args.rounds < 1:
        parser.error(f"give one round or more, and choose from {', '.join(BENCHMARKS)}")

    server = subprocess.check_output([find_server(), "--version"], text=True).strip()
    print(f"{len(os.sched_getaffinity(0))} CPUs, Python {platform.python_version()}, {server}")
    for name in args.names or BENCHMARKS:
        print(f"\n{name} (CPUs {psutil.cpu_percent(1):.0f}% busy beforehand, load {os.getloadavg()[0]:.1f})")
        for figure, value in BENCHMARKS[name](args.rounds):
            print(f"  {figure:66} {value}", flush=True)


if __name__ == "__main__":
    main()
