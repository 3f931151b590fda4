"""An item that ran into a limit is not made to run into it again."""

import sys

import pytest

HOG = [sys.executable, "-c", "import time; held = b'x' * (200 << 20); time.sleep(600)"]
LIMITS = [
    pytest.param({"command": ["sleep", "600"], "timeout": 0.3}, id="time"),
    pytest.param({"function": "time:sleep", "inputs": [600], "timeout": 0.3}, id="a function's time"),
    pytest.param({"command": HOG, "needs": {"memory": "64MiB"}}, id="memory"),
]


@pytest.mark.parametrize("job", LIMITS)
@pytest.mark.parametrize(("attempts", "runs"), [(None, 1), (3, 3)])
def test_it_is_retried_only_if_attempts_was_given(client, job, attempts, runs):
    (record,) = client.submit(**job, attempts=attempts).results()
    assert (record["ok"], record["attempt"]) == (False, runs)


def test_other_failures_still_get_three_attempts(client):
    assert next(client.submit(command=["false"], timeout=600).results())["attempt"] == 3


@pytest.mark.parametrize(
    ("saving", "runs"), [("true", 1), ("echo same > state", 2), ("echo step >> state", 3)]
)
def test_or_if_its_checkpoint_has_advanced(client, saving, runs):
    script = f'cd "$MESHD_CHECKPOINT"; {saving}; exec sleep 600'
    (record,) = client.submit(command=["sh", "-c", script], checkpoint=True, timeout=1).results()
    assert ("timed out" in record["error"], record["attempt"]) == (True, runs)


def test_its_files_are_kept_as_those_of_any_last_attempt(client):
    job = client.submit(command=["sh", "-c", "touch partial; exec sleep 600"], collect=["partial"], timeout=1)
    assert job.fetch("back", failed=True) == 1


def test_a_gang_that_timed_out_is_not_retried(fleet):
    fleet.start("a", "b")
    (record,) = fleet.run(command=["sleep", "600"], gang=2, timeout=0.3)
    assert ("timed out" in record["error"], record["attempt"]) == (True, 1)


@pytest.mark.parametrize(
    ("option", "likely"), [("--memory 4000", "4000M"), ("--memory 16", "16G"), ("--vram 512K", "512M")]
)
def test_a_size_under_a_mebibyte_is_refused_with_the_likely_spelling(run, option, likely):
    assert f"did you mean {likely}?" in run(*option.split(), "--", "true", code=2).stderr


def test_also_from_any_other_client(desk):
    answer = desk.ask("submit", {"command": ["true"], "needs": {"memory": 4000}}, timeout=60)
    assert "did you mean 4000M?" in answer["error"]["message"]
