"""A function gives what it gives when it is called once in a fresh process, module state apart."""

import gzip
import os
import shutil

import pytest

from meshd import ItemFailedError, JobFailedError
from tests.fleet.harness import wait_until


def outcomes(client, **fields):
    records = client.submit(function="work:call", attempts=1, max_parallel=1, **fields).results()
    return [each["value"] if each["ok"] else each["error"] for each in records]


def test_every_call_of_a_halved_batch_sees_its_inputs_as_they_were_submitted(client, work):
    work("""
        def call(rows):
            for row in rows:
                row["x"] *= 10
            assert all(row["x"] != 70 for row in rows), "bad row"
            return [row["x"] for row in rows]
    """)
    found = outcomes(client, inputs=[{"x": n} for n in range(16)], batch=16)
    assert found == ["AssertionError: bad row" if n == 7 else n * 10 for n in range(16)]


@pytest.mark.parametrize(
    ("body", "batch"),
    [
        ("buffer[0] = n; return buffer", None),
        ("buffer[0] = n; return (buffer,)[0] if n % 2 else memoryview(bytes(buffer)).tolist()", None),
        ("buffer[0] = n[0]; return [buffer]", 1),
        ("return (buffer.__setitem__(0, each % 256) or buffer for each in n)", 16),
    ],
)
def test_a_value_is_kept_as_it_was_when_it_was_returned(client, work, body, batch):
    work(f"buffer = [0]\ndef call(n): {body}")
    assert list(client.map("work:call", range(200), batch=batch)) == [[n] for n in range(200)]


def test_that_holds_for_what_is_inside_a_tuple_and_in_the_longest_leases(client, work):
    work("inner = {}\ndef call(n): inner['n'] = n; return (n, inner)")
    assert list(client.map("work:call", range(50_000))) == [(n, {"n": n}) for n in range(50_000)]


@pytest.mark.parametrize("count", [200, 100_000])
def test_an_input_is_kept_as_it_was_when_it_was_read(client, count):
    def rows():
        row = {}
        for row["n"] in range(count):
            yield row

    assert list(client.map("copy:copy", rows())) == [{"n": n} for n in range(count)]


def test_a_value_that_holds_itself_comes_back_whole_or_as_plain_data_fails_only_its_own_item(client, work):
    work("def call(n):\n    value = [n]\n    value += [value] * (n == 1)\n    return value")
    looped = outcomes(client, count=3)[1]
    assert looped[0] == 1
    assert looped[1] is looped
    first, second, third = outcomes(client, count=3, pickled=False)
    assert (first, "cannot be sent" in second, third) == ([0], True, [2])


WRITERS = """
    import atexit, gzip, subprocess, threading, time
    def setup(_):
        global rows, packed, piped
        rows, packed = open("rows", "a"), gzip.open("rows.gz", "wt")
        piped = subprocess.Popen("sleep 0.3; cat > piped", shell=True, stdin=subprocess.PIPE, text=True).stdin
        atexit.register(lambda: open("at exit", "w").close())
    def call(n):
        for file in (rows, packed, piped):
            print(n, file=file)
"""


def test_a_local_run_returns_once_its_runner_has_exited_normally(sandbox, work, tmp_path):
    work(WRITERS)
    sandbox.cli("run", "--local", "--count", 50, "--max-parallel", 1, "--function", "work:call", cwd=tmp_path)
    written = [(tmp_path / name).read_bytes() for name in ("rows", "piped", "at exit")]
    rows = b"".join(b"%d\n" % n for n in range(50))
    assert [*written, gzip.decompress((tmp_path / "rows.gz").read_bytes())] == [rows, rows, b"", rows]


def test_on_a_fleet_a_runner_exits_when_its_job_ends(run, work, tmp_path):
    work(WRITERS)
    run("--count", 50, "--max-parallel", 1, "--function", "work:call")
    assert (tmp_path / "rows").read_text().split() == list(map(str, range(50)))
    wait_until((tmp_path / "piped").exists, "the runner to exit, and its child to finish", timeout=30)
    assert (tmp_path / "at exit").exists()


