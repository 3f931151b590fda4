"""`meshd top`: polls the leader, and redraws the screen."""

import os
import select
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from meshd.cli.options import connect, fleet_options
from meshd.cli.terminal import unwind_on_signals
from meshd.client.rates import RateEstimator
from meshd_protocol.errors import ErrorCode, MeshdError

if TYPE_CHECKING:
    from rich.console import Console

    from meshd.cli.render.top import TopSample
    from meshd.client.blocking import Client
    from meshd_protocol.fleet import MemberView

_PERIOD = 1.0
# A large fleet's members are listed less often, so that watching costs its leader little.
_MEMBERS_PAUSE_FACTOR, _MAX_MEMBERS_PAUSE = 20, 60
_KEY_SECONDS = 0.2


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one frame as JSON.")
@fleet_options
def top(as_json: bool) -> None:
    """Watch members, jobs and events. q leaves.

    When stdout is not a terminal, it prints one frame.
    """
    from meshd.cli.render.top import frame, sample_json
    from meshd.client.connection import Patience

    # An outage is shown on the screen, so a request is not repeated for long.
    with connect(patience=Patience(request=0) if sys.stdout.isatty() and not as_json else None) as client:
        poller = _FleetPoller(client)
        sample = poller.poll()
        if as_json:
            print(sample_json(sample))
        elif console := _interactive_console():
            _watch(console, poller, sample)
        else:
            print("\n".join(line.text for line in frame(sample)))


class _FleetPoller:
    """Takes samples of the fleet. `due` is when to take the next, on the monotonic clock."""

    def __init__(self, client: "Client") -> None:
        self.due = 0.0
        self._client = client
        self._members: list[MemberView] = []
        self._members_due = 0.0
        self._estimators: dict[int, RateEstimator] = {}

    def poll(self) -> "TopSample":
        from meshd.cli.render.top import TopSample

        began = time.monotonic()
        self.due = began + _PERIOD
        if began >= self._members_due:
            self._members = self._client.members()
            took = time.monotonic() - began
            self._members_due = began + min(took * _MEMBERS_PAUSE_FACTOR, _MAX_MEMBERS_PAUSE)
        jobs, events = self._client.current_jobs(), self._client.events()
        current = [job for job in jobs.jobs if not job.state.final]
        self._estimators = {job.id: self._estimators.get(job.id) or RateEstimator() for job in current}
        rates = {job.id: rate for job in current if (rate := self._estimators[job.id].rate(job))}
        return TopSample(time.time(), self._members, jobs, rates, events, self._client.store_use())


def _interactive_console() -> "Console | None":
    if not sys.stdout.isatty():
        return None
    from rich.console import Console

    console = Console()
    return console if console.is_interactive else None


def _watch(console: "Console", poller: _FleetPoller, sample: "TopSample") -> None:
    from rich.text import Text

    from meshd.cli.render.top import frame, outage_frame

    unwind_on_signals()
    outage: str | None = None
    drawn: object = None
    with console.screen() as screen, _keyboard() as keyboard:
        while True:
            if drawn != (shown := (sample.at, outage, console.size)):
                drawn, size = shown, console.size
                lines = frame(sample, *size) if outage is None else outage_frame(sample, outage, *size)
                screen.update(*(Text(line.text, line.style, no_wrap=True) for line in lines))
            if select.select(keyboard, [], [], _KEY_SECONDS)[0] and _quits(os.read(keyboard[0], 64)):
                return
            if time.monotonic() >= poller.due:
                try:
                    sample, outage = poller.poll(), None
                except MeshdError as error:
                    if error.code != ErrorCode.UNAVAILABLE:
                        raise
                    outage = error.message


def _quits(typed: bytes) -> bool:
    """Whether `q` was typed, or nothing at all, which means that the terminal has gone."""
    return not typed or b"q" in typed.lower()


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Puts the terminal in cbreak mode. Yields its descriptor in a list, which is empty without one."""
    import termios
    import tty

    if not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield [sys.stdin.fileno()]
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
