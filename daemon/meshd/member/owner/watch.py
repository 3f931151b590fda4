"""Runs the owner policy: feeds it readings and the owner's requests, and passes on its verdicts."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.base.waking import next_multiple_of
from meshd.config.daemon import Config
from meshd.member.owner import control
from meshd.member.owner.control import ControlReply, ControlRequest
from meshd.member.owner.policy import OwnerPolicy, SensorReadings, Verdict
from meshd.member.owner.sensors import IDLE_PERIOD, PERIOD, OwnCpu, Sensors
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import Device
from meshd_protocol.messages import Load

# A daemon that has just started knows no device yet.
_FIRST_SURVEY_SECONDS = 10


@dataclass
class OwnerWatch:
    """Reads the sensors, serves the control socket, and gives `on_verdict` each verdict. It needs no bus."""

    config: Config
    log: Logger
    # The CPU seconds that all items and runners have used so far.
    items_cpu: Callable[[], float]
    # Whether the member holds anything that the owner could want stopped.
    occupied: Callable[[], bool]
    on_verdict: Callable[[Verdict, Load], None]
    # Whether only items have a user id.
    runs_items: Callable[[int], bool]
    # Gets the requests that are not the owner's.
    on_other: control.Handler
    # Gets the keys of the devices that a resume names.
    on_resume: Callable[[Sequence[str]], None]

    def __post_init__(self) -> None:
        self._policy = OwnerPolicy(self.config.owner)
        self._pause = control.PauseFile(self.config.state_dir)
        self._saving = asyncio.Lock()
        self._readings = SensorReadings()
        self._devices: tuple[Device, ...] = ()
        self._surveyed = asyncio.Event()

    def observe_devices(self, devices: Sequence[Device]) -> None:
        """Note the latest survey's devices, which go to the policy with its next reading."""
        self._devices = tuple(devices)
        self._surveyed.set()

    async def run(self) -> None:
        config = self.config
        self._restore_pause()
        own = OwnCpu(None if config.bus.servers else config.state_dir / "bus")
        sensors = Sensors(
            config.owner, config.host_root, lambda: own.seconds() + self.items_cpu(), self.runs_items
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(sensors.close)
            self._read_sensors(sensors)
            await self._listen(stack, config.state_dir, 0o600)
            if shared := os.environ.get("RUNTIME_DIRECTORY"):
                await self._listen(stack, Path(shared.split(":")[0]), 0o666)
            while True:
                await self._next_reading()
                self._read_sensors(sensors)

    async def _next_reading(self) -> None:
        if self.config.owner.policy == "off":
            # Readings then only go into heartbeats.
            await next_multiple_of(max(PERIOD, self.config.timings.heartbeat))
        elif self.occupied() or self._policy.may_become_busy(self._readings):
            # Not aligned: three periods could then fall just short of `busy_after`.
            await asyncio.sleep(PERIOD)
        else:
            await next_multiple_of(IDLE_PERIOD)

    def _read_sensors(self, sensors: Sensors) -> None:
        earlier, self._readings = self._readings, replace(sensors.read(now()), devices=self._devices)
        if lost := sorted(set(self._readings.unknown) - set(earlier.unknown)):
            self.log.info("some sensors cannot be read, and count as calm", sensors=",".join(lost))
        self._policy.observe(self._readings, now())
        self._report_verdict()

    def _report_verdict(self) -> Verdict:
        verdict = self._policy.verdict(now())
        self.on_verdict(verdict, self._readings.load)
        return verdict

    def _restore_pause(self) -> None:
        try:
            seconds, devices = self._pause.remaining()
        except MeshdError as error:
            self.log.warning("a pause cannot be read, so it holds until `meshd resume`", why=error.message)
            seconds, devices = math.inf, {}
        self._policy.paused_until = now() + seconds
        self._policy.devices_paused_until = {key: now() + left for key, left in devices.items() if left}

    async def _listen(self, stack: contextlib.AsyncExitStack, folder: Path, mode: int) -> None:
        path = folder / control.SOCKET_NAME
        try:
            await stack.enter_async_context(control.listening(path, mode, self._handle_request))
        except OSError as error:
            self.log.error("`meshd pause` cannot reach this daemon", socket=path, why=error)

    async def _handle_request(self, request: ControlRequest, uid: int) -> ControlReply:
        if request.verb not in ("pause", "resume"):
            return await self.on_other(request, uid)
        if self.runs_items(uid):
            return ControlReply(error="items run under this account, so it cannot pause or resume")
        try:
            keys = await self._resolve_devices(request.devices)
        except MeshdError as error:
            return ControlReply(error=error.message)
        named = ",".join(keys) or None
        self.log.info(f"the owner {request.verb}d", uid=uid, seconds=request.seconds, devices=named)
        # Items stop first: the disk may be slow just when the owner wants the machine back.
        if request.verb == "pause":
            self._policy.pause(keys, math.inf if request.seconds is None else now() + request.seconds)
        else:
            self._policy.resume(keys)
            self.on_resume(keys)
        availability = self._report_verdict().availability
        devices = {key: availability.devices.get(key) for key in keys}
        answer = ControlReply(member=self.config.name, unavailable=availability.unavailable, devices=devices)
        try:
            async with self._saving:
                policy, at = self._policy, now()
                left = {key: until - at for key, until in policy.devices_paused_until.items()}
                await asyncio.to_thread(self._pause.save, policy.paused_until - at, left)
        except OSError as error:
            return ControlReply(error=f"the {request.verb} holds, but a restart will undo it: {error}")
        return answer

    async def _resolve_devices(self, names: Sequence[str]) -> list[str]:
        if names:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_SURVEY_SECONDS):
                    await self._surveyed.wait()
        # A paused device can be resumed after it has gone.
        known = {each.key for each in self._devices} | self._policy.devices_paused_until.keys()
        return list(dict.fromkeys(control.resolve_device(name, self.config.name, known) for name in names))
