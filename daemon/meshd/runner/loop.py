"""A runner's life: take a lease, prepare its program if that is new, run it, report, and again.

It exits as any program does once the daemon closes the channel.
"""

from __future__ import annotations

import os

from .batch import Batch, send
from .channel import HEADER_BYTES, IDLE, OFFSET, REPORTING, SETTING_UP, frame, unframe
from .code_copies import first_that_differs
from .commands import Commands
from .functions import Functions
from .programs import CannotStartError, Program
from .residents import Resident
from .rings import Rings, open_shared
from .watcher import Watcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def serve(channel: int, board_descriptor: int) -> None:
    board, rings = open_shared(board_descriptor)
    os.close(board_descriptor)
    os.set_inheritable(channel, False)
    program: Program | None = None
    launch: dict[str, Any] = {}
    watcher = Watcher()
    with open(channel, "rb", closefd=False) as orders:
        while header := orders.read(HEADER_BYTES):
            order = unframe(orders.read(int.from_bytes(header, "big")))
            board[OFFSET] = SETTING_UP
            try:
                launch = order["launch"] or launch
                program = program or _program(launch["kind"], board, rings)
                # An item that has a scratch folder to itself may find it made anew.
                if order["launch"] or order["one_report"]:
                    _enter(launch)
                if order["launch"]:
                    _check_code(launch)
                    program.prepare(launch)
                board[OFFSET] = IDLE
                _run(program, Batch(channel, order), watcher)
            except CannotStartError as error:
                send(channel, frame({"refused": error.kind, "why": error.why}))
                return
    if program:
        program.close()


def _program(kind: str, board: memoryview, rings: Rings) -> Program:
    if kind == "function":
        return Functions(board)
    return Resident(board) if kind == "resident" else Commands(board, rings)


def _enter(launch: dict[str, Any]) -> None:
    os.umask(launch["umask"])
    try:
        os.chdir(launch["cwd"])
    except OSError as error:
        raise CannotStartError(f"{launch['cwd']}: {error.strerror} (the job's cwd)", "path") from None
    for path, field in launch["paths"]:
        if not os.path.exists(path):
            raise CannotStartError(f"{path}: it is not there ({field})", "path")


def _check_code(launch: dict[str, Any]) -> None:
    if path := first_that_differs(launch["code"]):
        why = "this copy differs from the caller's; update it, or ship the caller's with send"
        raise CannotStartError(f"{path}: {why}", "path")


def _run(program: Program, batch: Batch, watcher: Watcher) -> None:
    watcher.watch(batch, program)
    program.run(batch)
    if program.new_files:
        # For what was made unnoticed.
        batch.amend_last(program.take_new_files)
    watcher.rest()
    batch.peak_memory = program.peak_memory()
    program.board[OFFSET] = IDLE
    program.board[REPORTING] = len(batch.values)
    batch.report(done=True)
    program.board[REPORTING] = 0
