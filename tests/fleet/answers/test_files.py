"""The files that items leave come back, and only theirs pass for theirs."""

import os
import sys

import pytest

from meshd import Client
from meshd.client.download import EarlierFiles
from tests.fleet.files.trees import contents, plant
from tests.fleet.harness import wait_until
from tests.fleet.slots.reading import owner

FIT = b"import sys, helper; open('result.txt', 'w').write(sys.argv[1]); open('notes', 'a').write('+')"
SWEEP = ("--count", 2, "--send", ".", "--", sys.executable, "fit.py", "{}")
RESULTS = {"0/result.txt": b"0", "0/notes": b"sent+", "1/result.txt": b"1", "1/notes": b"sent+"}


@pytest.fixture
def project(tmp_path):
    return plant(tmp_path / "project", {"fit.py": FIT, "helper.py": b"", "notes": b"sent", "empty/": None})


def test_a_sent_scripts_new_and_changed_files_are_kept_and_run_says_how_to_get_them(desk, project, tmp_path):
    ran = desk.cli("run", "--env", "PYTHONDONTWRITEBYTECODE=", *SWEEP, cwd=project)
    assert f"meshd fetch {desk.only_job()} DIR" in ran.stderr
    desk.cli("fetch", desk.only_job(), tmp_path / "back")
    assert contents(tmp_path / "back") == RESULTS


def test_a_private_fleet_writes_them_to_a_new_folder(sandbox, project):
    plant(project, {"meshd-output-1/mine": b""})
    assert "meshd-output-2" in sandbox.cli("run", *SWEEP, cwd=project).stderr
    assert contents(project / "meshd-output-2") == RESULTS


@pytest.mark.parametrize(
    ("options", "kept"),
    [(["--collect", "res*"], {"0/result.txt", "1/result.txt"}), (["--no-collect"], set())],
)
def test_collect_narrows_them(desk, project, tmp_path, options, kept):
    desk.cli("run", *options, *SWEEP, cwd=project)
    desk.cli("fetch", desk.only_job(), tmp_path / "back")
    assert contents(tmp_path / "back").keys() == kept


def test_a_job_that_leaves_no_file_says_nothing_of_files(desk, project):
    assert "fetch" not in desk.cli("run", "--send", "notes", "--", "cat", "notes", cwd=project).stderr


@pytest.mark.parametrize(
    "writing",
    [
        "os.mkdir('out'); open('out/n', 'a').write(str(n))",
        "os.system(f'mkdir out; printf {n} >> out/n')",
        "libc.mkdir(b'out', 0o777); libc.write(libc.creat(b'out/n', 0o666), b'%d' % n, len(str(n)))",
    ],
    ids=["Python", "a child", "C"],
)
def test_each_call_of_a_sent_function_keeps_its_own_files(client, work, tmp_path, writing):
    work(f"""
        import ctypes, os
        libc = ctypes.CDLL(None)
        def setup(): open("model", "w").write("loaded")
        def call(n):
            assert open("model").read() == "loaded"
            {writing}
    """)
    client.submit(function="work:call", count=40, send=["work.py"], attempts=1).fetch("back")
    assert contents(tmp_path / "back") == {f"{n}/out/n": b"%d" % n for n in range(40)}


def test_a_file_that_the_calls_write_together_comes_back_once(client, work, tmp_path):
    work("rows = open('rows', 'w')\nprint('header', file=rows)\ndef call(n): print(n, file=rows)")
    client.submit(function="work:call", count=30, send=["work.py"], max_parallel=1).fetch("back")
    assert contents(tmp_path / "back") == {
        f"{n}/rows": b"header\n" * (n == 0) + b"%d\n" % n for n in range(30)
    }


def test_a_resident_keeps_each_items_files_and_exits_when_its_input_ends(desk, client, tmp_path):
    plant(tmp_path, {"data": b""})
    job = client.submit(program="scribe", count=3, send=["data"], env={"FAREWELL": tmp_path / "farewell"})
    job.fetch("back")
    assert contents(tmp_path / "back").keys() == {"0/0.out", "1/1.out", "2/2.out"}
    owner(desk, "pause")
    try:
        wait_until((tmp_path / "farewell").exists, "the resident to exit")
    finally:
        owner(desk, "resume")


def test_map_tells_of_files(desk, client, work):
    work("def call(n): open('result', 'w')")
    told = []
    with Client(desk.url, notify=told.append) as listening:
        list(listening.map("work:call", range(3), send=["work.py"]))
    assert [".fetch(folder)" in each for each in told] == [True]


