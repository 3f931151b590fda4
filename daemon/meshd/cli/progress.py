"""The progress bar. It shares the terminal with outputs and messages, and steps aside for them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from meshd.cli.terminal import say

if TYPE_CHECKING:
    from rich.progress import Progress

    from meshd_protocol.api import JobStatus


class ProgressBar:
    """Draws nothing unless stderr is a terminal. Messages can come from the client's thread."""

    def __init__(self, *, wanted: bool = True) -> None:
        self.mid_line = False
        self._lock = threading.RLock()
        self._bar = _new_bar() if wanted and sys.stderr.isatty() else None

    def show(self, status: "JobStatus") -> None:
        with self._lock:
            # Drawing would wipe out the unfinished line of an item's output.
            if self._bar is None or self.mid_line or status.state.final:
                return
            if not self._bar.task_ids:
                self._bar.add_task(f"job {status.id}", total=status.total, note="")
            note = f"{status.running:,} running" if status.running else status.state.value
            note += f", {status.failed:,} failed" * bool(status.failed)
            self._bar.update(self._bar.task_ids[0], completed=status.succeeded + status.failed, note=note)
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


def _new_bar() -> "Progress | None":
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_interactive:
        return None
    return progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.fields[note]}",
        progress.TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
