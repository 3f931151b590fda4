"""The progress bar. It shares the terminal with outputs and messages, and steps aside for them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from meshd.cli.pace import Pace, format_duration, format_rate, seconds_left
from meshd.cli.terminal import say

if TYPE_CHECKING:
    from rich.progress import BarColumn, Progress

    from meshd_protocol.answers import JobStatus


class ProgressBar:
    """Draws nothing unless stderr is a terminal. Messages can come from the client's thread."""

    def __init__(self, *, wanted: bool = True) -> None:
        self.mid_line = False
        self._pace = Pace()
        self._lock = threading.RLock()
        self._bar = _new_bar() if wanted and sys.stderr.isatty() else None

    def show(self, status: "JobStatus") -> None:
        rate = self._pace.rate(status)
        with self._lock:
            # Drawing would wipe out the unfinished line of an item's output.
            if self._bar is None or self.mid_line or status.state.final:
                return
            if not self._bar.task_ids:
                self._bar.add_task("", total=status.total)
            settled, words = status.succeeded + status.failed, _words(status, rate, self._bar.console.width)
            self._bar.update(self._bar.task_ids[0], completed=settled, description=words)
            self._bar.columns = _columns(self._bar.console.width)
            self._bar.start()
            self._bar.refresh()

    def hide(self) -> None:
        with self._lock:
            if self._bar is not None and self._bar.live.is_started:
                self._bar.stop()

    @contextmanager
    def aside(self) -> Iterator[None]:
        with self._lock:
            self.hide()
            yield

    def say(self, message: str) -> None:
        with self.aside():
            if self.mid_line and sys.stderr.isatty():
                print(file=sys.stderr)
            self.mid_line = False
            say(message)


def _words(status: "JobStatus", rate: float | None, width: int) -> str:
    """As many as fit beside the bar, the most telling first."""
    left = seconds_left(status, rate)
    words = f"job {status.id}: {status.succeeded + status.failed:,}/{status.total:,}"
    for more in (
        status.failed and f"{status.failed:,} failed",
        *map(str, status.transfers),
        left and f"{format_duration(max(left, 1))} left",
        f"{status.running:,} running" if status.running else status.state.value,
        rate and format_rate(rate),
    ):
        if more and len(f"{words}, {more}") < width - _bar_width(width):
            words += f", {more}"
    return words


def _bar_width(width: int) -> int:
    return min(40, width // 5)


def _columns(width: int) -> tuple["BarColumn", str]:
    from rich.progress import BarColumn

    return BarColumn(_bar_width(width)), "{task.description}"


def _new_bar() -> "Progress | None":
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_interactive:
        return None
    return progress.Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
