"""What the benchmarks share."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.fleet.harness import Daemon, Fleet, merged
from tests.fleet.programs import PROGRAMS

SLOTS = 2
# A name and what was measured.
Figures = Iterator[tuple[str, str]]


@contextmanager
def running_fleet(*members: str, **config: Any) -> Iterator[Fleet]:
    """With default timings."""
    config = merged({"programs": PROGRAMS}, config)
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), **config) as fleet:
        fleet.start(*members)
        yield fleet


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def spread(samples: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(samples):{form}} ({min(samples):{form}} to {max(samples):{form}})"


def memory_mib(daemon: Daemon, field: str) -> float:
    """`VmRSS` is resident memory now, and `VmHWM` its peak."""
    lines = Path(f"/proc/{daemon.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
