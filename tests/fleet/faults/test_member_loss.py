"""A member is killed, frozen, restarted or impersonated while it runs items."""

import time
from contextlib import suppress
from signal import SIGKILL, SIGSTOP, SIGTERM

import psutil
import pytest

from tests.fleet.faults.workload import TIMINGS, followers, tree, wait_down
from tests.fleet.harness import is_running, wait_until

pytestmark = pytest.mark.thorough

# Leaves a process that has detached itself twice over and ignores TERM.
ESCAPE = """trap '' TERM; (setsid sh -c 'echo $$ >> escaped; exec sleep 600' > /dev/null 2>&1 &)"""


def test_a_killed_members_items_run_elsewhere_and_no_others_run_again(fleet, hold):
    fleet.start("a", "b", "c")
    work = hold(fleet, 12)
    work.wait_starts(3)
    victim = followers(fleet)[0]
    victim.kill()

    records = work.finish()

    assert work.repeated() == work.started_on(victim) != set()
    assert victim.name not in {record["member"] for record in records}
    assert not fleet.members()[victim.name]["up"]


def test_a_frozen_members_late_result_changes_no_record_and_it_works_again(fleet, hold):
    fleet.start("a", "b", cpus=2)
    # The last item keeps the job open, so that the late results meet it still running.
    work = hold(fleet, 6, prelude='[ "$MESHD_INDEX" != 5 ] || until [ -e last ]; do sleep 0.1; done')
    work.wait_starts(4)
    (victim,) = followers(fleet)
    victim.freeze()
    work.release()
    wait_until(lambda: fleet.status(work.job)["succeeded"] == 5, "its items to finish elsewhere")

    victim.thaw()

    assert fleet.run(command=["true"], members=[victim.name])[0]["ok"]
    (work.folder / "last").touch()
    assert victim.name not in {record["member"] for record in work.finish()}
    assert fleet.status(work.job)["by_member"] == {fleet.leader().name: 6}


def test_a_restarted_daemon_is_accepted_and_never_runs_an_item_twice_at_once(fleet, hold):
    (daemon,) = fleet.start("a")
    work = hold(fleet, 1, grace=0.2)
    for starts, end in enumerate((daemon.stop, daemon.kill), start=1):
        work.wait_starts(starts)
        end()
        daemon.start()
    work.wait_starts(3)

    work.finish()

    assert work.lines("overlaps") == []


@pytest.mark.parametrize(
    "signals",
    [
        [("daemon", SIGKILL)],
        [("daemon", SIGTERM)],
        [("daemon", SIGSTOP)],
        [("guard", SIGKILL)],
        [("daemon", SIGSTOP), ("guard", SIGKILL), ("daemon", SIGKILL)],
    ],
    ids=["killed", "stopped", "hung", "guard killed", "both killed"],
)
def test_no_process_of_an_item_outlives_its_daemon(fleet, hold, signals):
    (daemon,) = fleet.start("a")
    work = hold(fleet, 1, prelude=ESCAPE, grace=0.2)
    (start,) = work.wait_starts(1)
    (escaped,) = wait_until(lambda: work.lines("escaped"), "the item to detach a process")
    processes = [*tree(start.pid), psutil.Process(int(escaped))]
    (guard,) = psutil.Process(daemon.pid).children()
    if signals[-1] != ("daemon", SIGSTOP):
        processes += tree(daemon.pid)

    for target, number in signals:
        {"daemon": daemon.process, "guard": guard}[target].send_signal(number)

    wait_until(lambda: not any(map(is_running, processes)), "every process to end")


def test_a_second_daemon_under_one_name_is_refused_and_the_first_is_undisturbed(fleet, hold):
    fleet.start("a")
    work = hold(fleet, 1)
    work.wait_starts(1)

    twin = fleet.add("twin", name="a")

    wait_until(lambda: not twin.running, "the second daemon to exit")
    assert twin.process.returncode == 2
    assert "another daemon in this fleet is named 'a'" in twin.log()
    assert "Traceback" not in twin.log()
    work.finish()
    assert work.repeated() == set()


def test_a_new_machine_can_take_the_name_of_a_dead_one(fleet):
    (old,) = fleet.start("a")
    old.kill()

    fleet.add("replacement", name="a")

    assert fleet.run(command=["true"])[0]["member"] == "a"


def test_an_item_that_outlasts_many_timeouts_starts_once(make_fleet, hold):
    timings = TIMINGS | {"lost_after": 1.2, "takeover": 1.2, "lease": 4}
    fleet = make_fleet(timings=timings, cpus=2)
    fleet.start("a")
    works = [hold(fleet, 1), hold(fleet, 1, no_overlap=True)]
    for work in works:
        work.wait_starts(1)

    # The promise is that nothing happens, so there is no condition to wait on.
    time.sleep(10 * timings["lost_after"])

    for work in works:
        work.finish()
        assert len(work.starts()) == 1


def test_a_no_overlap_item_stops_when_its_machine_wakes_after_the_lease(fleet, hold):
    fleet.start("a", "b")
    (sleeper,) = followers(fleet)
    fleet.api("cordon", member=(other := fleet.leader().name))
    work = hold(fleet, 1, no_overlap=True)
    (start,) = work.wait_starts(1)
    item, machine = psutil.Process(start.pid), tree(sleeper.pid)
    fleet.api("uncordon", member=other)
    for process in machine:
        process.suspend()
    wait_down(fleet, sleeper.name)
    assert work.wait_starts(2)[1].member == other

    # The daemon stays asleep, so it is the guard that acts, and no revocation.
    for process in machine[1:]:
        with suppress(psutil.NoSuchProcess):
            process.resume()

    wait_until(lambda: not is_running(item), "the old run to stop")
    sleeper.thaw()
    assert work.finish()[0]["member"] == other
