from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from tests.fleet.faults.workload import TIMINGS, Workload
from tests.fleet.harness import Fleet


@pytest.fixture
def fleet(make_fleet: Callable[..., Fleet]) -> Fleet:
    return make_fleet(timings=TIMINGS)


@pytest.fixture
def hold(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Workload]]:
    """Takes `Workload`'s options, and submits it."""
    with ExitStack() as stack:

        def submit(fleet: Fleet, count: int, **options: Any) -> Workload:
            workload = Workload(fleet, tmp_path_factory.mktemp("workload"), count, **options)
            stack.callback(workload.release)
            return workload

        yield submit