def test_the_runner_of_a_gangs_part_exits_normally_too(fleet, work, tmp_path):
    fleet.start("a", "b")
    work("import atexit, os\ndef call(_): atexit.register(os.mkdir, 'rank ' + os.environ['MESHD_RANK'])")
    assert fleet.run(function="work:call", cwd=str(tmp_path), gang=2)[0]["ok"]
    assert sorted(each.name for each in tmp_path.glob("rank *")) == ["rank 0", "rank 1"]


@pytest.mark.parametrize(
    "lingering",
    ["threading.Thread(target=time.sleep, args=[600]).start()", "subprocess.Popen(['sleep', '600'])"],
)
@pytest.mark.thorough
def test_a_local_run_that_has_to_kill_its_runner_is_no_clean_success(sandbox, work, tmp_path, lingering):
    work(f"import subprocess, threading, time\ndef call(_): {lingering}")
    ran = sandbox.cli("run", "--local", "--grace", 0, "--function", "work:call", cwd=tmp_path, code=1)
    assert "still running after the job's grace" in ran.stderr
    assert sandbox.processes() == []


def test_what_a_successful_call_wrote_outlasts_a_runner_that_is_killed_later(client, work, tmp_path):
    work("""
        import os
        rows = open("rows", "a")
        def call(n):
            if n == 5:
                os.kill(os.getpid(), 9)
            print(n, file=rows)
    """)
    assert outcomes(client, count=6)[:5] == [None] * 5
    assert set((tmp_path / "rows").read_text().split()) == set("01234")


