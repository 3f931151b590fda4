"""`meshd plan` on a fleet file."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner, Result

from meshd.cli.commands.plan import plan
from meshd_protocol.fleet import MemberView
from meshd_protocol.limits import GIB
from tests.unit.serving.placement.fleets import Json, gpu, llama, member


@pytest.fixture
def run(tmp_path: Path):
    def invoke(job: Json, members: list[MemberView | Json], *options: str, columns: int = 80) -> Result:
        (tmp_path / "job.json").write_text(json.dumps(job))
        (tmp_path / "fleet.json").write_text(json.dumps(members, default=MemberView.model_dump))
        arguments = [str(tmp_path / "job.json"), "--fleet", str(tmp_path / "fleet.json"), *options]
        return CliRunner().invoke(plan, arguments, env={"COLUMNS": str(columns)})

    return invoke


def test_each_device_gets_a_bar_that_fits_the_terminal(run) -> None:
    members = [member("a", gpu(24, claimed=6 * GIB), ram=12)]
    assert run({"model": llama(10)}, members, columns=62).stdout.splitlines()[2:] == [
        "model: 11 layers, 8.5 GiB of weights, 2.5 GiB of KV cache",
        "",
        "#  SCORE   MEMBER  DEVICE  LAYERS  CLAIM   FREE    MEMORY",
        "1  100.00  a       cuda:0  11      12 GiB  18 GiB  ▒▒▒██████··",
        "           a       RAM             1 GiB   12 GiB  █··········",
        "▒ in use  █ this job  · free",
    ]


def test_a_model_that_does_not_fit_is_no_error_and_says_what_is_short(run) -> None:
    result = run({"model": llama(30)}, [member("a", 24)], "--json")
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["candidates"]) == (0, [])
    assert "needs 32 GiB of VRAM" in answer["shortfall"]
    assert answer["shortfall"] in result.stderr


def test_a_busy_member_holds_a_model_only_when_no_idle_one_can(run) -> None:
    members = [member("a", 48, busy="typing"), member("b", 24), member("c", 48, cordoned=True)]
    for blocks, expected in ((10, ["b"]), (30, ["a"])):
        found = json.loads(run({"model": llama(blocks)}, members, "--json").stdout)["candidates"]
        assert [each["member"] for each in found] == expected


def test_a_gang_is_one_candidate_with_the_devices_of_each_rank(run) -> None:
    job = {"command": ["train"], "gang": 2, "needs": {"gpus": 1}}
    taken = gpu(24, claimed=24 * GIB, claimed_millis=1000)
    (gang,) = json.loads(run(job, [member("a", 24), member("b", taken, 16)], "--json").stdout)["candidates"]
    assert [part["vram"] for part in (gang, *gang["subordinates"])] == [{"0": 24 * GIB}, {"1": 16 * GIB}]
    assert "1 of 2 eligible members have room now" in run(job, [member("a", 24), member("b", taken)]).stderr
    assert "the gang needs 2 members" in run(job, [member("a", 24)]).stderr


def test_a_path_that_is_not_here_cannot_be_planned_on_a_fleet_file(run, tmp_path: Path) -> None:
    result = run({"model": {"engine": "vllm", "path": str(tmp_path / "absent")}}, [member("a", 24)])
    assert "leave out --fleet" in str(result.exception)


def test_a_fleet_written_by_hand_may_have_sizes_as_text_and_devices_without_indexes(run) -> None:
    card = {"backend": "cuda", "memory": "24GiB", "claimed": "4G"}
    result = run({"model": llama(30)}, [{"name": "a", "memory": "64GiB", "devices": [card, card]}], "--json")
    (found,) = json.loads(result.stdout)["candidates"]
    assert (found["gpu_indexes"], found["tensor_split"], result.stderr) == ([0, 1], [20 * GIB] * 2, "")
    assert "member 1: memory: 'lots'" in str(
        run({"program": "p"}, [{"name": "a", "memory": "lots"}]).exception
    )


def test_a_misspelt_field_of_a_device_is_pointed_out(run) -> None:
    result = run({"model": llama(30)}, [{"name": "a", "devices": [{"backend": "cuda", "memroy": GIB}]}])
    assert "unknown field 'memroy'; did you mean 'memory'?" in result.stderr
