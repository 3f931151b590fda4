"""Runs one lease in a runner, from its inputs to its last report.

An item is charged only for what it did itself. One that is stopped from outside is handed back,
whatever its exit code.
"""

import asyncio
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from meshd.member.events import Progress, Run
from meshd.member.shell.batches import Finished, Packer
from meshd.member.shell.guard_link import Death
from meshd.member.shell.inputs import Inputs
from meshd.member.shell.launch import Launch
from meshd.member.shell.runners import Pool, Runner
from meshd.runner.channel import BEGAN, OFFSET, SETTING_UP, now
from meshd.runner.programs import ending
from meshd.scheduling.lease_size import OVERRUN_SECONDS
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Refusal
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.units import format_size

# After its items are killed, a runner gets this long to report what they had printed.
_REPORT_SECONDS = 0.5


class Execution:
    def __init__(self, run: Run, launch: Launch, member: str, tell: Callable[[Progress], None]) -> None:
        self._run = run
        self._lease = run.grant.lease
        self._launch = launch
        self._member = member
        self._tell = tell
        self._expires = run.expires
        self._runner: Runner | None = None
        self._fetching: asyncio.Task[list[Any] | None] | None = None
        self._stopping = False
        self._timed_out: int | None = None
        self._frozen_at: float | None = None
        self._reported = 0
        self._alarms: list[asyncio.TimerHandle] = []

    async def run(self, inputs: Inputs, pool: Pool) -> Progress:
        """Returns the lease's last word, once no process of it runs."""
        last = Progress(self._lease.id, ended=True)
        try:
            values = await self._fetch(inputs)
            if self._stopping:
                return last
            runner = self._runner = pool.take(self._launch)
        except (MeshdError, OSError) as error:
            return replace(last, refusal=self._refusal("start", str(error)))
        packer = Packer(self._run, self._member, values, self._launch.order["kind"] != "command")
        reusable = False
        try:
            await self._send(runner, values)
            while (report := await runner.receive()) and "refused" not in report:
                progress = self._progress(report, packer)
                if report["done"]:
                    reusable = not (report["retire"] or self._stopping)
                    return progress
                self._tell(progress)
            if report:
                return replace(last, refusal=self._refusal(report["refused"], report["why"]))
            return self._after_death(runner, await runner.kill(), packer)
        finally:
            await self._let_go(runner, pool, reusable=reusable)

    def stop(self, grace: float) -> None:
        """Called again, it can only shorten the grace."""
        if self._fetching:
            self._fetching.cancel()
        first, self._stopping = not self._stopping, True
        if runner := self._runner:
            if first:
                runner.signal(signal.SIGTERM, runner=True)
            self.freeze(False)
            self._after(grace, lambda: runner.signal(signal.SIGKILL, runner=False))
            self._after(grace + _REPORT_SECONDS, lambda: runner.signal(signal.SIGKILL, runner=True))

    def freeze(self, frozen: bool) -> None:
        since = self._frozen_at
        if frozen == (since is not None) or (frozen and self._stopping):
            return
        self._frozen_at = now() if frozen else None
        if runner := self._runner:
            if since is not None:
                # The item's time-out stood still. The runner is frozen, so it cannot be writing here.
                runner.board[BEGAN] = int(min(now(), runner.board[BEGAN] / 1e6 + now() - since) * 1e6)
            runner.freeze(frozen)

    def extend(self, expires: float) -> None:
        self._expires = expires
        if self._runner:
            self._runner.expire_at(expires)

    async def _fetch(self, inputs: Inputs) -> list[Any] | None:
        if self._run.job.upload is None or self._stopping:
            return None if self._stopping else await inputs.of(self._run)
        self._fetching = asyncio.create_task(inputs.of(self._run))
        await asyncio.wait([self._fetching])
        return None if self._fetching.cancelled() else self._fetching.result()

    async def _send(self, runner: Runner, inputs: list[Any] | None) -> None:
        new_job = runner.assign(self._launch)
        if self._frozen_at is not None:
            runner.freeze(True)
        if self._expires is not None:
            runner.expire_at(self._expires)
        if timeout := self._run.job.timeout:
            self._after(timeout, lambda: self._check_time(runner, timeout))
        await runner.send(
            {
                "launch": self._launch.order if new_job else None,
                "indexes": [
                    (run.start, run.stop, run.step) for run in self._run.job.indexes.runs(self._lease.items)
                ],
                "inputs": inputs,
                "attempt": self._run.grant.attempt,
                "start": self._run.grant.start,
                "overrun": OVERRUN_SECONDS,
            }
        )

    def _check_time(self, runner: Runner, timeout: float) -> None:
        offset = runner.board[OFFSET]
        left = runner.board[BEGAN] / 1e6 + timeout - now() if offset >= 0 else timeout
        if self._frozen_at is not None:
            left = min(timeout, _REPORT_SECONDS)
        if left > 0:
            self._after(left, lambda: self._check_time(runner, timeout))
        elif not self._stopping:
            self._timed_out = offset
            self.stop(self._run.job.grace)

    def _progress(self, report: dict[str, Any], packer: Packer) -> Progress:
        finished = Finished(report["first"], report["values"], report["details"], report["seconds"])
        count = len(finished.values)
        if self._timed_out is not None and 0 <= (at := self._timed_out - finished.first) < count:
            finished.values[at] = None
            finished.details.setdefault(at, {})["error"] = self._timeout_error()
        evicted = self._stopping and report["interrupted"] not in (None, self._timed_out)
        if evicted:
            finished = finished.part(0, max(0, report["interrupted"] - finished.first))
        self._reported = finished.first + count
        items = self._lease.items
        return Progress(
            self._lease.id,
            tuple(packer.batches(finished)),
            unstarted=items.slice(report["kept"], len(items)),
            evicted=self._item(report["interrupted"]) if evicted else NOTHING,
            overran=not report["done"],
            ended=report["done"],
        )

    def _after_death(self, runner: Runner, death: Death, packer: Packer) -> Progress:
        last, offset = Progress(self._lease.id, ended=True), runner.board[OFFSET]
        if self._timed_out is not None:
            offset, error = self._timed_out, self._timeout_error()
        elif self._stopping or death.verdict == "expired":
            return replace(last, evicted=self._item(offset) if offset >= self._reported else NOTHING)
        elif death.verdict == "memory":
            error = f"it used more memory than the {format_size(self._launch.memory)} of needs.memory"
            if offset == SETTING_UP:
                return replace(last, refusal=self._refusal("start", f"while it was set up, {error}"))
        elif offset == SETTING_UP:
            said = runner.last_words.decode(errors="replace").strip().splitlines()[-1:]
            why = death.error or ": ".join([f"its runner died while starting, {ending(death.code)}", *said])
            return replace(last, refusal=self._refusal("start", why))
        else:
            error = f"its runner died: {ending(death.code)}"
        if offset < self._reported:
            return last
        crashed = Finished(
            offset, [None], {0: {"error": error, "stderr": runner.last_words}}, OVERRUN_SECONDS
        )
        return replace(last, batches=tuple(packer.batches(crashed)))

    async def _let_go(self, runner: Runner, pool: Pool, *, reusable: bool) -> None:
        self._runner = None
        for alarm in self._alarms:
            alarm.cancel()
        if reusable and self._expires is not None:
            runner.expire_at(None)
        if reusable and self._frozen_at is not None:
            runner.freeze(False)
        task = asyncio.current_task()
        # When the daemon is ending, the guard kills everything and reports to nobody.
        if not reusable and not (task and task.cancelling()):
            await runner.kill()
        pool.put_back(runner if reusable else None)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self._alarms = [alarm for alarm in self._alarms if alarm.when() > loop.time()]
        self._alarms.append(loop.call_later(seconds, action))

    def _item(self, offset: int) -> Ranges:
        return self._lease.items.slice(offset, offset + 1)

    def _timeout_error(self) -> str:
        return f"timed out after {self._run.job.timeout:g} s (timeout)"

    def _refusal(self, kind: Literal["path", "start"], why: str) -> Refusal:
        return Refusal(job=self._lease.job, token=self._lease.token, kind=kind, why=why[:500])
