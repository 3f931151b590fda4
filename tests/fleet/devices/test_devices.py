"""Real daemons over made-up hardware."""

import shutil

import pytest

from tests.fleet.devices.lab import Lab, on
from tests.fleet.harness import Json, is_running, wait_until
from tests.fleet.programs import shell
from tests.hardware.machine import GIB, KFD

CUDA, NPU, ROCR = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
WHOLE_CARDS = {"gpus": 1, "devices": ["desk:cuda:0", "desk:cuda:1"]}


def npus(*indexes: int) -> Json:
    return {"devices": [f"rack:npu:{index}" for index in indexes]}


def test_items_spread_over_cards_and_slices_and_never_get_a_slices_parent(lab: Lab):
    job = lab.hold({"backends": ["cuda"]}, count=6)
    job.wait_for(4)
    assert job.shown(CUDA) == ["GPU-fast", "GPU-slow", "MIG-1", "MIG-2"]
    assert set(job.shown(ROCR) + job.shown(NPU)) == {""}
    assert lab.leased(job) == 4


def test_an_item_gets_the_very_card_that_it_asked_for_whatever_its_job_sets(lab: Lab):
    named = lab.hold({"devices": ["desk:cuda:0"]}, env={CUDA: "0,1"})
    capable = lab.hold({"gpus": 1, "compute_capability": "9.0"})
    pair = lab.hold({"gpus": 2, "backends": ["rocm"]})
    assert [job.wait_for(1)[0][CUDA] for job in (named, capable)] == ["GPU-slow", "GPU-fast"]
    (run,) = pair.wait_for(1)
    assert (run[ROCR], run["HIP_VISIBLE_DEVICES"], CUDA in run) == ("0,1", "0,1", False)


def test_an_item_with_no_claim_sees_no_device_and_runs_past_items_that_wait_for_one(lab: Lab):
    lab.hold({"backends": ["rocm"]}, count=9, priority=5).wait_for(2)
    (run,) = lab.hold({}, members=["rack"], priority=-5).wait_for(1)
    assert {run[name] for name in (CUDA, NPU, ROCR, "TPU_VISIBLE_CHIPS")} == {""}


def test_claims_never_exceed_a_card_although_nothing_is_allocated_yet(lab: Lab):
    reserved = lab.hold({"devices": ["desk:cuda:0"], "vram": "7GiB"}, count=5)
    thirds = [lab.hold({"devices": ["desk:cuda:1"], "gpus": 0.3}, count=2) for _ in range(2)]
    reserved.wait_for(2)
    wait_until(lambda: sum(len(job.running()) for job in thirds) >= 3, "three tenths three times")
    whole = lab.hold(WHOLE_CARDS, priority=-1)
    assert [lab.leased(reserved), sum(map(lab.leased, thirds)), lab.leased(whole)] == [2, 3, 0]
    assert lab.devices("desk")["cuda:0"]["claimed"] == 14 * GIB


def test_a_warm_runner_never_takes_its_card_to_another_item(lab: Lab):
    def shown(needs: Json) -> list[str]:
        records = lab.fleet.run(program="getenv", inputs=[CUDA], needs=needs, members=["desk"])
        return [record["value"] for record in records]

    claims = ({"devices": ["desk:cuda:0"]}, {"devices": ["desk:cuda:1"]}, {})
    assert list(map(shown, claims)) == [["GPU-slow"], ["GPU-fast"], [""]]


def test_submit_names_the_shortfall(lab: Lab):
    ran = lab.fleet.cli("submit", "--gpus", 99, "--", "true", code=None)
    assert "99" in ran.stderr
    assert "16" in ran.stderr


def test_a_probe_that_hangs_is_shown_and_cpu_work_goes_on(lab: Lab):
    why = {"cuda": "NVML gave no answer in 1 s"}
    wait_until(lambda: lab.fleet.members()["boss"]["device_errors"] == why, "the reason")
    assert [record["ok"] for record in lab.fleet.run(**shell("true"), members=["boss"])] == [True]


def test_garbled_output_is_shown_and_stops_nothing(lab: Lab):
    job = lab.hold(npus(0))
    before = job.wait_for(1)
    lab.rack.says("npu-smi info", "Segmentation fault")
    wait_until(lambda: "Segmentation" in lab.fleet.members()["rack"]["device_errors"].get("npu", ""), "why")
    wait_until(lambda: lab.devices("rack")["npu:0"]["memory_used"] is None, "the figures to be unknown")
    lab.mend()
    wait_until(lambda: not lab.fleet.members()["rack"]["device_errors"], "the probe to work again")
    assert job.running() == job.runs() == before


def test_two_dead_adapters_move_exactly_the_items_behind_them_at_no_charge(lab: Lab):
    staying = lab.hold(npus(4, 5))
    before = staying.wait_for(1)
    blocker = lab.hold(npus(6, 7))
    blocker.wait_for(1)
    moving = lab.hold({"gpus": 1} | npus(0, 1, 6, 7), count=2)
    moving.wait_until_shown(NPU, "0", "1")
    lab.fleet.api("cancel", job=blocker.id)
    lab.rack.adapters("down", "enps0", "enps2")
    moving.wait_until_shown(NPU, "6", "7")
    assert staying.runs() == staying.running() == before
    assert {(run["MESHD_ATTEMPT"], run["MESHD_START"]) for run in moving.running()} == {("1", "2")}
    assert [key for key, each in lab.devices("rack").items() if not each["healthy"]] == [
        f"npu:{n}" for n in range(4)
    ]


