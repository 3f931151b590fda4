"""What the unit and `doctor` do about this machine's cards, desktop and address."""

import socket

import pytest

from meshd.base import network
from meshd.base.logs import make_logger
from meshd.config.daemon import Config
from meshd.member.owner.sleep import SleepInhibitor
from meshd.setup import doctor
from meshd.setup.nvidia_files import make_files
from meshd_protocol.fleet import MemberView
from tests.fleet.harness import wait_until
from tests.hardware.machine import Machine


@pytest.fixture
def machine(tmp_path, monkeypatch) -> Machine:
    monkeypatch.setenv("PATH", (made := Machine(tmp_path)).env["PATH"])
    return made


def test_the_files_of_every_card_are_made_and_not_only_those_of_uvm(machine):
    log = machine.root / "calls"
    (modprobe := machine.write("bin/nvidia-modprobe", f'#!/bin/sh\necho "$*" >> {log}\n')).chmod(0o755)
    machine.write("bin/nvidia-smi", f'#!/bin/sh\necho "smi $*" >> {log}\n').chmod(0o755)
    for address, minor in (("01", 1), ("41", 0)):
        machine.write(
            f"proc/driver/nvidia/gpus/{address}/information", f"Model: X\nDevice Minor: \t {minor}\n"
        )
    make_files(str(modprobe), machine.root)
    assert log.read_text().splitlines() == ["-c 255", "-c 1", "-c 0", "-u -c 0", "smi -L"]


@pytest.mark.parametrize(("desktop", "warnings"), [("KDE", 1), ("cosmic", 1), ("GNOME", 0)])
def test_doctor_warns_of_a_desktop_that_is_never_idle(machine, desktop, warnings):
    machine.write("run/systemd/sessions/2", f"ACTIVE=1\nTYPE=wayland\nCLASS=user\nDESKTOP={desktop}\n")
    assert len(list(doctor._check_desktops(Config(host_root=machine.root)))) == warnings


def test_doctor_fails_a_loopback_address_beside_others(monkeypatch):
    monkeypatch.setattr(doctor, "_why_unreachable", {"ws2": None, "ws3": "no answer"}.get)
    members = [
        MemberView(name=name, address=each)
        for name, each in zip("abc", ("127.0.0.1", "ws2", "ws3"), strict=True)
    ]
    assert [(each.check, each.state) for each in doctor._check_addresses(members)] == [
        ("address of a", "failed"),
        ("address of c", "warning"),
    ]
    assert list(doctor._check_addresses(members[:1])) == []


def test_a_loopback_address_stays_one():
    assert network.interface_for("localhost") == ("127.0.0.1", socket.if_indextoname(1))
    assert network.interface_for("127.0.0.5") == ("127.0.0.5", socket.if_indextoname(1))


def test_the_machine_is_kept_awake_only_while_that_is_wanted(machine):
    lock = machine.root / "lock"
    script = f'#!/bin/sh\necho "$1" > {lock}\nshift 3\n"$@"\nrm {lock}\n'
    machine.write("bin/systemd-inhibit", script).chmod(0o755)
    inhibitor = SleepInhibitor(make_logger("error", "text"))
    inhibitor.hold(wanted=True)
    wait_until(lambda: lock.exists() and lock.read_text() == "--what=sleep:idle\n", "the lock")
    inhibitor.hold(wanted=False)
    wait_until(lambda: not lock.exists(), "its end")
    wait_until(lambda: inhibitor.hold(wanted=False) or inhibitor._child is None, "the child to be reaped")
