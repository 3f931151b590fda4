import math
import os
import shutil
import threading
from contextlib import closing

import pytest

from meshd.config.owner import OwnerSettings
from meshd.member.owner.policy import OwnerPolicy, SensorReadings
from meshd.member.owner.sensors import (
    IDLE_PERIOD,
    PERIOD,
    Sensors,
    SlowSensor,
    desktop_idle,
    on_battery,
    terminal_idle,
)
from tests.fleet.harness import wait_until
from tests.fleet.owner.host import GIB, Host

SERVER = OwnerSettings(policy="server")


@pytest.fixture
def host(tmp_path) -> Host:
    return Host(tmp_path / "host")


class Watched:
    """Sensors and a workstation's policy on a four-core host, with a clock that the test moves."""

    def __init__(self, host: Host) -> None:
        self.host, self.now, self.ours = host, 0.0, 0.0
        self.sensors = Sensors(SERVER, host.root, lambda: self.ours, None)
        self.policy = OwnerPolicy(OwnerSettings())
        self.sensors.read(self.now)

    def step(self, *, ours: float = 0, others: float = 0, seconds: float = PERIOD) -> SensorReadings:
        whole = 4 * seconds
        self.now += seconds
        self.ours += ours * whole
        self.host.spend(busy=(ours + others) * whole, idle=(1 - ours - others) * whole)
        readings = self.sensors.read(self.now)
        self.policy.observe(readings, self.now)
        return readings

    @property
    def busy(self) -> str | None:
        return self.policy.verdict(self.now).availability.busy


def test_items_that_fill_every_core_and_queue_for_them_are_not_the_owners_load(host):
    watched = Watched(host)
    for _ in range(20):
        host.set_stalled("cpu", watched.now + PERIOD)
        readings = watched.step(ours=0.98, others=0.02)
        assert (readings.others_cpu, readings.cpu_pressure, watched.busy) == (0.02, 1, None)


@pytest.mark.parametrize("share", [1, 0.5, 0.3])
@pytest.mark.parametrize("begins", [1.01, 1.3, 1.6, 1.85, 1.97])
def test_a_resting_member_notices_load_within_three_seconds_too(host, share, begins):
    watched = Watched(host)
    readings = watched.step(seconds=IDLE_PERIOD)
    while not watched.busy and watched.now < begins + 3:
        seconds = PERIOD if watched.policy.may_become_busy(readings) else IDLE_PERIOD
        loaded = min(1, (watched.now + seconds - begins) / seconds)
        readings = watched.step(others=share * loaded, seconds=seconds)
    assert watched.busy
    assert watched.now <= begins + 3


@pytest.mark.parametrize("shares", [[1], [0.5], [0.26], [0.8, 0], [0, 0.8]])
def test_steady_or_bursty_load_is_noticed_within_three_seconds(host, shares):
    watched = Watched(host)
    for _ in range(4):
        watched.step(ours=1)
    # The load starts just before a reading, which sees none of it.
    for step in range(5):
        share = shares[step % len(shares)]
        watched.step(ours=1 - share, others=share)
    assert watched.busy


def test_time_stolen_waited_or_counted_twice_is_nobodys_load(host):
    sensors = Sensors(SERVER, host.root, lambda: 0, None)
    sensors.read(0)
    host.write("proc/stat", "cpu  10 5 5 40 30 5 5 900 10 5\n")
    assert sensors.read(1).others_cpu == 0.3


def test_counters_that_stand_still_or_go_back_give_no_load(host):
    host.spend(busy=100, idle=100)
    sensors = Sensors(SERVER, host.root, lambda: 0, None)
    sensors.read(0)
    assert sensors.read(1).others_cpu is None
    host.spend(busy=-50, idle=-50)
    assert sensors.read(2).others_cpu is None


