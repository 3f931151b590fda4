"""Whose load is whose. Where a test needs a calm machine, it describes one under `host_root`."""

import os
import shutil
import statistics
from itertools import groupby, islice

import pytest

from tests.fleet.harness import wait_until
from tests.fleet.owner.watching import CHURN, messages, wait_for_note

pytestmark = pytest.mark.thorough

WORKSTATION = {"policy": "workstation"}


@pytest.mark.parametrize("cgroups", [True, False])
def test_our_own_short_lived_and_detached_processes_are_not_the_owners_load(fleet, host, cgroups):
    # This host is never idle, and all of its time is what the items say that they used. The policy is off
    # because items at idle priority get no time beside other tests; the sensors run all the same.
    fleet.start("ws", cpus=2, host_root=host.root, run={"cgroups": cgroups}, timings={"heartbeat": 0.5})
    fleet.submit(command=[*CHURN, str(host.root)], count=2)
    with fleet.connect() as bus:
        bus.subscribe("meshd.heartbeat.ws")
        shares = (beat["load"].get("others_cpu") for beat in messages(bus))
        assert statistics.median(islice((share for share in shares if share is not None), 7)) < 0.15


def test_an_owners_load_of_short_lived_processes_makes_the_real_machine_busy(fleet, tmp_path):
    # Well below one core, however many the machine has.
    owner = WORKSTATION | {"others_cpu": 0.3 / os.cpu_count(), "cpu_pressure": 1, "min_memory": 0}
    fleet.start("ws", host_root=tmp_path, owner=owner)
    fleet.spawn(*CHURN)
    wait_for_note(fleet, "ws", "busy", "others' cpu")


def test_load_that_swings_around_the_threshold_is_announced_once(fleet, host):
    owner = WORKSTATION | {"busy_after": 0, "calm_after": 60}
    fleet.start("ws", host_root=host.root, owner=owner, timings={"heartbeat": 0.5})
    states = []
    with fleet.connect() as bus:
        bus.subscribe("meshd.heartbeat.ws")
        beats = messages(bus)
        for share in (0.2, 0.35, 0.2, 0.35, 0.21):
            host.spend(busy=share * 1e6, idle=(1 - share) * 1e6)
            states.append(next(beats)["availability"].get("busy"))
            # The step is over once it has left the sensor's window.
            while (beat := next(beats))["load"].get("others_cpu") is not None:
                states.append(beat["availability"].get("busy"))
    assert [bool(state) for state, _ in groupby(states)] == [False, True]


def test_a_sensor_out_of_reach_is_shown_as_unknown_and_counts_as_calm(fleet, host):
    for folder in ("sys", "run", "proc/pressure"):
        shutil.rmtree(host.root / folder)
    fleet.start("ws", host_root=host.root, owner=WORKSTATION)
    unknown = ["battery", "cpu_pressure", "desktop", "memory_pressure"]
    wait_until(lambda: fleet.members()["ws"]["unknown_sensors"] == unknown, "the sensors to be unknown")
    [member] = fleet.cli("members", "--json").json()
    assert (member["unknown_sensors"], member["busy"], member["unavailable"]) == (unknown, None, None)
    assert f"unknown sensors: {', '.join(unknown)}" in fleet.cli("members").text


def test_a_change_goes_out_with_its_reason_and_sends_work_to_the_idle_member(fleet, host):
    fleet.add("spare")
    fleet.add("ws", host_root=host.root, owner=WORKSTATION)
    fleet.wait_up("spare", "ws")
    with fleet.connect() as bus:
        bus.subscribe("meshd.busy.ws")
        host.type()
        assert (
            next(filter(None, (each["availability"].get("busy") for each in messages(bus)))) == "active login"
        )
    wait_for_note(fleet, "ws", "busy", "active login")
    (job := fleet.folder / "job.json").write_text('{"command": ["true"]}')
    assert "ws rejected: busy (owner policy: active login)" in fleet.cli("plan", job).text
    assert {record["member"] for record in fleet.run(command=["true"], count=4)} == {"spare"}
