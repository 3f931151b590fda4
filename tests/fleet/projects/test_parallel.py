"""GNU parallel's habits, and its own output to compare with."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet.files.trees import plant

pytestmark = pytest.mark.thorough

PARALLEL = shutil.which("parallel") or shutil.which("parallel", path=Path(sys.executable).parent)
NAMES = [
    "plain.txt",
    "dir/two words.tar.gz",
    "it's",
    'say "hi".x',
    "$(touch ran)",
    "`touch ran`;*",
    "é\\n{}",
    "-n",
]
SHOW = ["printf", "<%s>"]
# Options, and a command. parallel reads each command as a shell line, so one of several words gets its -q.
LINES = [
    ([], [*SHOW, ":::", *NAMES]),
    ([], [*SHOW, "a{}b", "{.}", "{/}", "{//}", "{/.}", "{#}", ":::", *NAMES]),
    ([], [*SHOW, "{1}", "{1/.}", ":::", *NAMES]),
    ([], [*SHOW, ":::", *NAMES[:4], ":::", *NAMES[4:]]),
    ([], [*SHOW, "{2}-{1.}", "{-1}", "x{}y", "{/}", ":::", *NAMES[:3], ":::", "1", "2", ":::", *NAMES[4:6]]),
    ([], [*SHOW, ":::", *NAMES[:3], ":::+", *NAMES[3:], ":::", "x", "y"]),
    ([], [*SHOW, "::::", "names", ":::", "", "y"]),
    (["-j", "1"], [*SHOW, "{}", ":::", "a", "a", ""]),
    (["--tag"], ["printf", "%s\\nsecond\\n", ":::", *NAMES]),
    (["--tag"], ["echo", "{2}", ":::", *NAMES[:3], ":::", "1", "2"]),
    (["--shell"], ["printf '<%s>' {} | tr a-z A-Z; echo", ":::", *NAMES]),
    (["--shell"], ["printf '<%s>'", ":::", *NAMES]),
    (["--shell"], ['echo "$(printf %s {/.} | wc -c)" x{#}', ":::", *NAMES]),
    (["--shell"], ["echo", "$(({1} * {2}))", "&&", "echo", "{}", ":::", "2", "3", ":::", "5", "7"]),
    (["--shell"], ["f() { printf '<%s>' {2} $#; }; f {1}", ":::", *NAMES[:3], ":::", *NAMES[4:6]]),
    (["--shell"], [":::", "echo one | rev", "printf '%s\\n' \"it's\""]),
    (["--shell", "--dry-run"], ["gzip < {} > {.}.gz", ":::", *NAMES]),
    (["--dry-run"], ["echo", "{2}", "{1}", ":::", *NAMES, ":::", "1", "2"]),
]


@pytest.mark.skipif(not PARALLEL, reason="GNU parallel is not installed")
@pytest.mark.parametrize(("options", "command"), LINES)
def test_it_prints_what_gnu_parallel_prints(meshd, tmp_path, options, command):
    plant(tmp_path, {"names": "\n".join(NAMES).encode()})
    theirs = [each for each in options if each != "--shell"] + ([] if "--shell" in options else ["-q"])
    env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "PARALLEL_SHELL": "/bin/bash", "LANG": "C.UTF-8"}
    wanted = subprocess.check_output([PARALLEL, "--plain", "-k", *theirs, *command], cwd=tmp_path, env=env)
    assert wanted
    assert meshd("run", *options, "--", *command).text == wanted.decode()
    assert not (tmp_path / "ran").exists()


def test_an_input_stays_text_inside_any_quotes_of_a_shell_line(meshd, tmp_path):
    line = """printf '<%s>' {} '{}' "{}" "a $(printf %s {}) b" "`printf %s '{}'`" \\'{} '"'{}; echo"""
    found = meshd("run", "--shell", line, ":::", *NAMES).text.splitlines()
    assert found == [f"""<{n}><{n}><{n}><a {n} b><{n}><'{n}><"{n}>""" for n in NAMES]
    assert not (tmp_path / "ran").exists()


def test_a_function_gets_a_product_as_lists_and_a_shell_as_arguments(meshd):
    assert meshd("run", "--function", "builtins:repr", ":::", "a", ":::", "1", "2").json_lines() == [
        "['a', '1']",
        "['a', '2']",
    ]
    assert meshd("run", "--", "sh", "-c", 'echo "$2 $1"', ":::", "a b", ":::", "1").text == "1 a b\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--gres=gpu:1", "true"], "--gpus N"),
        (["--mem", "4G", "true"], "--memory SIZE"),
        (["-N2", "true"], "--gang N"),
        (["--retries", "2", "true"], "--attempts N"),
        (["--jobs", "2", "true"], "-j N"),
        (["--array", "1-9%2", "true"], "-j N"),
        (["sort {} | uniq", ":::", "a"], "add --shell"),
        (["--count", "2", "echo", ":::", "a"], "--count and ::: cannot be combined"),
    ],
)
def test_another_tools_spelling_is_answered_with_ours(sandbox, words, said):
    assert said in sandbox.cli("submit", *words, code=2).stderr


def test_a_dry_run_needs_no_fleet_and_a_command_that_runs_parallel_keeps_its_colons(sandbox):
    assert (
        sandbox.cli("submit", "--dry-run", "parallel", "echo", ":::", "a b").text
        == "parallel echo ::: 'a b'\n"
    )
