"""Probes in their real child processes."""

import asyncio
from dataclasses import replace

import psutil

from meshd.config.member import DeviceSettings
from meshd.member.devices.probes.registry import PROBES
from meshd.member.devices.watch import ProbeProcess, survey_once
from tests.fleet.harness import Sandbox, is_running, wait_until
from tests.hardware.machine import GIB, Machine, card


def test_a_machine_without_the_hardware_is_not_probed(machine: Machine):
    host = replace(machine.host(), env={"PATH": str(machine.root / "bin")})
    assert [name for name, probe in PROBES.items() if probe(host).detect()] == []
    assert DeviceSettings().tpu_metadata_url is None


def test_a_probe_that_crashes_says_so_and_is_started_again(machine: Machine):
    async def readings() -> tuple:
        probe = ProbeProcess("cuda", machine.host(CUDA_VISIBLE_DEVICES="1"))
        machine.nvidia(crash=True)
        crashed = await probe.read()
        machine.nvidia(card("a"), card("b", processes=[{"pid": 5, "memory": 6}]))
        mended = await probe.read()
        await probe.close()
        return crashed, mended

    crashed, mended = asyncio.run(readings())
    assert (crashed.note, crashed.partial) == ("the probe of NVML crashed", True)
    assert [(each.uuid, each.processes[0].pid) for each in mended.samples] == [("GPU-b", 5)]


def test_a_tool_that_hangs_is_killed_with_its_probe(machine: Machine):
    machine.write(
        "bin/npu-smi", '#!/bin/sh\nsleep 600 &\necho $! > "$0.new"; mv "$0.new" "$0.pid"; wait\n'
    ).chmod(0o755)
    pid_file, timeout = machine.root / "bin/npu-smi.pid", 0.25
    # On a slow machine the time may run out before the tool has started.
    while not pid_file.exists() and (timeout := timeout * 2) < 60:
        reading = asyncio.run(ProbeProcess("npu", machine.host(timeout)).read())
        assert reading.note == f"npu-smi gave no answer in {timeout:g} s"
    wait_until(lambda: not is_running(int(pid_file.read_text())), "the tool to end")


def test_a_stuck_probe_ends_with_its_daemon(machine: Machine, sandbox: Sandbox):
    machine.says("mthreads-gmi", "")
    machine.write("bin/mthreads-gmi.hangs")
    command = sandbox.start_cli("devices", "--host-root", machine.root, env=machine.env)

    def family() -> list[psutil.Process]:
        found = psutil.Process(command.pid).children(recursive=True)
        return found if len(found) == 3 else []

    stuck = wait_until(family, "the probe, its tool and its sleep")
    command.kill()
    wait_until(lambda: not any(map(is_running, stuck)), "them to end")


def test_a_tool_that_fails_or_floods_gives_a_short_reason(machine: Machine):
    machine.write("bin/npu-smi", "#!/bin/sh\necho dcmi failed >&2; exit 7\n").chmod(0o755)
    machine.write("bin/mthreads-gmi", "#!/bin/sh\nexec yes\n").chmod(0o755)

    async def note(backend: str) -> str:
        reading = await (probe := ProbeProcess(backend, machine.host())).read()
        await probe.close()
        return reading.note

    assert asyncio.run(note("npu")) == "`npu-smi info` failed with code 7 and printed dcmi failed"
    assert asyncio.run(note("musa")) == "`mthreads-gmi` printed more than 1 MiB"


def test_only_the_chosen_backends_are_probed(machine: Machine):
    machine.amd(1)
    machine.tpu(1)
    survey = asyncio.run(survey_once(DeviceSettings(backends=["tpu"], timeout=60), machine.root))
    assert [device.key for device in survey.devices] == ["tpu:0"]


def test_the_commands_show_devices_faults_and_why_a_probe_failed(machine: Machine, sandbox: Sandbox):
    machine.nvidia(card("a", used=6 * GIB), card("b", ecc=1))
    machine.says("npu-smi info", "\x1b[2Jno driver")
    settings = (
        f'name = "ws1"\nhost_root = "{machine.root}"\n[devices]\ntimeout = 60\nreserve = {{"cuda:7" = 1}}\n'
    )
    config = machine.write("member.toml", settings)
    ran = sandbox.cli("devices", "--config", config, "--json", env=machine.env)
    assert [(each["id"], each["memory"], each["share"], each["healthy"]) for each in ran.json()] == [
        ("ws1:cuda:0", 24 * GIB, 0.75, True),
        ("ws1:cuda:1", 24 * GIB, 1, False),
    ]
    assert "npu: `npu-smi info` printed no table of chips, but \\x1b[2Jno driver" in ran.stderr
    table = sandbox.cli("devices", "--config", config, env=machine.env).text.splitlines()
    assert table[2].split()[0] == "ws1:cuda:1"
    assert table[2].endswith("unhealthy: uncorrected ECC errors: 1")
    findings = sandbox.cli("doctor", "--config", config, "--json", env=machine.env, code=1).json()
    states = {each["check"]: each["state"] for each in findings if each["fix"] or each["state"] == "ok"}
    expected = {"npu probe": "failed", "device cuda:0": "ok", "device cuda:1": "failed", "devices": "warning"}
    assert expected.items() <= states.items()
