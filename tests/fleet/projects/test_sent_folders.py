"""What a sent folder takes along, and what an edit costs."""

import os
import random
import subprocess

import pytest

from tests.fleet.files.trees import plant

LIST = ("sh", "-c", "find . -type f | cut -c3- | LC_ALL=C sort")
PROJECT = {
    ".gitignore": b".env\n*.log\ndata/\n",
    ".env": b"TOKEN=1",
    ".git/config": b"",
    "env/pyvenv.cfg": b"",
    "env/bin/python": "/usr/bin/python3",
    "data/a.csv": b"1",
    "src/main.py": b"",
    "src/.env": b"TOKEN=2",
    "src/run.log": b"",
    "notes.md": b"",
}


@pytest.mark.parametrize(
    ("options", "arrived"),
    [
        ("--send .", ".gitignore notes.md src/main.py"),
        ("--send src", "src/main.py"),
        ("--send . --send .env --send data", ".env .gitignore data/a.csv notes.md src/main.py"),
        ("--send . --exclude *.md --exclude /src --send src/run.log", ".gitignore src/run.log"),
    ],
)
def test_a_folder_leaves_out_what_is_not_the_project_and_a_named_path_is_sent(
    meshd, tmp_path, options, arrived
):
    plant(tmp_path, PROJECT)
    assert meshd("run", *options.split(), "--", *LIST).text.split() == arrived.split()


def test_it_says_what_it_sent(meshd, tmp_path):
    plant(tmp_path, PROJECT)
    said = meshd("run", "--send", ".", "--", "true").stderr
    assert said == "meshd: sending 3 files (17 B); left out .env, .git, data, env, src/.env and 1 more\n"


def test_times_are_kept_so_make_builds_only_what_is_stale(meshd, tmp_path):
    rules = b"all: fresh stale\nfresh stale: source\n\t@echo built $@\n"
    plant(tmp_path, {"Makefile": rules, "source": b"x" * (1 << 20), "fresh": b"", "stale": b""})
    # All within one second.
    for nanoseconds, name in enumerate(("stale", "source", "fresh")):
        os.utime(tmp_path / name, ns=(0, 1_700_000_000_000_000_000 + 1000 * nanoseconds))
    assert meshd("run", "--send", ".", "--count", "3", "--", "make").text == "built stale\n" * 3


def test_after_an_edit_only_a_little_travels(pair, client, tmp_path):
    def stored():
        return next(each["used"] for each in pair.api("store")["streams"] if each["stream"] == "objects")

    chance = random.Random(1)
    plant(tmp_path, {f"part{n % 7}/{n}": chance.randbytes(20_000) for n in range(300)})
    client.submit(command=["true"], send=["."]).wait()
    before = stored()
    plant(tmp_path, {"part1/8": b"edited", "new": b"!"})
    (record,) = client.submit(command=["sh", "-c", "cat part1/8 new; ls */ | wc -l"], send=["."]).results()
    assert record["stdout"] == "edited!313\n"
    assert stored() - before < 300 * 20_000 / 15


def test_a_retry_has_the_files_as_they_are_now_wherever_it_is_typed(meshd, tmp_path):
    plant(tmp_path, {"run.sh": b"exit 1", "lib/gone": b"", "lib/kept": b"", "lib/big.tmp": b""})
    sending = "--send", "run.sh", "--send", "lib", "--exclude", "*.tmp"
    meshd("run", "--name", "fit", *sending, "--attempts", "1", "--", "sh", "run.sh", code=1)
    (tmp_path / "run.sh").write_text("ls lib")
    (tmp_path / "lib/gone").unlink()
    assert "and sent again: lib, run.sh" in meshd("retry", "fit", cwd="/").stderr
    assert meshd("results", "fit", "--follow").text == "kept\n"


def test_a_retry_keeps_the_sent_files_when_the_folder_is_another_or_a_path_is_gone(client, tmp_path):
    def failed():
        job = client.submit(command=["sh", "-c", 'cat note; test "$OK"'], send=["note"], attempts=1)
        job.wait()
        return job

    os.chdir(plant(tmp_path / "project", {"note": b"first"}))
    moved, emptied = failed(), failed()
    os.unlink("note")
    assert [each["stdout"] for each in emptied.retry(env={"OK": "1"}).results()] == ["first"]
    (tmp_path / "project").rename(tmp_path / "elsewhere")
    plant(tmp_path / "project", {"note": b"a stranger's"})
    assert [each["stdout"] for each in moved.retry(env={"OK": "1"}).results()] == ["first"]


def test_a_retry_says_so_when_the_paths_were_too_many_to_be_read_again(meshd, tmp_path):
    names = [f"{number:0200}" for number in range(200)]
    plant(tmp_path, dict.fromkeys(names, b""))
    meshd("run", "--name", "many", *(f"--send={name}" for name in names), "--", "false", code=1)
    assert "too many paths to be read again" in meshd("retry", "many").stderr


IGNORED = [
    {".gitignore": "*.log\n!keep.log\nbuild/\n/top\n"},
    {".gitignore": "\ufeff*.log\r\nbuild\r\n# top\r\n", "sub/.gitignore": "!a.log\n/top\n"},
    {".gitignore": "*\n!*/\n!*.py\n"},
    {".gitignore": "sub/**/*.py\n\\#hash\nwith space\n[\n!\n", ".git/info/exclude": "top\n"},
    {".gitignore": "build/*\n!build/a.log\n", "sub/deep/.gitignore": "*\n"},
]


@pytest.mark.parametrize("rules", IGNORED)
def test_it_leaves_out_just_what_git_does(client, tmp_path, rules):
    def git(*args):
        return subprocess.check_output(["git", "-c", "init.defaultBranch=main", *args], text=True)

    git("init", "--quiet")
    names = ["a.log", "keep.log", "top", "x.py", "#hash", "with space", "forced.log"]
    plant(
        tmp_path, {f"{above}{name}": b"" for above in ("", "build/", "sub/", "sub/deep/") for name in names}
    )
    plant(tmp_path, {name: text.encode() for name, text in rules.items()})
    git("add", "--force", "build/forced.log")
    wanted = sorted(git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1])
    for path in (".", "sub"):
        (record,) = client.submit(command=LIST, send=[path]).results()
        assert record["stdout"].splitlines() == [
            each for each in wanted if path == "." or each.startswith("sub/")
        ]
