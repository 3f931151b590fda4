"""A test cannot set the machine's clock, so the daemons start under a Python whose own can be stepped."""

import os

DAY = 86_400
STEPPED_CLOCK = """
import pathlib, time
step, real = pathlib.Path(__file__).with_name("step"), time.time
time.time = lambda: real() + int(step.read_text() or 0)
time.time_ns = lambda: int(time.time() * 1e9)
step.with_name("loaded").touch()
"""


def test_a_step_of_the_wall_clock_ends_no_lease_deadline_or_retention(fleet, hold, tmp_path):
    (tmp_path / "step").touch()
    (tmp_path / "sitecustomize.py").write_text(STEPPED_CLOCK)
    fleet.env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(tmp_path), fleet.env.get("PYTHONPATH"))))
    fleet.start("a", "b")
    assert (tmp_path / "loaded").exists()
    finished = fleet.wait(fleet.submit(command=["true"]))
    work = hold(fleet, 2, no_overlap=True, deadline="1h", timeout="1h")
    work.wait_starts(2)

    for days in (30, -30):
        # The members are full, so this job waits through several heartbeats until its deadline passes.
        brief = fleet.submit(command=["true"], deadline=1)
        (tmp_path / "step").write_text(str(days * DAY))
        assert fleet.wait(brief)["state"] == "expired"

    work.finish()
    assert work.repeated() == set()
    assert fleet.status(finished["id"]) == finished
