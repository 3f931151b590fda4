from tests.fleet.devices.lab import hold, join, on
from tests.fleet.harness import Fleet, is_running, wait_until
from tests.fleet.owner.host import Host
from tests.hardware.machine import GIB, Machine, card

CUDA = "CUDA_VISIBLE_DEVICES"


def test_the_owner_takes_back_only_the_card_that_they_use(fleet: Fleet):
    desk = Machine(fleet.folder / "desk")
    Host(desk.root)
    desk.nvidia(card("a"), card("b"))
    owner = {"policy": "workstation", "busy_after": 0.2, "calm_after": 0.2}
    join(fleet, "desk", desk, cpus=2, owner=owner, devices={"period": 0.3, "timeout": 60})
    job = hold(fleet, {"gpus": 1}, count=2)
    ours = on(job.wait_for(2), CUDA, "GPU-a")
    desk.nvidia(
        card("a", used=20 * GIB, busy=100, processes=[{"pid": ours, "memory": 20 * GIB}]),
        card("b", used=GIB, busy=90, processes=[{"pid": 1, "memory": GIB}]),
    )
    job.wait_until_shown(CUDA, "GPU-a")

    def shares() -> list[float]:
        return [device["share"] for device in fleet.members()["desk"]["devices"]]

    wait_until(lambda: shares() == [1, 0.1], "the leader to hear of each card's share")
    desk.nvidia(card("a"), card("b"))
    job.wait_until_shown(CUDA, "GPU-a", "GPU-b")
    assert is_running(ours)
    assert job.shown("MESHD_ATTEMPT") == ["1", "1"]
