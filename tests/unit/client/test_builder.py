import json
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from meshd.client.builder import JobBuilder, map_fields
from meshd_protocol import codec, limits
from meshd_protocol.api import UploadRequest
from meshd_protocol.errors import MeshdError
from meshd_protocol.job import parse_job
from meshd_protocol.ranges import Ranges

PRINT_JOB = """
from meshd.client.builder import JobBuilder
def work(x): ...
def setup(value): ...
print(JobBuilder({"function": work}).document.model_dump_json())
"""


def sent(builder):
    uploads = list(builder.uploads())
    return uploads, parse_job(codec.unpack(builder.packed()))


@pytest.mark.parametrize("numbers", [range(5), range(3, 4), range(7, 100, 9), range(2, 3, 10**30)])
def test_a_rising_range_is_sent_as_indexes(numbers):
    _, job = sent(JobBuilder(map_fields("m:f", numbers, {})))
    assert job.inputs is None
    assert list(job.indexes.of(Ranges.span(0, job.total))) == list(numbers)


@pytest.mark.parametrize("numbers", [range(0), range(-2, 2), range(5, 0, -1), range(10**15, 10**15 + 2)])
def test_any_other_range_is_sent_as_inputs(numbers):
    assert sent(JobBuilder(map_fields("m:f", numbers, {})))[1].inputs == list(numbers)


def test_long_inputs_go_ahead_in_messages_that_fit():
    inputs = [f"{number:050}" for number in range(60_000)]
    uploads, job = sent(JobBuilder({"program": "p", "inputs": iter(inputs)}))
    received = []
    for data in uploads:
        request = codec.decode(UploadRequest, data)
        assert (request.upload, request.offset) == (job.upload, len(received))
        assert len(data) < limits.MESSAGE_BYTES
        received += request.inputs
    assert received == inputs


def test_only_ad_hoc_work_runs_in_the_callers_directory():
    assert JobBuilder({"command": ["true"]}).document.cwd == os.getcwd()
    assert JobBuilder({"command": ["true"], "cwd": Path("/srv")}).document.cwd == "/srv"
    assert JobBuilder({"program": "p"}).document.cwd is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"program": "p", "inputs": "abc"}, "should be a list"),
        ({"program": "p", "inputs": [1], "count": 1}, "cannot be combined"),
        ({"program": "p", "atempts": 1}, "did you mean 'attempts'"),
        ({"function": partial(pow, 2), "setup": 1}, "setup is for a function of a module"),
        ({"function": abs, "open": True, "count": 1}, "open cannot be combined with count"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(fields, cause):
    with pytest.raises(MeshdError, match=cause):
        JobBuilder(fields)


@pytest.mark.parametrize(
    ("function", "name"), [(abs, "builtins:abs"), (math.sqrt, "math:sqrt"), (json.dumps, "json:dumps")]
)
def test_an_installed_function_needs_only_its_name(function, name):
    job = JobBuilder({"function": function}).document
    assert (job.function, job.env) == (name, {})


@pytest.mark.parametrize(
    ("arguments", "name"), [(["lib/pkg/tool.py"], "tool:work"), (["-m", "pkg.tool"], "pkg.tool:work")]
)
def test_a_script_with_a_setup_is_imported_by_name(tmp_path, arguments, name):
    (tmp_path / "lib/pkg").mkdir(parents=True)
    (tmp_path / "lib/pkg/tool.py").write_text(PRINT_JOB)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "lib")}
    job = json.loads(subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=env))
    assert (job["function"], job["callable"]) == (name, None)
    assert job["modules"]


def test_an_unguarded_script_cannot_submit_itself_again_from_a_runner(tmp_path):
    (tmp_path / "tool.py").write_text(PRINT_JOB)
    env = os.environ | {"MESHD_JOB": "1"}
    ran = subprocess.run(
        [sys.executable, "-c", "import tool"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert "tool submits a job as it is imported" in ran.stderr
