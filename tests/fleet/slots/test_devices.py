"""What an item sees of the member's devices, and who may stay on one while idle."""

from tests.fleet.harness import is_running, wait_until
from tests.fleet.programs import shell
from tests.fleet.slots.reading import owner


def on(card, **needs):
    return {"needs": {"devices": [f"a:rocm:{card}"], **needs}}


def holder(fleet, card, **needs):
    return fleet.run(program="holder", **on(card, **needs))[0]["value"]


def test_a_jobs_env_cannot_widen_its_claim_and_no_claim_sees_no_device(solo):
    job = shell('echo "$ROCR_VISIBLE_DEVICES|${CUDA_VISIBLE_DEVICES-unset}"')
    job["env"] = {"ROCR_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}
    seen = [solo.run(**job, **claim)[0]["stdout"] for claim in (on(1), {}, on(0))]
    assert seen == ["1|unset\n", "|\n", "0|unset\n"]


def test_a_shell_sees_the_device_that_it_claimed(solo):
    assert (
        "card <1>"
        in solo.cli("shell", "--device", "a:rocm:1", stdin=b'echo "card <$ROCR_VISIBLE_DEVICES>"\n').text
    )


def test_a_warm_runner_serves_only_the_device_that_it_was_started_on(solo):
    first, other, again = holder(solo, 0), holder(solo, 1), holder(solo, 0)
    assert (first["cards"], other["cards"]) == ("0", "1")
    assert again == first
    assert other["pid"] != first["pid"]


def test_a_warm_runner_is_dead_before_another_job_starts_on_its_device(solo):
    in_the_way, elsewhere = holder(solo, 0, gpus=0.5), holder(solo, 1)
    script = f"kill -0 {in_the_way['pid']} || echo gone"
    assert solo.run(**shell(script), **on(0, gpus=0.5))[0]["stdout"] == "gone\n"
    assert is_running(elsewhere["pid"])


def test_a_warm_runner_leaves_the_device_that_its_owner_asks_for(solo):
    wanted, other = holder(solo, 0), holder(solo, 1)
    owner(solo, "pause", "--device", "rocm:0")
    try:
        wait_until(lambda: not is_running(wanted["pid"]), "the warm runner to end", timeout=30)
        assert is_running(other["pid"])
    finally:
        owner(solo, "resume")
