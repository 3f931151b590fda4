"""Shows how far a job is: the formats for its figures, and the progress bar."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from meshd.cli.terminal import say
from meshd.client.rates import RateEstimator, seconds_left

if TYPE_CHECKING:
    from rich.progress import BarColumn, Progress

    from meshd_protocol.answers import JobStatus


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_count(count: int) -> str:
    """A short form such as 12.3k. It rounds down, so that a job that is nearly done does not look done."""
    for scale, unit in ((10**9, "G"), (10**6, "M"), (1000, "k")):
        if count >= max(scale, 10_000):
            tenths = 10 * count // scale
            return f"{tenths // 10 if tenths >= 1000 else tenths / 10:g}{unit}"
    return str(count)


def format_rate(rate: float) -> str:
    if rate >= 10:
        return f"{format_count(round(rate))}/s"
    count, unit = (rate, "s") if rate >= 1 else (rate * 60, "min") if rate * 60 >= 1 else (rate * 3600, "h")
    return f"{count:.1f}/{unit}" if count < 10 else f"{count:.0f}/{unit}"


def format_duration(seconds: float) -> str:
    """A duration in its two largest units, as the options take them."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    if hours:
        return f"{hour}h{minute:02}m"
    return f"{minute}m{second:02}s" if minute else f"{second}s"


class ProgressBar:
    """A bar on stderr, if that is a terminal. It hides for outputs, and for messages from any thread."""

    def __init__(self, *, wanted: bool = True) -> None:
        self.mid_line = False
        self._estimator = RateEstimator()
        self._lock = threading.RLock()
        self._bar = _new_bar() if wanted and sys.stderr.isatty() else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def show(self, status: "JobStatus") -> None:
        rate = self._estimator.rate(status)
        with self._lock:
            # Drawing would wipe out the unfinished line of an item's output.
            if self._bar is None or self.mid_line or status.state.final:
                return
            if not self._bar.task_ids:
                self._bar.add_task("", total=status.total)
            settled = status.succeeded + status.failed
            words = _description(status, rate, self._bar.console.width)
            self._bar.update(self._bar.task_ids[0], completed=settled, description=words)
            self._bar.columns = _columns(self._bar.console.width)
            self._bar.start()
            self._bar.refresh()

    def hide(self) -> None:
        with self._lock:
            if self._bar is not None and self._bar.live.is_started:
                self._bar.stop()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        with self._lock:
            self.hide()
            yield

    def say(self, message: str) -> None:
        with self.hidden():
            if self.mid_line and sys.stderr.isatty():
                print(file=sys.stderr)
            self.mid_line = False
            say(message)


def _description(status: "JobStatus", rate: float | None, width: int) -> str:
    """The text beside the bar: as many figures as fit, the most telling first."""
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
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    )