@pytest.mark.parametrize(
    ("down", "held", "faulty"),
    [
        (["enps0"], range(8), False),
        (["enps0", "enps2"], range(4), True),
        ([], range(8, 12), False),
        (["eth1"], range(8, 12), True),
        (["eth1", "eth2", "eth3", "eth4"], range(12, 16), False),
    ],
)
def test_an_item_is_faulty_only_if_it_holds_an_npu_with_no_adapter_left(
    lab: Lab, down: list[str], held: range, faulty: bool
):
    job = lab.hold(npus(*held))
    (run,) = job.wait_for(1)
    assert run[NPU] == ",".join(map(str, held))
    lab.rack.adapters("down", *down)
    # By the time that a fault which comes later has stopped another item, this one's fate is settled.
    witness = lab.hold({"devices": ["rack:rocm:0"]})
    witness.wait_for(1)
    errors = lab.rack.write("sys/class/drm/renderD128/device/ras/umc_err_count", "ue: 1\n")
    witness.wait_until_shown(ROCR)
    errors.unlink()
    if faulty:
        job.wait_until_shown(NPU)
        lab.mend()
        assert job.wait_for(1)[0]["MESHD_ATTEMPT"] == "1"
    else:
        assert job.running() == [run]


def test_a_fatal_xid_stops_one_item_and_the_card_returns_only_when_it_is_resumed(lab: Lab):
    job = lab.hold(WHOLE_CARDS, count=2)
    runs = job.wait_for(2)
    lab.desk.xid("slow", 13)
    lab.desk.xid("fast", 79)
    wait_until(lambda: not is_running(on(runs, CUDA, "GPU-fast")), "the item to stop")
    assert is_running(on(runs, CUDA, "GPU-slow"))
    wait_until(
        lambda: any("meshd resume" in (each["problem"] or "") for each in lab.devices("desk").values()), "why"
    )
    lab.fleet.cli("resume", "--config", lab.fleet.daemons["desk"].config_file)
    wait_until(lambda: len(job.runs()) == 3, "the item to start again")
    assert job.shown(CUDA) == ["GPU-fast", "GPU-slow"]


def test_after_a_card_vanishes_its_item_gets_the_other_under_its_new_number(lab: Lab):
    other = lab.hold({"devices": ["rack:rocm:1"], "gpus": 0.5})
    before = other.wait_for(1)
    blocker = lab.hold({"devices": ["rack:rocm:1"], "gpus": 0.5})
    blocker.wait_for(1)
    job = lab.hold({"backends": ["rocm"], "gpus": 0.5})
    (first,) = job.wait_for(1)
    lab.fleet.api("cancel", job=blocker.id)
    shutil.rmtree(lab.rack.root / KFD / "topology/nodes/1")
    wait_until(lambda: job.running() not in ([], [first]), "the item to move")
    assert (job.shown(ROCR), other.running()) == (["0"], before)
    devices = lab.devices("rack")
    assert (devices["rocm:0"]["problem"], devices["rocm:1"]["claimed_millis"]) == ("it has vanished", 1000)


def test_pausing_a_device_evicts_only_there(lab: Lab):
    job, config = lab.hold(WHOLE_CARDS, count=2), lab.fleet.daemons["desk"].config_file
    runs = job.wait_for(2)
    lab.fleet.cli("pause", "--device", "cuda:0", "--config", config)
    job.wait_until_shown(CUDA, "GPU-fast")
    lab.fleet.cli("resume", "--device", "cuda:0", "--config", config)
    job.wait_until_shown(CUDA, "GPU-fast", "GPU-slow")
    assert is_running(on(runs, CUDA, "GPU-fast"))


def test_a_slice_runs_on_all_of_its_hosts_with_worker_0_first(lab: Lab):
    runs = lab.hold({}, gang="v4-16").wait_for(2)
    assert {run["MESHD_RANK"]: run["MESHD_MEMBER"] for run in runs} == {"0": "rack", "1": "desk"}
    assert not any(name.startswith(("TPU_", "JAX_")) for run in runs for name in run)


def test_two_chips_of_the_slices_head_get_their_bounds(lab: Lab):
    job = lab.hold({"backends": ["tpu"], "gpus": 2, "labels": {"TPU-v4-16-head": "true"}}, count=2)
    runs = job.wait_for(2)
    assert job.shown("TPU_VISIBLE_CHIPS") == ["0,1", "2,3"]
    assert {(run["MESHD_MEMBER"], run["TPU_CHIPS_PER_HOST_BOUNDS"]) for run in runs} == {("rack", "1,2,1")}


def test_a_chip_that_vanishes_stops_its_whole_gang_at_no_charge(lab: Lab):
    job = lab.hold({}, gang="v4-16")
    job.wait_for(2)
    (lab.desk.root / "dev/accel2").unlink()
    job.wait_until_shown("MESHD_RANK")
    lab.desk.tpu(4)
    assert [run["MESHD_ATTEMPT"] for run in job.wait_for(2)] == ["1", "1"]


def test_a_new_leader_keeps_the_claims_that_it_finds(lab: Lab):
    first = lab.hold({"backends": ["rocm"], "gpus": 0.5}, count=3)
    before = first.wait_for(3)
    second = lab.hold({"backends": ["rocm"], "gpus": 0.5}, count=3)
    second.wait_for(1)
    (leader := lab.fleet.leader()).freeze()
    wait_until(lambda: lab.fleet.leader() is not leader, "a new leader")
    leader.thaw()
    wait_until(lambda: [lab.leased(first), lab.leased(second)] == [3, 1], "the leases to be adopted")
    assert [lab.devices("rack")[f"rocm:{n}"]["claimed_millis"] for n in (0, 1)] == [1000, 1000]
    assert (first.running(), len(second.runs())) == (before, 1)
    lab.fleet.api("cancel", job=first.id)
    second.wait_for(3)
