"""Keeps every test away from the developer's own fleet, and shows process logs when one fails."""

import os
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from tests.fleet.harness import XDG_FOLDERS, Fleet, Sandbox

STARTED = pytest.StashKey[list[Sandbox]]()
_SHARING = {
    *("containment", "devices", "files", "gangs", "models", "secured", "simulation", "slots"),
    *("test_access.py", "test_logins.py", "test_unix_accounts.py", "test_environments.py"),
    *("test_async_client.py", "test_docs.py", "test_job_controls.py"),
    *(
        "test_live.py",
        "test_sent_folders.py",
        "test_own_files.py",
        "test_parallel.py",
        "test_stages.py",
        "test_steering.py",
    ),
}


def pytest_configure() -> None:
    # The commands under test would inherit what a background job ignores, or one under `nohup`.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as environment:
        for name in list(os.environ):
            if name.startswith(("NATS_", "MESHD_CONFIG")) and name != "NATS_SERVER_BIN":
                environment.delenv(name)
        for name in XDG_FOLDERS:
            environment.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield


@pytest.fixture
def sandbox(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sandbox]:
    """A user with no fleet."""
    with Sandbox(tmp_path_factory.mktemp("home")) as home:
        yield home


@pytest.fixture
def make_fleet(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Fleet]]:
    """Takes `Fleet`'s options and gives a running bus with no daemons yet."""
    started = request.node.stash.setdefault(STARTED, [])
    with ExitStack() as stack:

        def make(**options: Any) -> Fleet:
            started.append(fleet := Fleet(tmp_path_factory.mktemp("fleet"), **options))
            return stack.enter_context(fleet)

        yield make


@pytest.fixture
def fleet(make_fleet: Callable[..., Fleet]) -> Fleet:
    """One running server with no daemons yet, for this test alone."""
    return make_fleet()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        used = [*getattr(item, "funcargs", {}).values(), *item.stash.get(STARTED, [])]
        for each in {value for value in used if isinstance(value, Sandbox)}:
            report.sections.extend(each.logs())
    return report


@pytest.fixture(scope="session")
def public_data() -> Path:
    """The folder of public device captures and fleet descriptions. They are not part of the project."""
    if not (folder := os.environ.get("MESHD_TEST_DATA")):
        pytest.skip("MESHD_TEST_DATA is not set")
    return Path(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Tests that share a fleet, or the simulation's runs, go to one worker, so that it is made once."""
    for item in items:
        if "_team" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("team"))
        elif "_desk" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group(f"desk-{item.path.stem}"))
        elif sharing := _SHARING.intersection(item.path.parts[-2:]):
            item.add_marker(pytest.mark.xdist_group(min(sharing)))
