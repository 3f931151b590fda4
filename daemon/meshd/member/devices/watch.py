"""Keeps probing this machine's devices and NPUs' network adapters, and tells the member what it finds."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.base.state_dir import write_private
from meshd.config.member import DeviceSettings, adapter_name
from meshd.member.devices.probes.base import ProbeHost
from meshd.member.devices.probes.reading import MIB, ProbeReading, Sample
from meshd.member.devices.probes.registry import PROBES
from meshd.member.devices.survey import AdapterFault, DeviceTracker, OwnUse, Survey

_MAX_ANSWER_BYTES = 8 * MIB
_EXIT_SECONDS = 1
# The member joins without a probe that takes longer than this at the start.
_FIRST_SURVEY_SECONDS = 3
# A driver may load after the daemon has started.
_DETECT_SECONDS = 30
# A probe that has never found a device is asked less often.
_IDLE_PERIODS = 3
_ADAPTERS_FILE = "user/mindx-dl/npu/npu-nic-mapping.json"


class ProbeProcess:
    """Runs one probe in a child process, where a driver that hangs or crashes harms nothing else.

    The child lives on between readings: NVML is slow to start, and tells of Xids only while it runs.
    """

    def __init__(self, backend: str, host: ProbeHost) -> None:
        self._backend = backend
        self._host = host
        self._source = PROBES[backend].source
        # Not asyncio's kind, which is reaped behind our back and complains if the loop closes first.
        self._child: subprocess.Popen[bytes] | None = None
        self._channel: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def detect(self) -> bool:
        return await asyncio.to_thread(PROBES[self._backend](self._host).detect)

    async def read(self, broken: Sequence[str] = ()) -> ProbeReading:
        silent = f"{self._source} gave no answer in {self._host.timeout:g} s"
        if not self._channel and self._child and self._child.poll() is None:
            # It was killed but is stuck in the kernel, and another would only join it.
            return ProbeReading.failed(silent)
        try:
            answers, requests = self._channel or await self._start()
            async with asyncio.timeout(self._host.timeout):
                requests.write(json.dumps(broken).encode() + b"\n")
                return ProbeReading.from_line(await answers.readline())
        except TimeoutError:
            why = silent
        except (ConnectionError, ValueError):
            why = f"the probe of {self._source} crashed"
        except OSError as error:
            why = f"the probe of {self._source} cannot start: {error.strerror}"
        await self.close()
        return ProbeReading.failed(why)

    async def close(self) -> None:
        if not (self._channel and self._child):
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._channel[1].close()
        self._channel = None
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._child.wait, _EXIT_SECONDS)

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = self._spawn(theirs.fileno())
        self._channel = await asyncio.open_connection(sock=ours, limit=_MAX_ANSWER_BYTES)
        return self._channel

    def _spawn(self, descriptor: int) -> subprocess.Popen[bytes]:
        host = self._host
        arguments = (self._backend, str(host.root), str(host.timeout), host.tpu_metadata_url or "")
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "meshd.member.devices.probes.child", *arguments],
            env=host.env,
            stdin=descriptor,
            stdout=descriptor,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def check_adapters(
    host: ProbeHost, configured: Mapping[int, Sequence[str]], npus: Mapping[int, Sample]
) -> tuple[dict[int, AdapterFault], str | None]:
    """The NPUs that have network adapters down, by index, and what is wrong with the vendor's mapping.

    This runs apart from the probe, so that a slow npu-smi does not delay the news of a dead link.
    """
    try:
        mapping = configured or _vendor_mapping(host, npus)
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}, f"/{_ADAPTERS_FILE} is not a mapping of NPUs to adapters, so none is watched"
    names = {name for index in npus for name in mapping.get(index, ())}
    up = {name for name in names if host.read_value(f"sys/class/net/{name}/operstate") == "up"}
    faults = {}
    for index in npus:
        own = mapping.get(index, ())
        if down := [name for name in own if name not in up]:
            fatal = len(down) == len(own)
            why = f"{'all' if fatal else 'some'} of its network adapters are down: {', '.join(down)[:200]}"
            faults[index] = AdapterFault(why, fatal)
    return faults, None


def _vendor_mapping(host: ProbeHost, npus: Mapping[int, Sample]) -> dict[int, list[str]]:
    if (text := host.read_text(_ADAPTERS_FILE)) is None:
        return {}
    by_physical = {}
    for entry in json.loads(text)["npuNics"]:
        if not isinstance(entry["nicNames"], list):
            raise TypeError
        by_physical[int(entry["npuId"])] = [adapter_name(name) for name in entry["nicNames"]]
    return {index: by_physical[npu.physical] for index, npu in npus.items() if npu.physical in by_physical}


class _Backend:
    """One backend's probe, and the tracker that its readings feed."""

    def __init__(self, name: str, settings: DeviceSettings, host_root: Path) -> None:
        self.name = name
        self._settings = settings
        self._host = ProbeHost(host_root, settings.timeout, settings.tpu_metadata_url)
        self.probe = ProbeProcess(name, self._host)
        self.tracker = DeviceTracker(name, settings)
        self._adapter_faults: dict[int, AdapterFault] = {}
        self._adapters_note: str | None = None
        self._ours = OwnUse()

    async def read(self, own_use: Callable[[], OwnUse]) -> None:
        reading = await self.probe.read(self.tracker.broken)
        earlier = self._ours
        self._ours = own_use() if reading.samples else OwnUse()
        # An item may have ended since the vendor listed it.
        ours = OwnUse(earlier.pids | self._ours.pids, earlier.devices | self._ours.devices)
        self.tracker.observe(self._without_foreign_pids(reading, ours.pids), ours, now())
        await self.read_adapters()

    async def read_adapters(self) -> None:
        if self.name == "npu":
            self._adapter_faults, self._adapters_note = await asyncio.to_thread(
                check_adapters, self._host, self._settings.adapters, self.tracker.samples
            )

    def add_to(self, survey: Survey) -> None:
        survey.devices.extend(self.tracker.devices(self._adapter_faults, now()))
        survey.labels.update(self.tracker.labels)
        if note := "; ".join(filter(None, (self.tracker.note, self._adapters_note))):
            survey.errors[self.name] = note

    def _without_foreign_pids(self, reading: ProbeReading, own: Collection[int]) -> ProbeReading:
        """Drop the lists of processes that seem to come from another PID namespace."""
        # In a container a driver may give the host's PIDs, and our own items would pass for others'.
        listed = (each.pid for sample in reading.samples for each in sample.processes or ())
        if not own or any(pid in own for pid in listed) or not self._host.in_container():
            return reading
        samples = []
        for sample in reading.samples:
            local = all(self._host.exists(f"proc/{each.pid}") for each in sample.processes or ())
            samples.append(sample if local else replace(sample, processes=None))
        return replace(reading, samples=samples)


