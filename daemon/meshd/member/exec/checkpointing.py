"""Decides when an item's checkpoint can be saved: periodically while it runs, and after it has ended.

A save never has a half-written file, as far as the member can tell.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from meshd.base.clock import now
from meshd.member.exec.guard_link import RunnerExit
from meshd.member.exec.invocation import Invocation
from meshd.member.scratch.checkpoints import TICK_SECONDS, FolderBusyError, FolderCopy
from meshd.member.scratch.scratch import Scratch
from meshd_protocol.errors import MeshdError

_FIRST_PAUSE, _MAX_PAUSE = 0.05, 5.0
# Before a folder that is always being written is reported.
_MIN_WAIT_SECONDS = 5.0
# Takes why a save has failed, or None for one that has not.
ReportSave = Callable[[str | None], None]


@contextlib.asynccontextmanager
async def saving_periodically(
    invocation: Invocation, scratch: Scratch, report: ReportSave
) -> AsyncIterator[None]:
    task = asyncio.create_task(_keep_saving(invocation, scratch, report))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


def why_unsafe_to_save(
    invocation: Invocation, runner_exit: RunnerExit | None, *, has_save: bool
) -> str | None:
    """Why the folder that an item has left may hold a half-written file."""
    if runner_exit and (
        name := runner_exit.writing_at_kill or (invocation.ended_by_signal and runner_exit.writing_at_term)
    ):
        return f"it was stopped while {name[:200]!r} was open for writing"
    watched = runner_exit and (
        runner_exit.writing_at_term is not None
        or (runner_exit.verdict and runner_exit.writing_at_kill is not None)
    )
    if invocation.ended_by_signal and not watched and has_save:
        return "it crashed, perhaps in the middle of a file"
    return None


async def _keep_saving(invocation: Invocation, scratch: Scratch, report: ReportSave) -> None:
    period, last_error = invocation.run.job.checkpoint_every, None
    while True:
        await asyncio.sleep(period)
        try:
            if await scratch.save_copy(
                invocation.run, invocation.items.first, await _quiet_copy(invocation, scratch, period)
            ):
                last_error = None
                report(None)
        except (MeshdError, FolderBusyError) as error:
            if last_error != str(error):
                report(last_error := str(error))


async def _quiet_copy(invocation: Invocation, scratch: Scratch, period: float) -> FolderCopy | None:
    """Copies the checkpoint when nothing is being written. An item that never rests is paused for it."""
    give_up, pause, hold = now() + max(period, _MIN_WAIT_SECONDS), _FIRST_PAUSE, False
    while not invocation.supervisor.stopping:
        try:
            if not hold:
                return await scratch.copy_checkpoint(invocation.runner.pids())
            with invocation.supervisor.paused():
                await asyncio.sleep(2 * TICK_SECONDS)
                return await scratch.copy_checkpoint(invocation.runner.pids())
        except FolderBusyError as error:
            if now() >= give_up:
                raise
            hold |= error.changing
        await asyncio.sleep(pause)
        pause = min(1.2 * pause, _MAX_PAUSE)
    return None
