import asyncio
import os
from collections.abc import Callable

import pytest
import structlog

from meshd.config.member import DeviceSettings
from meshd.member.devices.survey import OwnUse, Survey
from meshd.member.devices.watch import DeviceWatch
from tests.hardware import machine as hardware
from tests.hardware.machine import GIB, KFD, Machine


def first_survey(machine: Machine, wanted: Callable[[Survey], object], *backends: str) -> Survey:
    async def watch() -> Survey:
        told = asyncio.Queue[Survey]()
        settings = DeviceSettings(backends=backends, timeout=60)
        log = structlog.wrap_logger(structlog.ReturnLogger())
        devices = DeviceWatch(
            settings,
            machine.root,
            log,
            lambda: OwnUse({7}, {"rocm:0"}),
            told.put_nowait,
            machine.root / "faults.json",
        )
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


def test_a_fatal_xid_outlasts_the_daemon_but_not_a_reboot(machine: Machine, monkeypatch):
    machine.nvidia(hardware.card("a"))
    machine.write("proc/sys/kernel/random/boot_id", "first")
    monkeypatch.setenv("PYTHONPATH", machine.env["PYTHONPATH"])

    def struck(survey: Survey) -> bool:
        if survey.devices:
            machine.xid("a", 119)
            machine.nvidia(hardware.card("a", used=(survey.devices[0].memory_used or 0) + 1))
        return (machine.root / "faults.json").exists()

    first_survey(machine, struck, "cuda")
    assert first_survey(machine, lambda each: each.devices, "cuda").devices[0].problem.startswith("Xid 119")
    machine.write("proc/sys/kernel/random/boot_id", "second")
    assert first_survey(machine, lambda each: each.devices, "cuda").devices[0].healthy
