"""Runs the owner policy: feeds it readings and the owner's requests, and passes on its verdicts."""

import asyncio
import contextlib
import math
import os
import pwd
from collections.abc import Callable
from pathlib import Path

from meshd.config import Config
from meshd.logs import Logger
from meshd.owner.control import SOCKET_NAME, Answer, Request, listening
from meshd.owner.own_cpu import OwnCpu
from meshd.owner.pause_file import PauseFile
from meshd.owner.policy import OwnerPolicy, Verdict
from meshd.owner.readings import Readings
from meshd.owner.sensors import PERIOD, Sensors
from meshd.runner.channel import now
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Load


class OwnerWatch:
    """It needs no bus. `items_cpu` gives the CPU seconds that all items and runners have used so far."""

    def __init__(
        self,
        config: Config,
        log: Logger,
        items_cpu: Callable[[], float],
        tell: Callable[[Verdict, Load], None],
    ) -> None:
        self._config = config
        self._log = log
        self._items_cpu = items_cpu
        self._tell = tell
        self._items_uid = _other_uid(config.run.user)
        self._policy = OwnerPolicy(config.owner)
        self._pause = PauseFile(config.state_dir)
        self._keeping = asyncio.Lock()
        self._readings = Readings()

    async def run(self) -> None:
        config = self._config
        self._restore_pause()
        own = OwnCpu(None if config.bus.servers else config.state_dir / "bus")
        sensors = Sensors(
            config.owner, config.host_root, lambda: own.seconds() + self._items_cpu(), self._items_uid
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(sensors.close)
            self._sense(sensors)
            await self._listen(stack, config.state_dir, 0o600)
            if shared := os.environ.get("RUNTIME_DIRECTORY"):
                await self._listen(stack, Path(shared.split(":")[0]), 0o666)
            while True:
                # With the policy off, readings only go into heartbeats.
                await asyncio.sleep(max(PERIOD, config.timings.heartbeat * (config.owner.policy == "off")))
                self._sense(sensors)

    def _sense(self, sensors: Sensors) -> None:
        earlier, self._readings = self._readings, sensors.read(now())
        if lost := sorted(set(self._readings.unknown) - set(earlier.unknown)):
            self._log.info("some sensors cannot be read, and count as calm", sensors=",".join(lost))
        self._policy.observe(self._readings, now())
        self._announce()

    def _announce(self) -> Verdict:
        verdict = self._policy.verdict(now())
        self._tell(verdict, self._readings.load)
        return verdict

    def _restore_pause(self) -> None:
        try:
            seconds = self._pause.remaining()
        except MeshdError as error:
            self._log.warning("a pause cannot be read, so it holds until `meshd resume`", why=error.message)
            seconds = math.inf
        self._policy.paused_until = now() + seconds

    async def _listen(self, stack: contextlib.AsyncExitStack, folder: Path, mode: int) -> None:
        try:
            await stack.enter_async_context(listening(folder / SOCKET_NAME, mode, self._obey))
        except OSError as error:
            self._log.error("`meshd pause` cannot reach this daemon", socket=folder / SOCKET_NAME, why=error)

    async def _obey(self, request: Request, uid: int) -> Answer:
        if uid == self._items_uid:
            return Answer(error=f"items run as {self._config.run.user}, so that user cannot pause or resume")
        pausing = request.verb == "pause"
        seconds = (math.inf if request.seconds is None else request.seconds) if pausing else 0
        self._log.info(
            "the owner paused" if pausing else "the owner resumed", uid=uid, seconds=request.seconds
        )
        # Items stop first: the disk may be slow just when the owner wants the machine back.
        self._policy.paused_until = now() + seconds
        answer = Answer(member=self._config.name, unavailable=self._announce().availability.unavailable)
        try:
            async with self._keeping:
                await asyncio.to_thread(self._pause.keep, seconds)
        except OSError as error:
            return Answer(error=f"the {request.verb} holds, but a restart will undo it: {error}")
        return answer


def _other_uid(user: str | None) -> int | None:
    """The id of `[run] user`, where that tells items apart from the person who runs the daemon."""
    with contextlib.suppress(KeyError):
        if user and (uid := pwd.getpwnam(user).pw_uid) != os.geteuid():
            return uid
    return None
