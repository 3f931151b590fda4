import asyncio
import os
from collections.abc import Callable

import pytest
import structlog

from meshd.config.member import DeviceSettings
from meshd.member.devices.survey import OwnUse, Survey
from meshd.member.devices.watch import DeviceWatch
from tests.hardware.machine import GIB, KFD, Machine


def first_survey(machine: Machine, wanted: Callable[[Survey], object], *backends: str) -> Survey:
    async def watch() -> Survey:
        told = asyncio.Queue[Survey]()
        settings = DeviceSettings(backends=backends, timeout=60)
        log = structlog.wrap_logger(structlog.ReturnLogger())
        devices = DeviceWatch(settings, machine.root, log, lambda: OwnUse({7}, {"rocm:0"}), told.put_nowait)
        running = asyncio.create_task(devices.run())
        while not wanted(survey := await told.get()):
            pass
        running.cancel()
        await asyncio.wait([running])
        return survey

    return asyncio.run(watch())


@pytest.mark.parametrize("backends", [(), ("rocm", "tpu")])
def test_a_machine_with_nothing_to_probe_still_gets_its_first_survey(machine: Machine, backends: tuple):
    assert first_survey(machine, lambda _: True, *backends) == Survey()


@pytest.mark.parametrize(
    ("namespace", "pids", "shares"),
    [
        (4026531836, (20, 22), [0.5, 0.5]),
        (4026532999, (20, 22), [None, 0.5]),
        (4026532999, (21, 22), [0.5, 0.5]),
        (4026532999, (20, 7), [0.5, 1]),
    ],
)
def test_in_a_container_a_process_that_cannot_be_seen_may_be_our_own(
    machine: Machine, namespace: int, pids: tuple, shares: list
):
    machine.amd(2)
    machine.write("proc/21/status")
    (machine.root / "proc/self/ns").mkdir(parents=True)
    os.symlink(f"pid:[{namespace}]", machine.root / "proc/self/ns/pid")
    for card, pid in enumerate(pids):
        machine.write(f"{KFD}/proc/{pid}/vram_{1000 + card}", 8 * GIB)
        machine.write(f"sys/class/drm/renderD{128 + card}/device/mem_info_vram_used", 8 * GIB)
    survey = first_survey(machine, lambda survey: survey.devices, "rocm")
    assert [device.share for device in survey.devices] == shares
