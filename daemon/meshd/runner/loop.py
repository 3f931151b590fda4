"""A runner's main loop: take an order, prepare its program, run the items and report, until end of file."""

from __future__ import annotations

import _thread
import os
from contextlib import suppress

from . import channel
from .batch import Batch, send
from .code_copies import first_that_differs
from .commands import CommandProgram
from .contents import ContentError, Contents
from .functions import FunctionProgram
from .programs import CannotStartError, Program, kill_own_tree
from .residents import ResidentProgram

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_GUARD = os.getppid()


class Watchdog:
    """The runner's second thread. It hands back what a slow lease has not started, and notices a dead guard.

    It is woken only when a lease is due sooner than it would wake anyway.
    """

    def __init__(self) -> None:
        self._watched: tuple[Batch, Program] | None = None
        # It is set before `_watched` is read, and read after that is set. So no lease goes unseen.
        self._wakes_at = 0.0
        self._wakeup = _thread.allocate_lock()
        self._wakeup.acquire()
        # Not `threading`, which is slow to import and would be joined at exit.
        _thread.start_new_thread(self._serve, ())

    def watch(self, batch: Batch, program: Program) -> None:
        self._watched = batch, program
        if batch.due < self._wakes_at and self._wakeup.locked():
            self._wakeup.release()

    def unwatch(self) -> None:
        self._watched = None

    def _serve(self) -> None:
        while True:
            self._wakes_at = float("inf")
            seconds = self._check()
            if seconds is not None:
                self._wakes_at = channel.now() + seconds
            self._wakeup.acquire(timeout=-1 if seconds is None else seconds)

    def _check(self) -> float | None:
        """Returns in how many seconds to look again."""
        if not (watched := self._watched):
            return None
        batch, program = watched
        left = batch.due - channel.now()
        if left > 0:
            return left
        if os.getppid() != _GUARD:
            kill_own_tree()
        if not batch.overran and not batch.order["one_report"]:
            batch.overran = True
            batch.hand_back_rest()
            batch.peak_memory = program.peak_memory()
            with suppress(OSError):
                batch.report(done=False)
        return 1


def serve(socket: int, shared_descriptor: int) -> None:
    cursor, rings = channel.open_shared(shared_descriptor)
    os.close(shared_descriptor)
    os.set_inheritable(socket, False)
    program: Program | None = None
    launch: dict[str, Any] = {}
    watchdog, contents = Watchdog(), Contents(socket)
    with open(socket, "rb", closefd=False) as orders:
        while header := orders.read(channel.HEADER_BYTES):
            order = channel.unframe(orders.read(int.from_bytes(header, "big")))
            cursor[channel.OFFSET] = channel.SETTING_UP
            try:
                launch = order["launch"] or launch
                program = program or _program(launch, cursor, rings)
                # An item that has a scratch folder to itself may find it made anew.
                if order["launch"] or order["one_report"]:
                    _enter(launch)
                if order["launch"]:
                    _check_code(launch)
                    program.contents = contents
                    program.prepare(_with_modules(launch, contents))
                cursor[channel.OFFSET] = channel.IDLE
                _run(program, Batch(socket, order, program.cpu_seconds), watchdog)
            except CannotStartError as error:
                send(socket, channel.frame({"refused": error.kind, "why": error.why}))
                return
    if program:
        program.close()


def _program(launch: dict[str, Any], cursor: memoryview, rings: channel.OutputRings) -> Program:
    if launch["terminal"]:
        from .terminal import TerminalProgram

        return TerminalProgram(cursor, rings)
    if (kind := launch["kind"]) == "function":
        return FunctionProgram(cursor)
    return ResidentProgram(cursor) if kind == "resident" else CommandProgram(cursor, rings)


def _enter(launch: dict[str, Any]) -> None:
    """Takes on the launch's umask and directory, and checks that its paths exist."""
    os.umask(launch["umask"])
    try:
        os.chdir(launch["cwd"])
    except OSError as error:
        raise CannotStartError(f"{launch['cwd']}: {error.strerror} (the job's cwd)", "cwd") from None
    for path, field in launch["paths"]:
        if not os.path.exists(path):
            raise CannotStartError(f"{path}: it is not there ({field})", "path")


def _with_modules(launch: dict[str, Any], contents: Contents) -> dict[str, Any]:
    """Puts the caller's editable packages on a command's Python path."""
    if launch["kind"] != "command" or not launch["modules"]:
        return launch
    try:
        path = [*contents.folders(launch["modules"]), *filter(None, [launch["env"].get("PYTHONPATH")])]
    except (ContentError, OSError) as error:
        raise CannotStartError(str(error)) from None
    return {**launch, "env": {**launch["env"], "PYTHONPATH": os.pathsep.join(path)}}


def _check_code(launch: dict[str, Any]) -> None:
    if path := first_that_differs(launch["code"]):
        why = "this copy differs from the caller's; update it, or ship the caller's with send"
        raise CannotStartError(f"{path}: {why}", "path")


def _run(program: Program, batch: Batch, watchdog: Watchdog) -> None:
    watchdog.watch(batch, program)
    program.run(batch)
    if program.new_files:
        # For what was made unnoticed.
        batch.amend_last(program.take_new_files)
    watchdog.unwatch()
    batch.peak_memory = program.peak_memory()
    program.cursor[channel.OFFSET] = channel.IDLE
    program.cursor[channel.REPORTING] = len(batch.values)
    batch.report(done=True)
    program.cursor[channel.REPORTING] = 0