def _backends(settings: DeviceSettings, host_root: Path) -> list[_Backend]:
    return [_Backend(name, settings, host_root) for name in dict.fromkeys(settings.backends)]


def _merged_survey(backends: list[_Backend]) -> Survey:
    survey = Survey()
    for backend in backends:
        backend.add_to(survey)
    return survey


async def survey_once(settings: DeviceSettings, host_root: Path) -> Survey:
    """Probe every backend once, for a command that runs with no daemon. All use counts as others'."""

    async def read(backend: _Backend) -> None:
        try:
            if await backend.probe.detect():
                await backend.read(OwnUse)
        finally:
            await backend.probe.close()

    backends = _backends(settings, host_root)
    await asyncio.gather(*map(read, backends))
    return _merged_survey(backends)


@dataclass
class DeviceWatch:
    """Polls every backend, and calls `on_survey` with a first survey soon, and then with each change."""

    settings: DeviceSettings
    host_root: Path
    log: Logger
    own_use: Callable[[], OwnUse]
    on_survey: Callable[[Survey], None]
    # Fatal events are kept in this file, since a restart of the daemon resets no device.
    faults_file: Path

    def __post_init__(self) -> None:
        self._backends = _backends(self.settings, self.host_root)
        self._boot = ProbeHost(self.host_root, 0).read_value("proc/sys/kernel/random/boot_id")
        self._saved: dict[str, dict[str, str]] = {}
        with suppress(OSError, ValueError, KeyError):
            self._saved = json.loads(self.faults_file.read_text())[self._boot]
        for backend in self._backends:
            backend.tracker.fatal |= self._saved.get(backend.name, {})
        self._unanswered = {backend.name for backend in self._backends}
        self._answered = asyncio.Event()
        self._last_survey: Survey | None = None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for backend in self._backends:
                tasks.create_task(self._poll_probe(backend, tasks))
            if self._backends:
                with suppress(TimeoutError):
                    # Not `wait_for`, which swallows a cancellation that comes together with the answer.
                    async with asyncio.timeout(_FIRST_SURVEY_SECONDS):
                        await self._answered.wait()
            self._answered.set()
            self._report_changes()

    def resume(self, keys: Collection[str]) -> None:
        """Lets devices return that a fatal event has kept out: those with these keys, or else all."""
        for backend in self._backends:
            backend.tracker.resume(keys)

    async def _save_faults(self) -> None:
        fatal = {each.name: dict(each.tracker.fatal) for each in self._backends if each.tracker.fatal}
        if fatal != self._saved:
            self._saved = fatal
            with suppress(OSError):
                await asyncio.to_thread(write_private, self.faults_file, json.dumps({self._boot: fatal}))

    async def _poll_probe(self, backend: _Backend, tasks: asyncio.TaskGroup) -> None:
        while not await backend.probe.detect():
            self._on_answer(backend)
            await asyncio.sleep(_DETECT_SECONDS)
        if backend.name == "npu":
            tasks.create_task(self._poll_adapters(backend))
        backend.tracker.note = "its probe has not answered yet"
        period = self.settings.period
        try:
            while True:
                await backend.read(self.own_use)
                self._on_answer(backend)
                await self._save_faults()
                await asyncio.sleep(period if backend.tracker.samples else period * _IDLE_PERIODS)
        finally:
            await backend.probe.close()

    async def _poll_adapters(self, backend: _Backend) -> None:
        while True:
            await asyncio.sleep(self.settings.period)
            await backend.read_adapters()
            self._report_changes()

    def _on_answer(self, backend: _Backend) -> None:
        self._unanswered.discard(backend.name)
        if not self._unanswered:
            self._answered.set()
        self._report_changes()

    def _report_changes(self) -> None:
        if self._answered.is_set() and (survey := _merged_survey(self._backends)) != self._last_survey:
            self._log_changes(self._last_survey or Survey(), survey)
            self._last_survey = survey
            self.on_survey(survey)

    def _log_changes(self, old: Survey, new: Survey) -> None:
        for backend in new.errors.keys() - old.errors.keys():
            self.log.warning("a device probe has a problem", backend=backend, why=new.errors[backend])
        for backend in old.errors.keys() - new.errors.keys():
            self.log.info("a device probe works again", backend=backend)
        before = {device.key: device for device in old.devices}
        for device in new.devices:
            if not (was := before.get(device.key)):
                self.log.info("found a device", device=device.key, name=device.name, memory=device.memory)
            healthy, problem = (was.healthy, was.problem) if was else (True, None)
            if healthy and not device.healthy:
                self.log.warning("a device has left the pool", device=device.key, why=device.problem)
            elif device.healthy and not healthy:
                self.log.info("a device is back in the pool", device=device.key)
            elif device.healthy and device.problem and device.problem != problem:
                self.log.warning("a device is degraded", device=device.key, why=device.problem)
