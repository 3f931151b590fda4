"""`meshd shell`: this terminal, joined to one in a slot of the fleet."""

import concurrent.futures
import contextlib
import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import click

from meshd.cli.commands.submit import CONTEXT_SETTINGS, checked_job, connect_or_start
from meshd.cli.help import JobCommand
from meshd.cli.inputs.job_options import shell_options
from meshd.cli.options import command_line, fleet_options
from meshd.cli.terminal import ExitCode, say, unwind_on_signals, write_all
from meshd_protocol.errors import MeshdError

if TYPE_CHECKING:
    from meshd.client.blocking import Job

# The caller's own shell, if the member has it.
_LOGIN = 'exec "$(command -v "$0" || command -v bash || echo sh)"'
_DEFAULTS = {"name": "shell", "grace": "2s"}
_PAUSE_SECONDS = 0.05
_QUIET_SECONDS = 1.0
_READ_BYTES = 4096
_END_OF_FILE, _END_OF_FILE_SECONDS = b"\x04", 0.5


@click.command(cls=JobCommand, context_settings=CONTEXT_SETTINGS)
@shell_options
@fleet_options
def shell(**options: Any) -> int:
    """Open a terminal in a slot of the fleet, and exit as its shell does.

    \b
      meshd shell --gpus 1 --memory 16G
      meshd shell --members ws2 --send . -- ipython
    """
    own_shell = ("sh", "-c", _LOGIN, os.path.basename(os.environ.get("SHELL", "bash")))
    options |= {name: value for name, value in _DEFAULTS.items() if options[name] is None}
    document, _ = checked_job(options | {"command": options["command"] or own_shell})
    document |= {"terminal": _size(), "attempts": 1, "cwd_optional": not options["cwd"]}
    document["env"] = {"TERM": os.environ.get("TERM", "xterm"), **document.get("env", {})}
    unwind_on_signals()
    keyboard = _Keyboard()
    client, private = connect_or_start(keyboard.say, None, local=False)
    with client:
        job = client.submit(document, attached=True)
        if private and job.reason:
            return ExitCode.JOB_FAILED
        with keyboard:
            _show(job, keyboard)
        return _ending(job)


def _show(job: "Job", keyboard: "_Keyboard") -> None:
    """Copies the terminal's output until its job ends."""
    run, shown, explain_at = None, 0, time.monotonic() + _QUIET_SECONDS
    while True:
        answer = job.terminal(run=run, shown=shown, wait=1)
        if answer.run is None:
            if job.status().state.final:
                return
            if run is None and time.monotonic() > explain_at:
                explain_at = float("inf")
                if not job.reason and (reason := job.explain()["reason"]):
                    say(f"job {job.id} waits: {reason}")
            time.sleep(_PAUSE_SECONDS if run or explain_at < float("inf") else _QUIET_SECONDS / 2)
            continue
        if run is None:
            say(f"job {job.id} is a terminal on {answer.member}")
            threading.Thread(target=keyboard.send_to, args=(job, run := answer.run), daemon=True).start()
        elif answer.run != run:
            job.cancel()
            continue
        keyboard.take()
        write_all(sys.stdout.buffer, answer.data)
        shown += len(answer.data)


def _ending(job: "Job") -> int:
    record = next(job.results(), {})
    if "files" in record:
        which = [] if record["ok"] else ["--failed"]
        say(f"to get its files: {command_line('fetch', job.id, 'DIR', *which)}")
    if (code := record.get("exit_code")) is not None:
        return int(code if code >= 0 else 128 - code)
    status = job.status()
    say(f"job {job.id} has ended: {record.get('error') or status.reason or status.state}")
    return ExitCode.JOB_FAILED


def _size() -> dict[str, int]:
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(0)
        if columns and rows:
            return {"rows": rows, "columns": columns}
    return {"rows": 24, "columns": 80}


class _Keyboard:
    """Standard input. Once it is taken, a terminal passes on every key, Ctrl-C too."""

    def __init__(self) -> None:
        self._settings = termios.tcgetattr(0) if os.isatty(0) else None
        self._taken = False
        self._resized, self._on_resize = os.pipe()
        os.set_blocking(self._on_resize, False)

    def __enter__(self) -> Self:
        signal.signal(signal.SIGWINCH, self._note_resize)
        return self

    def __exit__(self, *_: object) -> None:
        self._give_back()

    def take(self) -> None:
        if self._settings and not self._taken:
            self._taken = True
            # What has been typed ahead stays.
            tty.setraw(0, termios.TCSADRAIN)

    def say(self, message: str) -> None:
        """While the fleet does not answer, Ctrl-C ends this command."""
        self._give_back()
        say(message)

    def send_to(self, job: "Job", run: str) -> None:
        sent = 0
        # The main thread meets the same trouble, and says what it is.
        with contextlib.suppress(MeshdError, OSError, RuntimeError, concurrent.futures.CancelledError):
            for typed in self._typed(lambda: job.terminal(run=run, size=_size())):
                end = sent + len(typed)
                while job.terminal(run=run, typed_at=sent, typed=typed).typed < end:
                    time.sleep(_PAUSE_SECONDS)
                sent = end

    def _typed(self, on_resize: Callable[[], object]) -> Iterator[bytes]:
        last = b"\n"
        while True:
            ready = select.select([0, self._resized], [], [])[0]
            if self._resized in ready:
                os.read(self._resized, _READ_BYTES)
                on_resize()
            if 0 in ready:
                if not (typed := os.read(0, _READ_BYTES)):
                    break
                yield (last := typed)
        if not self._settings:
            if not last.endswith(b"\n"):
                yield b"\n"
            # A pipe's end lasts. A terminal's is one key, which is lost if a shell changes modes before it.
            while True:
                yield _END_OF_FILE
                time.sleep(_END_OF_FILE_SECONDS)

    def _note_resize(self, *_: object) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._on_resize, b"+")

    def _give_back(self) -> None:
        if self._settings and self._taken:
            self._taken = False
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, self._settings)
