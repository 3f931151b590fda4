"""Keeps probing this machine's devices, and tells the member what it finds."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.config.member import DeviceSettings
from meshd.member.devices import adapters
from meshd.member.devices.host import Host
from meshd.member.devices.ledger import Ledger, Trouble
from meshd.member.devices.prober import Prober
from meshd.member.devices.reading import Reading
from meshd.member.devices.survey import Survey
from meshd.member.devices.usage import Ours

# The member joins without a probe that takes longer than this at the start.
_FIRST_SURVEY_SECONDS = 3
# A driver may load after the daemon has started.
_DETECT_SECONDS = 30
# A probe that has never found a device is asked less often.
_IDLE_PERIODS = 3


class _Backend:
    def __init__(self, name: str, settings: DeviceSettings, host_root: Path) -> None:
        self.name = name
        self._settings = settings
        self._host = Host(host_root, settings.timeout, settings.tpu_metadata_url)
        self.prober = Prober(name, self._host)
        self.ledger = Ledger(name, settings)
        self._troubles: dict[int, Trouble] = {}
        self._adapters_note: str | None = None
        self._ours = Ours()

    async def read(self, ask_ours: Callable[[], Ours]) -> None:
        reading = await self.prober.read()
        earlier = self._ours
        self._ours = ask_ours() if any(each.processes != [] for each in reading.samples) else Ours()
        # An item may have ended since the vendor listed it.
        ours = earlier | self._ours
        self.ledger.observe(self._in_own_namespace(reading, ours.pids), ours, now())
        await self.check_adapters()

    async def check_adapters(self) -> None:
        if self.name == "npu":
            self._troubles, self._adapters_note = await asyncio.to_thread(
                adapters.check, self._host, self._settings.adapters, self.ledger.samples
            )

    def survey(self) -> Survey:
        note = "; ".join(filter(None, (self.ledger.note, self._adapters_note)))
        errors = {self.name: note} if note else {}
        return Survey(self.ledger.devices(self._troubles, now()), self.ledger.labels, errors)

    def _in_own_namespace(self, reading: Reading, own: Collection[int]) -> Reading:
        """In a container a driver may give the host's PIDs, and our own items would pass for others'."""
        listed = (each.pid for sample in reading.samples for each in sample.processes or ())
        if not own or any(pid in own for pid in listed) or not self._host.in_container():
            return reading
        samples = [
            sample
            if all(self._host.exists(f"proc/{each.pid}") for each in sample.processes or ())
            else replace(sample, processes=None)
            for sample in reading.samples
        ]
        return replace(reading, samples=samples)


def _backends(settings: DeviceSettings, host_root: Path) -> list[_Backend]:
    return [_Backend(name, settings, host_root) for name in dict.fromkeys(settings.backends)]


def _merged(backends: list[_Backend]) -> Survey:
    surveys = [backend.survey() for backend in backends]
    return Survey(
        [device for survey in surveys for device in survey.devices],
        {name: value for survey in surveys for name, value in survey.labels.items()},
        {name: why for survey in surveys for name, why in survey.errors.items()},
    )


async def survey_once(settings: DeviceSettings, host_root: Path) -> Survey:
    """For a command that runs with no daemon. All use counts as others'."""

    async def read(backend: _Backend) -> None:
        try:
            if await backend.prober.detect():
                await backend.read(Ours)
        finally:
            await backend.prober.close()

    backends = _backends(settings, host_root)
    await asyncio.gather(*map(read, backends))
    return _merged(backends)


class DeviceWatch:
    """`tell` gets a first survey soon, and then each change.

    `own_pids` gives every process of every item and runner, and `own_devices` the keys of their devices.
    """

    def __init__(
        self,
        settings: DeviceSettings,
        host_root: Path,
        log: Logger,
        own_pids: Callable[[], Collection[int]],
        own_devices: Callable[[], Collection[str]],
        tell: Callable[[Survey], None],
    ) -> None:
        self._settings = settings
        self._log = log
        self._own_pids = own_pids
        self._own_devices = own_devices
        self._tell = tell
        self._backends = _backends(settings, host_root)
        self._unanswered = {backend.name for backend in self._backends}
        self._answered = asyncio.Event()
        self._told: Survey | None = None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for backend in self._backends:
                tasks.create_task(self._follow(backend, tasks))
            if self._backends:
                with suppress(TimeoutError):
                    # Not `wait_for`, which swallows a cancellation that comes together with the answer.
                    async with asyncio.timeout(_FIRST_SURVEY_SECONDS):
                        await self._answered.wait()
            self._answered.set()
            self._announce()

    async def _follow(self, backend: _Backend, tasks: asyncio.TaskGroup) -> None:
        while not await backend.prober.detect():
            self._heard(backend)
            await asyncio.sleep(_DETECT_SECONDS)
        if backend.name == "npu":
            tasks.create_task(self._follow_adapters(backend))
        backend.ledger.note = "its probe has not answered yet"
        period = self._settings.period
        try:
            while True:
                await backend.read(self._ours)
                self._heard(backend)
                await asyncio.sleep(period if backend.ledger.samples else period * _IDLE_PERIODS)
        finally:
            await backend.prober.close()

    async def _follow_adapters(self, backend: _Backend) -> None:
        while True:
            await asyncio.sleep(self._settings.period)
            await backend.check_adapters()
            self._announce()

    def _ours(self) -> Ours:
        return Ours(frozenset(self._own_pids()), frozenset(self._own_devices()))

    def _heard(self, backend: _Backend) -> None:
        self._unanswered.discard(backend.name)
        if not self._unanswered:
            self._answered.set()
        self._announce()

    def _announce(self) -> None:
        if self._answered.is_set() and (survey := _merged(self._backends)) != self._told:
            self._log_changes(self._told or Survey(), survey)
            self._told = survey
            self._tell(survey)

    def _log_changes(self, old: Survey, new: Survey) -> None:
        for backend in new.errors.keys() - old.errors.keys():
            self._log.warning("a device probe has a problem", backend=backend, why=new.errors[backend])
        for backend in old.errors.keys() - new.errors.keys():
            self._log.info("a device probe works again", backend=backend)
        before = {device.key: device for device in old.devices}
        for device in new.devices:
            if not (was := before.get(device.key)):
                self._log.info("found a device", device=device.key, name=device.name, memory=device.memory)
            healthy, problem = (was.healthy, was.problem) if was else (True, None)
            if healthy and not device.healthy:
                self._log.warning("a device has left the pool", device=device.key, why=device.problem)
            elif device.healthy and not healthy:
                self._log.info("a device is back in the pool", device=device.key)
            elif device.healthy and device.problem and device.problem != problem:
                self._log.warning("a device is degraded", device=device.key, why=device.problem)
