"""`meshd top`: asks the leader, and keeps the screen."""

import os
import select
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from meshd.cli.exits import unwind_on_signals
from meshd.cli.options import connect, fleet_options
from meshd.cli.pace import Pace, seconds_left
from meshd.cli.terminal import printable
from meshd_protocol.errors import ErrorCode, MeshdError

if TYPE_CHECKING:
    from rich.console import Console

    from meshd.cli.top_frame import Line, Sight
    from meshd.client.blocking import Client
    from meshd_protocol.fleet import MemberView

_PERIOD = 1.0
# A large fleet's members are listed less often, so that watching costs its leader little.
_REST_PER_SECOND_ASKING, _MOST_REST = 20, 60
_KEY_SECONDS = 0.2


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one frame as JSON.")
@fleet_options
def top(as_json: bool) -> None:
    """Watch members, jobs and events. q leaves.

    When stdout is not a terminal, it prints one frame.
    """
    from meshd.cli.top_frame import frame
    from meshd.client.connection import Patience

    # An outage is shown on the screen, so a request is not repeated for long.
    with connect(patience=Patience(request=0) if sys.stdout.isatty() and not as_json else None) as client:
        watcher = _Watcher(client)
        sight = watcher.look()
        if as_json:
            print(_json(sight))
        elif console := _screen():
            _watch(console, watcher, sight)
        else:
            print("\n".join(line.text for line in frame(sight)))


class _Watcher:
    def __init__(self, client: "Client") -> None:
        self.due = 0.0
        self._client = client
        self._members: list[MemberView] = []
        self._members_due = 0.0
        self._paces: dict[int, Pace] = {}

    def look(self) -> "Sight":
        from meshd.cli.top_frame import Sight
        from meshd.client.for_commands import current_jobs, recent_events, store_use

        began = time.monotonic()
        self.due = began + _PERIOD
        if began >= self._members_due:
            self._members = self._client.members()
            self._members_due = began + min((time.monotonic() - began) * _REST_PER_SECOND_ASKING, _MOST_REST)
        jobs, events = current_jobs(self._client), recent_events(self._client)
        current = [job for job in jobs.jobs if not job.state.final]
        self._paces = {job.id: self._paces.get(job.id) or Pace() for job in current}
        rates = {job.id: rate for job in current if (rate := self._paces[job.id].rate(job))}
        return Sight(time.time(), self._members, jobs, rates, events, store_use(self._client))


def _screen() -> "Console | None":
    if not sys.stdout.isatty():
        return None
    from rich.console import Console

    console = Console()
    return console if console.is_interactive else None


def _watch(console: "Console", watcher: _Watcher, sight: "Sight") -> None:
    from rich.text import Text

    unwind_on_signals()
    outage: str | None = None
    drawn: object = None
    with console.screen() as screen, _keys() as keyboard:
        while True:
            if drawn != (shown := (sight.at, outage, console.size)):
                drawn, lines = shown, _lines(sight, outage, *console.size)
                screen.update(*(Text(line.text, line.style, no_wrap=True) for line in lines))
            if select.select(keyboard, [], [], _KEY_SECONDS)[0] and _leaves(os.read(keyboard[0], 64)):
                return
            if time.monotonic() >= watcher.due:
                try:
                    sight, outage = watcher.look(), None
                except MeshdError as error:
                    if error.code != ErrorCode.UNAVAILABLE:
                        raise
                    outage = error.message


def _leaves(typed: bytes) -> bool:
    """Nothing at all means that the terminal has gone."""
    return not typed or b"q" in typed.lower()


def _lines(sight: "Sight", outage: str | None, width: int, height: int) -> list["Line"]:
    from meshd.cli.columns import cut
    from meshd.cli.top_frame import Line, frame

    if outage is None:
        return frame(sight, width, height)
    notice = f"as of {time.strftime('%H:%M:%S', time.localtime(sight.at))}: {outage}"
    return [Line(cut(printable(notice), width), "bold red"), *frame(sight, width, max(height - 1, 1))]


@contextmanager
def _keys() -> Iterator[list[int]]:
    """What to read single keys from, if anything."""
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


def _json(sight: "Sight") -> str:
    from meshd_protocol.codec import to_json

    jobs = [
        job.model_dump()
        | {"rate": sight.rates.get(job.id), "seconds_left": seconds_left(job, sight.rates.get(job.id))}
        for job in sight.jobs.jobs
    ]
    return to_json(
        {
            "members": [member.model_dump() for member in sight.members],
            "jobs": jobs,
            "open": sight.jobs.open,
            "finished": sight.jobs.finished,
            "events": [event.model_dump() for event in sight.events],
            "store": sight.store.model_dump() if sight.store else None,
        }
    )
