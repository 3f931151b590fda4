"""Handles the files of items as they run and end: collects their outputs, and saves their checkpoints.

A checkpoint is saved periodically while its item runs, and once more if the item ends unfinished.
A save never has a half-written file, as far as the member can tell.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.member.core.events import Progress
from meshd.member.exec.batches import ItemResults
from meshd.member.exec.guard_link import RunnerExit
from meshd.member.exec.invocation import Invocation, Outcome
from meshd.member.exec.supervisor import IoPhase
from meshd.member.scratch.checkpoints import TICK_SECONDS, Checkpoint, FolderBusyError, FolderCopy
from meshd.member.scratch.scratch import EndedItem, Scratch
from meshd_protocol.errors import MeshdError

_FIRST_PAUSE, _MAX_PAUSE = 0.05, 5.0
# How long to wait at least before a folder that is always being written is reported.
_MIN_WAIT_SECONDS = 5.0


async def collect(invocation: Invocation, scratch: Scratch, finished: ItemResults) -> None:
    """Collects ended items' files. With `batch`, those that no placeholder names go to the first success."""
    if not finished.values:
        return
    details, offsets = finished.details, range(len(finished.values))
    first = next((at for at in offsets if "error" not in details.get(at, {})), 0)
    async with invocation.supervisor.io_phase(IoPhase.STORING):
        for at in offsets if scratch.has_placeholders else [first]:
            index, value = invocation.index(finished.first + at), invocation.input(finished.first + at)
            item = EndedItem(invocation.run, index, value, details.setdefault(at, {}))
            await scratch.collect(item, with_common_files=at == first)
            if not item.details:
                del details[at]


async def collect_outbox(invocation: Invocation, scratch: Scratch, finished: ItemResults) -> None:
    """Collects the files that the runner took out of its folder after a call."""
    calls: dict[int, list[int]] = {}
    for at, details in finished.details.items():
        if "outbox" in details:
            calls.setdefault(details.pop("outbox"), []).append(at)
    for folder, offsets in calls.items():
        at = next((at for at in offsets if "error" not in finished.details[at]), offsets[0])
        item = EndedItem(invocation.run, invocation.index(finished.first + at), None, finished.details[at])
        async with invocation.supervisor.io_phase(IoPhase.STORING):
            await scratch.collect_outbox(item, str(folder))


@dataclass(frozen=True)
class Checkpointer:
    """Decides when one item's checkpoint is saved, and reports each save to the leader."""

    invocation: Invocation
    scratch: Scratch
    log: Logger
    on_progress: Callable[[Progress], None]

    @contextlib.asynccontextmanager
    async def saving_periodically(self) -> AsyncIterator[None]:
        assert self.scratch.checkpoint is not None
        self.invocation.runner.watch(self.scratch.checkpoint)
        task = asyncio.create_task(self._keep_saving())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def finish(self, outcome: Outcome, ended: RunnerExit | None) -> Checkpoint | None:
        """Collects the item's files, and saves it if it may run again. Returns a checkpoint it has spent."""
        details, rules = outcome.finished.details, self.invocation.run.rules
        if saved := bool(outcome.stopped or "error" in details.get(0, {}) or rules.reruns):
            await self._save(ended)
        # An item that has advanced, or may have, is worth another attempt.
        if self.scratch.advanced or not rules.primary:
            details.get(0, {}).pop("no_retry", None)
        await collect(self.invocation, self.scratch, outcome.finished)
        if not saved and "error" in details.get(0, {}):
            await self._save(ended)
        elif not saved and self.scratch.has_save:
            return self.scratch.saves
        return None

    async def _save(self, ended: RunnerExit | None) -> None:
        """Saves an ended item's checkpoint. A failure costs only the progress since the last save."""
        if why := self._why_unsafe(ended):
            self._report(why)
            return
        try:
            async with self.invocation.supervisor.io_phase(IoPhase.SAVING):
                if await self.scratch.save():
                    self._report(None)
        except MeshdError as error:
            self._report(error.message)

    def _why_unsafe(self, ended: RunnerExit | None) -> str | None:
        """Why the folder that the item has left may hold a half-written file."""
        by_signal = self.invocation.ended_by_signal
        if ended and (name := ended.writing_at_kill or (by_signal and ended.writing_at_term)):
            return f"it was stopped while {name[:200]!r} was open for writing"
        killed = ended and ended.verdict and ended.writing_at_kill is not None
        watched = killed or (ended and ended.writing_at_term is not None)
        if by_signal and not watched and self.scratch.has_save:
            return "it crashed, perhaps in the middle of a file"
        return None

    async def _keep_saving(self) -> None:
        period, last_error = self.invocation.run.job.checkpoint_every, None
        while True:
            await asyncio.sleep(period)
            try:
                if await self.scratch.save_copy(await self._quiet_copy(period)):
                    last_error = None
                    self._report(None)
            except (MeshdError, FolderBusyError) as error:
                if last_error != str(error):
                    self._report(last_error := str(error))

    async def _quiet_copy(self, period: float) -> FolderCopy | None:
        """Copies the checkpoint when nothing is being written. An item that never rests is paused for it."""
        supervisor, runner = self.invocation.supervisor, self.invocation.runner
        give_up, pause, hold = now() + max(period, _MIN_WAIT_SECONDS), _FIRST_PAUSE, False
        while not supervisor.stopping:
            try:
                if not hold:
                    return await self.scratch.copy_checkpoint(runner.pids())
                with supervisor.paused():
                    await asyncio.sleep(2 * TICK_SECONDS)
                    return await self.scratch.copy_checkpoint(runner.pids())
            except FolderBusyError as error:
                if now() >= give_up:
                    raise
                hold |= error.changing
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, _MAX_PAUSE)
        return None

    def _report(self, error: str | None) -> None:
        lease = self.invocation.run.grant.lease
        if error:
            self.log.warning("a checkpoint was not saved", job=lease.job, why=error)
        self.on_progress(
            Progress(lease.id, (self.invocation.packer.saving(error, self.scratch.saved_bytes),))
        )