@pytest.mark.parametrize("content", [None, "", "cpu some words\n"])
@pytest.mark.parametrize(
    ("file", "sensor"),
    [
        ("stat", "cpu"),
        ("meminfo", "memory"),
        ("pressure/cpu", "cpu_pressure"),
        ("pressure/memory", "memory_pressure"),
    ],
)
def test_a_missing_or_garbled_file_makes_only_its_sensor_unknown(host, file, sensor, content):
    sensors = Sensors(SERVER, host.root, lambda: 0, None)
    load = sensors.read(0).load
    assert (load.unknown_sensors, load.memory_available) == ([], 12 * GIB)
    (host.root / "proc" / file).unlink() if content is None else host.write(f"proc/{file}", content)
    assert sensors.read(1).load.unknown_sensors == [sensor]


def test_a_root_that_describes_no_load_leaves_that_to_the_real_machine(host):
    shutil.rmtree(host.root / "proc")
    assert Sensors(SERVER, host.root, lambda: 0, None).read(0).memory_total > 0


BATTERY = {"type": "Battery", "status": "Discharging"}


@pytest.mark.parametrize(
    ("supplies", "expected"),
    [
        ({}, False),
        ({"BAT0": BATTERY}, True),
        ({"BAT0": BATTERY, "AC": {"type": "Mains", "online": 0}}, True),
        ({"BAT0": BATTERY, "AC": {"type": "Mains", "online": 1}}, False),
        ({"BAT0": BATTERY | {"status": "Not charging"}}, False),
        ({"BAT0": BATTERY | {"status": "Unknown"}, "BAT1": BATTERY}, True),
        ({"mouse": BATTERY | {"scope": "Device"}}, False),
    ],
)
def test_only_the_machines_own_battery_counts_and_only_off_mains(host, supplies, expected):
    for name, attributes in supplies.items():
        host.set_supply(name, **attributes)
    assert on_battery(host.root) is expected


def test_terminal_idle_time_is_that_of_the_latest_input_but_for_items_terminals(host):
    host.type(terminal="pts/ptmx")
    assert terminal_idle(host.root, lambda _: False) == math.inf
    host.type(ago=5000, terminal="pts/0")
    host.type(ago=1000, terminal="pts/1")
    host.type(ago=-30 * 86400, terminal="pts/2")
    assert 1000 <= terminal_idle(host.root, lambda _: False) < 2000
    assert terminal_idle(host.root, lambda uid: uid == os.getuid()) == math.inf


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo no", 0),
        ('[ "$2" = --property=IdleHint ] && echo yes || echo no', math.inf),
        ('[ "$2" = --property=LockedHint ] && echo yes || echo no', math.inf),
        ("exit 1", None),
    ],
)
def test_logind_is_asked_only_about_desktops_in_the_foreground(host, monkeypatch, script, expected):
    host.write("bin/loginctl", f'#!/bin/sh\n[ "$4 $5" = "c2 " ] || exit 9\n{script}\n').chmod(0o755)
    monkeypatch.setenv("PATH", str(host.root / "bin"))
    host.write("run/systemd/sessions/1", "ACTIVE=1\nTYPE=wayland\nCLASS=greeter\n")
    host.write("run/systemd/sessions/3", "ACTIVE=1\nTYPE=tty\nCLASS=user\n")
    host.write("run/systemd/sessions/4", "ACTIVE=0\nTYPE=x11\nCLASS=user\n")
    os.mkfifo(host.root / "run/systemd/sessions/3.ref")
    assert desktop_idle(host.root) == math.inf
    host.write("run/systemd/sessions/c2", "ACTIVE=1\nTYPE=wayland\nCLASS=user\n")
    assert desktop_idle(host.root) == expected


def test_a_sensor_that_hangs_becomes_unknown_and_blocks_nobody():
    hang, released = threading.Event(), threading.Event()

    def read() -> int:
        if hang.is_set():
            released.wait()
        return 1

    with closing(SlowSensor(read, period=0.01, stale_after=0.2)) as sensor:
        wait_until(lambda: sensor.value, "an answer")
        hang.set()
        wait_until(lambda: sensor.value is None, "the answer to go stale")
        released.set()
        wait_until(lambda: sensor.value, "a new answer")