def test_a_write_that_cannot_be_flushed_fails_its_item(client, work):
    work("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        rows = open("rows", "a")
        def call(size): rows.write("x" * size)
    """)
    small, large = outcomes(client, inputs=[1, 20])
    assert (small, "cannot be flushed" in large) == (None, True)


MEDDLING = {
    "chdir": "os.chdir('/')",
    "chdir in C": "ctypes.CDLL(None).chdir(b'/')",
    "closed stdout": "sys.stdout.close()",
    "closed stdin": "sys.stdin.close()",
    "replaced stdout": "sys.stdout = io.StringIO()",
    "replaced stderr": "sys.stderr = None",
    "rewrapped stdout": "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
    "detached stdout": "sys.stdout.detach()",
    "closed descriptor": "os.close(1)",
    "redirected descriptor": "os.dup2(os.open('/dev/null', os.O_WRONLY), 1)",
    "environment": "os.environ['SEED'] = 'changed'; del os.environ['KEPT']",
    "umask": "os.umask(0o777)",
    "alarm": "signal.alarm(500)",
    "forked child": "os.wait() if os.fork() else sys.exit()",
}
OBSERVER = """
    import ctypes, io, os, signal, sys
    def call(n):
        if n == {at}:
            {meddling}
        elif n in (0, {at} + 1):
            print("out", n)
            print("err", n, file=sys.stderr)
            seen = os.getcwd(), os.getenv("SEED"), os.getenv("KEPT"), os.umask(0o027), signal.alarm(0)
            return *seen, sys.stdin.read()
    def batched(numbers):
        return [call(n) for n in numbers]
"""


@pytest.mark.parametrize("name", MEDDLING)
@pytest.mark.parametrize(
    ("at", "batch"), [(2, None), (2, 3), (30_000, None)], ids=["short", "batched", "long lease"]
)
def test_what_a_call_does_to_its_process_does_not_reach_the_next(client, work, tmp_path, name, at, batch):
    if at > 2 and name == "chdir in C":
        at = 100
    work(OBSERVER.format(at=at, meddling=MEDDLING[name]))
    function = "work:batched" if batch else "work:call"
    fields = {"env": {"KEPT": "1"}, "umask": 0o027, "attempts": 1, "max_parallel": 1, "batch": batch}
    job = client.submit(function=function, count=at + 5, **fields)
    values = [each.get("value", each) for each in job.results()]
    fresh = (str(tmp_path), None, "1", 0o027, 0, "")
    assert values == [fresh if n in (0, at + 1) else None for n in range(at + 5)]
    (log,) = job.logs(at + 1)
    assert (log.stdout, log.stderr) == (b"out %d\n" % (at + 1), b"err %d\n" % (at + 1))


def test_what_the_setup_and_imports_do_to_the_process_lasts_through_jobs(client, work, tmp_path):
    (tmp_path / "late.py").write_text("import os; os.environ['LATE'] = 'imported'")
    work("""
        import os
        def setup():
            os.chdir("/")
            os.environ["EARLY"] = "set up"
        def call(_):
            import late
            return os.getcwd(), os.environ["EARLY"], os.environ["LATE"]
    """)
    for _ in range(2):
        assert outcomes(client, count=3) == [("/", "set up", "imported")] * 3


def test_a_crash_in_a_long_lease_is_laid_on_one_item(client, work):
    work("import os\ndef call(n): return os._exit(1) if n == 30_000 else n")
    found = outcomes(client, count=40_000)
    assert found == ["its runner died: exit code 1" if n == 30_000 else n for n in range(40_000)]


@pytest.mark.parametrize(
    ("setup", "given", "seen"),
    [
        ("def setup(seed=42): seen.append(seed)", None, [42]),
        ("def setup(seed=42): seen.append(seed)", 0, [0]),
        ("def setup(value): seen.append(value)", None, [None]),
        ("def setup(): seen.append('called')", None, ["called"]),
        ("def setup(rank, world_size): seen.append(rank)", None, []),
        ("from os import abort as setup", None, []),
    ],
)
def test_a_setup_keeps_its_default_and_an_unrelated_one_is_left_alone(client, work, setup, given, seen):
    work(f"seen = []\n{setup}\ndef call(_): return seen")
    assert outcomes(client, setup=given) == [seen]


@pytest.mark.parametrize(
    "reading",
    [
        "value = open('data/cfg').read()\ndef call(_): return value",
        "import functools, pathlib\nread = functools.cache(pathlib.Path('data/cfg').read_text)\n"
        "def call(_): return read()",
    ],
    ids=["at import", "cached in a call"],
)
def test_a_file_that_a_warm_runner_has_read_is_read_again_after_an_edit(client, work, tmp_path, reading):
    work(reading)
    (tmp_path / "data").mkdir()
    for value in ("old", "new"):
        (tmp_path / "data/cfg").write_text(value)
        assert set(client.map("work:call", range(50))) == {value}


@pytest.mark.parametrize("reading", ["os.listdir('data')", "glob.glob('*', root_dir='data')", "opened()"])
def test_so_is_a_folder_that_it_listed_and_a_file_that_it_missed(client, work, tmp_path, reading):
    work(f"""
        import glob, os
        def opened():
            try: return [os.path.basename(open("data/new").name)]
            except OSError: return []
        value = {reading}
        def call(_): return value
    """)
    (tmp_path / "data").mkdir()
    assert list(client.map("work:call", [0])) == [[]]
    (tmp_path / "data/new").touch()
    assert list(client.map("work:call", [0])) == [["new"]]


def test_a_runner_that_only_writes_stays_warm(client, work):
    work("import os\ndef call(n):\n    print(n, file=open('log', 'a'))\n    return os.getpid()")
    assert len({next(client.map("work:call", [n])) for n in range(3)}) == 1


PROJECT = {
    "main.py": "import pkg.tools\nprint(pkg.tools.VERSION)\ndef call(_): return pkg.tools.VERSION",
    "pkg/__init__.py": "",
    "pkg/tools.py": "from .version import VERSION",
    "pkg/version.py": "VERSION = 2",
    "run.sh": "#!/bin/sh\npython3 main.py",
    "notes.txt": "no code",
}
PROGRAMS = [
    {"function": "main:call"},
    {"command": ["python3", "main.py"]},
    {"command": ["python3", "-m", "main"]},
    {"command": ["sh", "-c", "true && ./run.sh"]},
]


@pytest.fixture
def project(desk, client, tmp_path, monkeypatch):
    """The caller's folder. Nothing runs until the test lets it."""
    for name, text in PROJECT.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    monkeypatch.chdir(tmp_path / "project")
    desk.api("cordon", member="a")
    return tmp_path / "project"


def put_a_copy_in_place(project, name):
    """The member now has another folder at the caller's path, in which one file differs."""
    shutil.copytree(project.rename(project.with_name("callers")), project)
    (project / name).write_text("VERSION = 1")


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_member_with_another_copy_of_the_code_is_rejected_and_says_why(client, project, program):
    job = client.submit(**program)
    put_a_copy_in_place(project, "pkg/version.py")
    client.uncordon("a")
    status = job.wait()
    assert (status.state, status.succeeded) == ("failed", 0)
    assert f"{project}/pkg/version.py: this copy differs from the caller's" in status.reason
    assert client.members()[0].failed == {}


@pytest.mark.parametrize(
    ("name", "fields", "version"),
    [("notes.txt", {}, 2), ("pkg/version.py", {"code": []}, 1), ("pkg/version.py", {"send": ["."]}, 2)],
)
def test_a_copy_may_differ_in_what_the_job_does_not_run_from_it(client, project, name, fields, version):
    job = client.submit(function="main:call", cwd=project, **fields)
    put_a_copy_in_place(project, name)
    client.uncordon("a")
    assert [each["value"] for each in job.results()] == [version]


def test_the_callers_own_folder_may_be_edited_while_the_job_waits(client, project):
    job = client.submit(function="main:call")
    (project / "pkg/version.py").write_text("VERSION = 3")
    client.uncordon("a")
    assert [each["value"] for each in job.results()] == [3]


def test_a_retry_compares_with_the_code_as_it_is_now(client, project):
    (project / "pkg/version.py").write_text("VERSION = 1")
    first = client.submit(function="main:call")
    first.cancel()
    first.wait()
    (project / "pkg/version.py").write_text("VERSION = 22")
    second = first.retry()
    put_a_copy_in_place(project, "pkg/version.py")
    client.uncordon("a")
    assert "this copy differs" in second.wait().reason


@pytest.mark.parametrize(
    "program", [{"program": "scale"}, {"function": "work:call"}], ids=["named", "ad hoc"]
)
def test_one_jobs_mistaken_setup_marks_nothing_for_others(client, work, program):
    work("def setup(value): value['factor']\ndef call(n): return n")
    assert "KeyError" in client.submit(**program, setup={"fatcor": 2}).wait().reason
    assert client.members()[0].failed == {}
    assert client.submit(**program, setup={"factor": 2}).wait().state == "done"


@pytest.mark.parametrize(
    "hang", ["time.sleep(600)", "def setup(): signal.signal(15, signal.SIG_IGN); time.sleep(600)"]
)
def test_an_import_or_a_setup_that_hangs_gives_its_slot_back(client, work, hang):
    work(f"import signal, time\n{hang}\ndef call(n): return n")
    with pytest.raises(JobFailedError, match=r"set-up took over 0.5 s \(setup_timeout\)"):
        list(client.map("work:call", [1], setup_timeout=0.5, grace=0))
    assert client.members()[0].slots == 0


def test_a_slow_setup_does_not_count_against_an_items_timeout(client, work):
    work("import time\ntime.sleep(2.5)\ndef call(n): return n")
    assert outcomes(client, timeout=2) == [0]


def test_memory_that_earlier_calls_left_is_not_laid_on_a_later_one(client, work):
    work("import time\nheld = []\ndef call(n): held.append(b'x' * (60 << 20)); time.sleep(0.4); return n")
    assert list(client.map("work:call", range(3), needs={"memory": "128MiB"}, max_parallel=1)) == [0, 1, 2]


def test_a_call_that_is_over_its_memory_by_itself_runs_once(client, work, tmp_path):
    work("""
        import os, time
        def call(n):
            os.mkdir(f"ran {n} {os.urandom(4).hex()}")
            held = b"x" * (n << 20)
            time.sleep(n)
    """)
    with pytest.raises(ItemFailedError, match=r"needs\.memory"):
        list(client.map("work:call", [0, 200], needs={"memory": "64MiB"}, max_parallel=1))
    assert sum(name.startswith("ran 200") for name in os.listdir(tmp_path)) == 1
