"""A runner's life: take a lease, prepare its program if that is new, run it, report, and again."""

from __future__ import annotations

import _thread
import os
import sys
from contextlib import suppress

from .batch import Batch, send
from .channel import HEADER_BYTES, IDLE, OFFSET, SETTING_UP, frame, open_board, unframe
from .commands import Commands
from .functions import Functions
from .programs import CannotStartError, Program, die_with_family
from .residents import Resident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KINDS = {"command": Commands, "function": Functions, "resident": Resident}
_GUARD = os.getppid()


def serve(channel: int, board_descriptor: int) -> None:
    board = open_board(board_descriptor)
    os.close(board_descriptor)
    os.set_inheritable(channel, False)
    program: Program | None = None
    with open(channel, "rb", closefd=False) as orders:
        while header := orders.read(HEADER_BYTES):
            order = unframe(orders.read(int.from_bytes(header, "big")))
            board[OFFSET] = SETTING_UP
            try:
                program = _prepared(program, order["launch"], board)
                board[OFFSET] = IDLE
                _run(program, Batch(channel, order))
            except CannotStartError as error:
                send(channel, frame({"refused": error.kind, "why": error.why}))
                return


def _prepared(program: Program | None, launch: dict[str, Any] | None, board: memoryview) -> Program:
    if launch is None:
        assert program is not None, "the first lease brings a launch"
        return program
    try:
        os.chdir(launch["cwd"])
    except OSError as error:
        raise CannotStartError(f"{launch['cwd']}: {error.strerror} (the job's cwd)", "path") from None
    for path in launch["paths"]:
        if not os.path.exists(path):
            raise CannotStartError(f"{path}: it is not there (needs.paths)", "path")
    program = program or _KINDS[launch["kind"]](board)
    program.prepare(launch)
    return program


def _run(program: Program, batch: Batch) -> None:
    finished = _thread.allocate_lock()
    finished.acquire()

    def watch() -> None:
        if not finished.acquire(timeout=batch.order["overrun"]):
            batch.start_no_more()
            with suppress(OSError):
                batch.report(done=False)
            while not finished.acquire(timeout=1):
                if os.getppid() != _GUARD:
                    die_with_family()

    # Not `threading`, which is slow to import and would be joined at exit.
    _thread.start_new_thread(watch, ())
    program.run(batch)
    finished.release()
    sys.stdout.flush()
    program.board[OFFSET] = IDLE
    batch.report(done=True)
