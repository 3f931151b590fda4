"""The command as a process, in the cases that need no fleet."""

import importlib
import json
import os
import subprocess
import sys

import pytest

from meshd.cli.main import meshd


@pytest.fixture
def planning(sandbox):
    (sandbox.folder / "job.toml").write_text('program = "p"\n[needs]\ncpus = 4\n')
    fleet = [{"name": "small", "cpus": 2, "programs": ["p"]}, {"name": "large", "cpus": 8, "programs": ["p"]}]
    (sandbox.folder / "fleet.json").write_text(json.dumps(fleet))
    return "plan", "job.toml", "--fleet", "fleet.json"


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("meshd", {"asyncio", "click", "typing"}),
        ("meshd.cli.main", {"nats", "pydantic", "rich", "meshd.cli.commands.submit"}),
        ("meshd.client.blocking", {"rich", "numpy", "psutil", "pydantic_settings", "structlog"}),
    ],
)
def test_heavy_libraries_load_only_when_used(module, heavy):
    script = f"import sys; known = set(sys.modules); import {module}; print(*set(sys.modules) - known)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert module in loaded
    assert not heavy.intersection(loaded)


def test_a_command_that_uses_the_bus_loads_no_web_library():
    script = (
        "from meshd.base import tuning; tuning.as_command(); import meshd.bus.link, sys; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert ("nats" in loaded, "aiohttp.client" in loaded) == (True, False)


@pytest.mark.parametrize(
    ("shell", "marker"), [("bash", "complete -o"), ("zsh", "compdef"), ("fish", "--command")]
)
def test_each_shell_has_a_completion_script(capfd, shell, marker):
    assert meshd.main(["completion", shell], standalone_mode=False) == 0
    assert marker in capfd.readouterr().out


def test_every_exported_name_loads():
    package = importlib.import_module("meshd")
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


def test_plan_ranks_a_fleet_file_with_no_bus(sandbox, planning):
    plan = sandbox.cli(*planning, "--json").json()
    assert [(pick["member"], pick["reason"]) for pick in plan["picks"]] == [
        ("large", None),
        ("small", "cpus 4: it has 2"),
    ]
    assert plan["candidates"] == []


@pytest.mark.parametrize(
    ("fleet", "code", "said"),
    [
        ([], 0, "the fleet has no members"),
        ([{"name": "a"}, {"name": "a"}], 2, "two members are named 'a'"),
        ([{"name": "a", "cpu": 1}], 2, "member 1: unknown field 'cpu'; did you mean 'cpus'?"),
    ],
)
def test_plan_says_what_is_wrong_with_a_fleet_file(sandbox, planning, fleet, code, said):
    (sandbox.folder / "fleet.json").write_text(json.dumps(fleet))
    assert said in sandbox.cli(*planning, code=code).stderr


def test_a_closed_pipe_ends_a_command_without_a_word(sandbox, planning):
    reader, writer = os.pipe()
    os.close(reader)
    ran = sandbox.cli(*planning, stdout=writer, code=141)
    os.close(writer)
    assert ran.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status", "9" * 30], "not a job's id or name"),
        (["wait", "7", "--timeout", "soon"], "not a duration"),
        (["submit", "--array", "5-1", "true"], "ends before it starts"),
        (["submit", "--env", "SURELY_UNSET", "true"], "SURELY_UNSET is not set"),
        (["run", "--local", "--server", "nats://127.0.0.1:1", "true"], "cannot be combined"),
        (["jobs", "--server", "http://127.0.0.1:1"], "such as nats://"),
    ],
)
def test_bad_usage_is_one_line_and_exit_code_2(sandbox, arguments, cause):
    (line,) = sandbox.cli(*arguments, code=2).stderr.splitlines()
    assert cause in line
