"""A test cannot set the machine's clock, so the daemons start under a Python whose own can be stepped."""

import pytest

from tests.fleet.harness import wait_until

DAY = 86_400
STEPPED_CLOCK = """
import pathlib, time
step, real = pathlib.Path(__file__).with_name("step"), time.time
time.time = lambda: real() + len(step.read_text()) * {seconds}
time.time_ns = lambda: int(time.time() * 1e9)
step.with_name("loaded").touch()
"""


@pytest.mark.parametrize("days", [30, -30])
def test_a_step_of_the_wall_clock_ends_no_lease_deadline_or_retention(fleet, hold, tmp_path, days):
    (tmp_path / "step").touch()
    (tmp_path / "sitecustomize.py").write_text(STEPPED_CLOCK.format(seconds=days * DAY))
    fleet.env["PYTHONPATH"] = str(tmp_path)
    fleet.start("a", "b")
    assert (tmp_path / "loaded").exists()
    finished = fleet.wait(fleet.submit(command=["true"]))
    work = hold(fleet, 2, no_overlap=True, deadline="1h", timeout="1h")
    work.wait_starts(2)

    (tmp_path / "step").write_text("x")

    # Timers still run: this deadline passes, after several heartbeats and renewals.
    brief = fleet.submit(command=["true"], deadline=1)
    wait_until(lambda: fleet.status(brief)["state"] == "expired", "a deadline to pass")
    work.finish()
    assert work.repeated() == set()
    assert fleet.status(finished["id"]) == finished
