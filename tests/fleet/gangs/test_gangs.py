import json
import os
import signal
import sys
from pathlib import Path

from tests.fleet.harness import Fleet, Json, is_running, wait_until
from tests.fleet.programs import shell


class Gang:
    def __init__(self, fleet: Fleet, folder: Path, size: int = 3, **job: object) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._size = folder, size
        command = [sys.executable, "-S", str(Path(__file__).with_name("part.py")), str(folder)]
        self.job = fleet.submit(command=command, gang=size, **job)

    def notes(self) -> list[Json]:
        return [json.loads(path.read_text()) for path in self._folder.glob("*.json")]

    def met(self, before: list[Json] = ()) -> list[Json]:
        """Each part's note, by rank, once the parts of a start later than `before` have all met."""

        def whole() -> list[Json] | None:
            notes = [each for each in self.notes() if each not in before and is_running(each["pid"])]
            return sorted(notes, key=lambda each: each["rank"]) if len(notes) == self._size else None

        return wait_until(whole, "the gang's parts to meet")

    def open(self) -> None:
        (self._folder / "open").touch()


def column(notes: list[Json], name: str) -> list:
    return [each[name] for each in notes]


def test_a_gang_finds_its_peers_and_restarts_as_one_when_a_part_is_killed(four, tmp_path):
    gang = Gang(four, tmp_path)
    first = gang.met()
    assert column(first, "rank") == ["0", "1", "2"]
    assert column(first, "total") == [3, 3, 3]
    assert len(set(column(first, "member"))) == 3
    [peers] = set(column(first, "peers"))
    assert len(peers.split(",")) == 3

    os.kill(first[1]["pid"], signal.SIGKILL)
    second = gang.met(first)
    assert not any(map(is_running, column(first, "pid")))
    assert column(second, "attempt") == column(second, "start") == ["2", "2", "2"]
    gang.open()
    [record] = four.records(gang.job)
    assert (record["ok"], record["stdout"], record["member"]) == (True, "3\n", second[0]["member"])


def test_a_gang_is_placed_again_at_no_charge_when_it_loses_a_member_or_an_owners_leave(four, tmp_path):
    gang = Gang(four, tmp_path, attempts=1)
    first = gang.met()
    paused = four.daemons[first[2]["member"]]
    four.cli("pause", "--config", paused.config_file)
    second = gang.met(first)
    four.cli("resume", "--config", paused.config_file)
    assert paused.name not in column(second, "member")

    leader = four.leader().name
    killed = next(name for name in column(second, "member") if name != leader)
    four.daemons[killed].kill()
    third = gang.met(second)
    assert killed not in column(third, "member")
    assert column(third, "attempt") == ["1", "1", "1"]
    gang.open()
    assert four.wait(gang.job)["state"] == "done"


def test_a_running_gang_outlasts_a_leader_that_holds_none_of_it(four, tmp_path):
    leader = four.leader()
    gang = Gang(four, tmp_path, members=[name for name in four.daemons if name != leader.name])
    parts = gang.met()
    leader.kill()
    assert four.leader() is not leader
    assert four.status(gang.job)["state"] == "running"
    gang.open()
    assert four.wait(gang.job)["state"] == "done"
    assert len(gang.notes()) == len(parts)


def test_a_gang_that_always_fails_uses_its_attempts_and_shows_the_failing_part(four):
    script = '[ "$MESHD_RANK" = 1 ] || exec sleep 1000; echo broken >&2; exit 7'
    [record] = four.run(**shell(script), gang=2, attempts=2)
    assert (record["ok"], record["attempt"], record["exit_code"]) == (False, 2, 7)
    assert record["stderr"] == "broken\n"


def test_gangs_that_each_need_most_of_the_fleet_do_not_deadlock(four, tmp_path):
    gangs = [Gang(four, tmp_path / name, count=2) for name in ("one", "two")]
    for gang in gangs:
        gang.open()
    assert [four.wait(gang.job)["succeeded"] for gang in gangs] == [2, 2]


def test_a_whole_machine_item_and_a_gang_start_behind_an_endless_stream_of_small_items(four, tmp_path):
    # Uneven, so that a machine is never empty by chance.
    small = four.submit(**shell("sleep 0.$((MESHD_INDEX % 5 + 3))"), count=10**9, needs={"cpus": 0.34})
    wait_until(lambda: four.status(small)["running"] >= 8, "the small items to fill the fleet")
    assert four.wait(four.submit(command=["true"]))["state"] == "done"
    gang = Gang(four, tmp_path)
    gang.open()
    assert four.wait(gang.job)["state"] == "done"
    before = four.status(small)["succeeded"]
    wait_until(lambda: four.status(small)["succeeded"] > before, "the small items to go on")
