"""Whose Unix account items run under, and what happens where that cannot enter the caller's folder."""

import pwd
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import meshd
from meshd.config.daemon import PRIVATE_UIDS, Config
from meshd.member.accounts import Accounts
from tests.fleet.harness import Sandbox, wait_until
from tests.fleet.people.lab import Lab


def python_for_all():
    """An interpreter like this one that other accounts can run. This one may lie in a private home."""
    command = ["-I", "-c", "import sys; open(sys.argv[1])", meshd.__file__]
    for python in (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info)):
        with suppress(OSError):
            if not subprocess.run([python, *command], user="nobody", extra_groups=[], cwd="/").returncode:
                return python
    return None


PYTHON = python_for_all()
pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not PYTHON, reason="it takes root, and a checkout that anyone can read"),
]


@pytest.fixture(scope="module")
def open_folder():
    """pytest's own folders are closed to other accounts."""
    (folder := Path(tempfile.mkdtemp(prefix="meshd-test-"))).chmod(0o755)
    (folder / "scratch").mkdir()
    (folder / "scratch").chmod(0o1777)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, open_folder):
    with Sandbox(tmp_path_factory.mktemp("lab")) as sandbox:
        sandbox.folder.chmod(0o700)
        run = {"user": "nobody", "homes": open_folder / "homes"}
        yield Lab.embedded(sandbox, PYTHON, run=run, files={"scratch": open_folder / "scratch"})


def shell(person, script):
    return person.cli("run", "--cwd", "/", "--attempts", 1, "--", "sh", "-c", f"exec 2>&1; {script}; :").text


def test_one_persons_items_cannot_read_signal_or_plant_anything_for_anothers(lab):
    ann, bob = lab.add("ann"), lab.add("bob")
    (lab.sandbox.folder / "data").write_text("hers")
    holder = "echo $$ $PWD $HOME $(id -u); exec sleep 600"
    job = ann.cli("submit", "--send", "data", "--env", "TOKEN=hers", "--", "sh", "-c", holder).text.strip()
    pid, scratch, home, uid = wait_until(lambda: ann.cli("logs", job).text, "her item").split()

    assert int(uid) in PRIVATE_UIDS
    assert shell(bob, "id -u; id -G").split() == [str(int(uid) + 1)] * 2
    for script in (
        f"cat /proc/{pid}/environ",
        f"cat {scratch}/data",
        f"touch {home}/x",
        f"ls {home}/../people",
    ):
        assert "Permission denied" in shell(bob, script), script
    assert "not permitted" in shell(bob, f"kill -0 {pid}")
    assert shell(ann, "echo mine > $HOME/x; cat $HOME/x") == "mine\n"
    assert "No such file" in shell(bob, "cat $HOME/x")
    ann.cli("cancel", job)


def test_a_warm_runner_serves_only_its_own_person(lab):
    call = ("run", "--cwd", "/", "--runner-key", "same", "--function", "os:getpgid")
    ann, bob = lab.add("ann"), lab.add("bob")
    runners = [each.cli(*call).text for each in (ann, ann, bob)]
    assert runners[0] == runners[1] != runners[2]


def test_files_and_checkpoints_of_a_private_account_come_back(lab):
    ann = lab.add("ann")
    script = 'cp "$MESHD_CHECKPOINT/s" . || { echo saved > "$MESHD_CHECKPOINT/s"; exit 1; }'
    ann.cli("run", "--scratch", "--checkpoint", "--umask", "077", "--output", "out", "--", "sh", "-c", script)
    assert (lab.sandbox.folder / "out/0/s").read_text() == "saved\n"


@pytest.mark.parametrize("full", [False, True], ids=["idle", "full"])
def test_from_a_closed_folder_a_command_fails_with_the_ways_out(lab, full):
    ann = lab.add("ann")
    filler = ann.api("submit", command=["sleep", "600"], count=2 if full else 0)["job"]
    wait_until(lambda: ann.api("status", job=filler)["queued"] == 0, "the member to fill")
    said = ann.cli("run", "--", "true", code=1).stderr
    assert [part in said for part in ("Permission denied", "--send .", "--scratch", "as_submitter")] == [
        True
    ] * 4
    ann.api("cancel", job=filler)


def test_from_a_closed_folder_a_function_runs_unless_its_code_is_there(lab):
    ann = lab.add("ann")
    assert ann.cli("run", "--count", 3, "--function", "math:factorial").text.split() == ["1", "1", "2"]
    (lab.sandbox.folder / "mine.py").write_text("def f(x): return x")
    assert "--send ." in ann.cli("run", "--function", "mine:f", code=1).stderr
    assert "--send ." in ann.cli("run", "--cwd", ".", "--function", "math:factorial", code=1).stderr


def test_as_submitter_is_never_root_or_a_system_account_and_a_home_stays_its_persons(open_folder):
    config = Config(run={"user": "nobody", "as_submitter": True, "homes": open_folder / "more homes"})
    names = ("root", "daemon", "nobody", "absent")
    uids = [Accounts(config)._find(name).uid for name in names]
    assert uids == list(PRIVATE_UIDS[:4])
    shutil.rmtree(config.run.homes / str(uids[0]))
    assert [Accounts(config)._find(name).uid for name in ("new", *names)] == [PRIVATE_UIDS[4], *uids]
    for each in (each for each in pwd.getpwall() if 1000 <= each.pw_uid < 60000 and each.pw_gid):
        assert Accounts(config)._find(each.pw_name).uid == each.pw_uid
