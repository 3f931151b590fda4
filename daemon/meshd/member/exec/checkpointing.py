"""When an item's checkpoint is saved: now and then while it runs, and after it has ended unfinished.

A save never has a half-written file, as far as the member can tell.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from meshd.base.clock import now
from meshd.member.exec.guard_link import Death
from meshd.member.exec.turn import Turn
from meshd.member.scratch.checkpoints import TICK_SECONDS, FolderBusyError, FolderCopy
from meshd.member.scratch.scratch import Scratch
from meshd_protocol.errors import MeshdError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# Before a folder that is always being written is reported.
_LEAST_PATIENCE = 5.0
# Takes why a save has failed, or None for one that has not.
Tell = Callable[[str | None], None]


@contextlib.asynccontextmanager
async def saving_periodically(turn: Turn, scratch: Scratch, tell: Tell) -> AsyncIterator[None]:
    task = asyncio.create_task(_keep_saving(turn, scratch, tell))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


def doubt_about(turn: Turn, death: Death | None, *, has_save: bool) -> str | None:
    """Why the folder that an item has left may hold a half-written file."""
    if death and (name := death.writing_at_kill or (turn.ended_by_signal and death.writing_at_term)):
        return f"it was stopped while {name[:200]!r} was open for writing"
    watched = death and (
        death.writing_at_term is not None or (death.verdict and death.writing_at_kill is not None)
    )
    if turn.ended_by_signal and not watched and has_save:
        return "it crashed, perhaps in the middle of a file"
    return None


async def _keep_saving(turn: Turn, scratch: Scratch, tell: Tell) -> None:
    period, told = turn.run.job.checkpoint_every, None
    while True:
        await asyncio.sleep(period)
        try:
            if await scratch.save_copy(turn.run, turn.items.first, await _quiet_copy(turn, scratch, period)):
                told = None
                tell(None)
        except (MeshdError, FolderBusyError) as error:
            if told != str(error):
                tell(told := str(error))


async def _quiet_copy(turn: Turn, scratch: Scratch, period: float) -> FolderCopy | None:
    """Waits for a moment when nothing is being written. An item that gives it none is held still."""
    give_up, pause, hold = now() + max(period, _LEAST_PATIENCE), _FIRST_PAUSE, False
    while not turn.supervision.stopping:
        try:
            if not hold:
                return await scratch.copy_checkpoint(turn.runner.pids())
            with turn.supervision.held_still():
                await asyncio.sleep(2 * TICK_SECONDS)
                return await scratch.copy_checkpoint(turn.runner.pids())
        except FolderBusyError as error:
            if now() >= give_up:
                raise
            hold |= error.changing
        await asyncio.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
    return None
