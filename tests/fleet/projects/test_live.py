"""What `run` prints while items run, and when many fail."""

import pytest

from tests.fleet.harness import PATIENCE
from tests.fleet.projects.screen import Screen

FLAKY = 'echo "try $MESHD_ATTEMPT"; test "$MESHD_ATTEMPT" = 2'


def test_a_terminal_shows_whole_lines_as_items_print_them_and_each_once(pair, gate):
    script = 'printf "early {}\\nhalf"; "$@" >/dev/null; echo " line {}"'
    screen = Screen(pair, "run", "--tag", "--", "sh", "-c", script, "sh", *gate.command, ":::", "x", "y")
    screen.expect("x\tearly x\n")
    screen.expect("y\tearly y\n")
    assert "half" not in screen.text
    gate.open()
    assert screen.wait() == 0
    assert [screen.text.count(each) for each in ("early x", "x\thalf line x\n", "y\thalf line y\n")] == [
        1,
        1,
        1,
    ]


def test_a_pipe_gets_output_early_only_with_live(pair, gate):
    child = pair.start_cli("run", "--live", "--", "sh", "-c", 'printf 50%%; "$@"', "sh", *gate.command)
    assert child.stdout.read(3) == b"50%"
    gate.open()
    assert child.communicate(timeout=PATIENCE) == (b"0\n", b"")


def test_a_retry_is_marked_live_and_a_pipe_gets_only_the_winner(meshd):
    assert meshd("run", "--shell", FLAKY).stdout == b"try 2\n"
    live = meshd("run", "--live", "--shell", FLAKY)
    assert live.stdout == b"try 1\ntry 2\n"
    assert "item 0 attempt 1 failed on" in live.stderr


def test_live_output_loses_nothing_of_an_item_that_prints_fast(meshd):
    printed = meshd(
        "run", "--live", "--shell", "echo 0; sleep 0.5; seq 1500000; sleep 0.5; echo 1500001"
    ).stdout
    assert printed == b"".join(b"%d\n" % n for n in range(1_500_002))


def test_a_functions_prints_are_kept_apart_from_its_values(meshd, tmp_path):
    (tmp_path / "work.py").write_text(
        "import time\ndef call(n): print('at', n, flush=True); time.sleep(n / 2); return n"
    )
    ran = meshd("run", "--live", "--count", "2", "--function", "work:call")
    assert (sorted(ran.json_lines()), sorted(ran.stderr.splitlines())) == ([0, 1], ["at 0", "at 1"])


@pytest.mark.parametrize("live", ["--live", "--no-live"])
def test_a_thousand_like_failures_print_one_traceback(pair, tmp_path, live):
    (tmp_path / "work.py").write_text("def call(n): raise KeyError(f'sample {n}')")
    child = pair.start_cli(
        "run", live, "--count", "1000", "--member", "a", "--function", "work:call", cwd=tmp_path
    )
    said = child.communicate(timeout=PATIENCE)[1].decode()
    assert (child.returncode, said.count("Traceback")) == (1, 1), said
    assert "1,000 items (" in said
    assert len(said.splitlines()) < 40


def test_a_job_whose_first_items_all_fail_alike_on_several_members_stops(client):
    def ended(script, **fields):
        return client.submit(
            command=["sh", "-c", f"sleep 0.02; {script}"], count=100, attempts=1, **fields
        ).wait()

    broken = 'echo "cannot open /data/{}" >&2; exit 2'
    stopped = ended(broken)
    assert (stopped.state, 20 <= stopped.failed < 100) == ("failed", True)
    assert "all failed alike, on 2 members (exit code 2: cannot open /data/" in stopped.reason
    for status in (ended(broken, max_failures=100), ended(broken, members=["a"]), ended("test {} = 1")):
        assert status.state == "done-with-failures"
