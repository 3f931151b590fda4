import pytest

from tests.fleet.harness import Daemon, Fleet, Ran, is_running, wait_until
from tests.fleet.owner.watching import wait_for_note
from tests.fleet.programs import shell

PAUSED = "paused by its owner"


def control(fleet: Fleet, daemon: Daemon, *args: str, code: int | None = 0) -> Ran:
    return fleet.cli(*args, "--config", daemon.config_file, code=code)


def test_pause_evicts_within_the_owners_grace_and_the_item_starts_again_uncharged(fleet):
    [daemon] = fleet.start("ws", owner={"max_grace": 0.2})
    pid_file = fleet.folder / "pid"
    script = 'trap "" TERM; [ -e "$0" ] && exec echo $MESHD_START; echo $$ > "$0"; exec sleep 1000'
    job = fleet.submit(**shell(script, pid_file), attempts=1, grace="1h")
    pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the item to start"))

    assert "ws is paused until `meshd resume`" in control(fleet, daemon, "pause").stderr
    wait_until(lambda: not is_running(pid), "the item to be killed")
    wait_until(lambda: PAUSED in fleet.cli("explain", job).text, "the job to say why it waits")
    control(fleet, daemon, "resume")
    [record] = fleet.records(job)
    assert (record["ok"], record["attempt"], record["stdout"]) == (True, 1, "2\n")


@pytest.mark.thorough
def test_a_pause_for_an_hour_survives_a_kill_and_a_short_one_ends_by_itself(fleet):
    [daemon] = fleet.start("ws", state_dir=fleet.folder / ("long" * 40))
    assert "ws is paused for 1h\n" in control(fleet, daemon, "pause", "--for", "1h").stderr
    job = fleet.submit(command=["true"])
    daemon.kill()
    daemon.start()
    wait_for_note(fleet, "ws", "unavailable", PAUSED)
    assert fleet.status(job)["succeeded"] == 0
    control(fleet, daemon, "pause", "--for", "0.5")
    assert fleet.wait(job)["state"] == "done"


def test_pause_stops_items_with_the_bus_down(fleet, gate):
    [daemon] = fleet.start("ws")
    fleet.submit(command=gate.command)
    [pid] = gate.wait_for()
    fleet.bus.kill()
    control(fleet, daemon, "pause")
    wait_until(lambda: not is_running(pid), "the item to be evicted")


@pytest.mark.thorough
def test_a_daemon_that_has_never_reached_its_bus_can_be_paused(fleet):
    fleet.bus.kill()
    daemon = fleet.add("ws")
    wait_until(lambda: control(fleet, daemon, "pause", code=None).code == 0, "the daemon to answer")
    fleet.bus.start()
    fleet.wait_up("ws")
    wait_for_note(fleet, "ws", "unavailable", PAUSED)


@pytest.mark.thorough
def test_pause_needs_no_configuration_to_find_the_service(fleet):
    (shared := fleet.folder / "run").mkdir()
    daemon = Daemon(fleet, "ws", fleet.config)
    daemon.env = {"RUNTIME_DIRECTORY": shared}
    fleet.env["MESHD_CONTROL_SOCKET"] = str(shared / "control.sock")
    assert "no daemon answers at" in fleet.cli("pause", code=3).stderr
    assert "not a duration" in fleet.cli("pause", "--for", "soon", code=2).stderr
    daemon.start()
    wait_until((shared / "control.sock").exists, "the daemon to listen")
    fleet.cli("pause")
    wait_until(lambda: "ws" in fleet.members(), "the daemon to join")
    wait_for_note(fleet, "ws", "unavailable", PAUSED)