@pytest.mark.parametrize(
    ("collect", "places"), [(["{}.txt"], {"1/1.txt", "2/2.txt"}), (["*.txt"], None), (None, None)]
)
def test_a_batch_loses_no_files_with_its_first_item(client, work, tmp_path, collect, places):
    work("def call(ns):\n    assert 0 not in ns\n    return [open(f'{n}.txt', 'w').write('x') for n in ns]")
    job = client.submit(function="work:call", count=3, batch=3, send=["work.py"], collect=collect, attempts=1)
    job.fetch("back")
    assert contents(tmp_path / "back").keys() == (places or {"1/1.txt", "1/2.txt"})


def test_braces_expand_in_a_glob(run, tmp_path):
    globs = ("--collect", "*.{zip,html}", "--collect", "{a{},b}{08..10}")
    run(
        "--count",
        1,
        *globs,
        "--output",
        "out",
        "--",
        "touch",
        "x.zip",
        "x.html",
        "x.log",
        "a009",
        "b10",
        "b11",
    )
    assert contents(tmp_path / "out").keys() == {"0/x.zip", "0/x.html", "0/a009", "0/b10"}


def test_a_private_file_stays_private_both_ways(desk, run, tmp_path):
    plant(tmp_path, {"keys/secret": b"", "keys/public": b""})
    (tmp_path / "keys/secret").chmod(0o600)
    run("--send", "keys", "--output", "out", "--", "cp", "-p", "keys/secret", "keys/public", ".", umask=0o022)
    modes = {each.name: each.stat().st_mode & 0o077 for each in (tmp_path / "out/0").iterdir()}
    assert (modes["secret"], bool(modes["public"])) == (0, True)


def sweep(run, word, count, failing="none", code=0):
    script = f"[ {{}} != {failing} ] && echo {word} > result && touch {word}"
    options = ("--count", count, "--attempts", 1, "--collect", "*", "--output", "out")
    return run(*options, "--", "sh", "-c", script, code=code)


def test_an_earlier_jobs_files_are_moved_aside_and_other_files_stay(run, tmp_path):
    sweep(run, "old", 3)
    old = contents(tmp_path / "out")
    plant(tmp_path / "out", {"2024/report": b"mine", "notes": b"mine"})

    assert "out.earlier-1" in sweep(run, "new", 2, failing=1, code=1).stderr

    assert contents(tmp_path / "out") == {
        "0/result": b"new\n",
        "0/new": b"",
        "2024/report": b"mine",
        "notes": b"mine",
    }
    assert contents(tmp_path / "out.earlier-1") == old


def test_unlabelled_files_do_not_stand_in_for_an_item_that_failed(run, tmp_path):
    plant(tmp_path / "out", {"1/result": b"old"})
    sweep(run, "new", 2, failing=1, code=1)
    assert contents(tmp_path / "out").keys() == {"0/result", "0/new"}
    assert contents(tmp_path / "out.earlier-1") == {"1/result": b"old"}


def test_fetching_again_or_after_a_retry_moves_only_another_runs_files(client, tmp_path):
    script = 'touch try-$MESHD_JOB; [ {} = 0 -o -n "$MENDED" ]'
    first = client.submit(command=["sh", "-c", script], count=2, attempts=1, collect=["*"])
    for failed in (False, True, False):
        first.fetch("out", failed=failed)
    assert os.listdir(tmp_path) == ["out"]
    second = first.retry(env={"MENDED": "1"})
    second.fetch("out")
    assert contents(tmp_path / "out").keys() == {f"0/try-{first.id}", f"1/try-{second.id}"}
    assert contents(tmp_path / "out.earlier-1").keys() == {f"1/try-{first.id}"}


def test_a_file_system_without_extended_attributes_gets_a_label_file(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "setxattr", raising=False)
    (tmp_path / "out").mkdir()
    EarlierFiles(str(tmp_path / "out"), by_index=True).claim("0", "first", "run")
    EarlierFiles(str(tmp_path / "out"), by_index=True).clear_other_jobs(["first"])
    assert os.listdir(tmp_path / "out") == ["0"]
    EarlierFiles(str(tmp_path / "out"), by_index=True).clear_other_jobs(["second"])
    assert (os.listdir(tmp_path / "out"), os.listdir(tmp_path / "out.earlier-1")) == ([], ["0"])
