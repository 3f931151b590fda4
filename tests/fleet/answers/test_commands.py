"""A command gives what it gives under xargs, or fails and says why."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

from meshd import Client, MeshdError
from tests.fleet.harness import PATIENCE, is_running
from tests.fleet.programs import function


@pytest.mark.parametrize(
    "script",
    [
        "seq 5000 > >(sleep 0.5; gzip > o.gz)",
        "(sleep 0.5; seq 5000 | gzip > o.gz) >&- 2>&- &",
        "setsid sh -c 'sleep 0.5; seq 5000 | gzip > o.gz' &>/dev/null &",
    ],
)
@pytest.mark.parametrize("collected", [False, True])
def test_what_a_command_leaves_running_may_finish(run, tmp_path, script, collected):
    run(*["--collect", "o.gz", "--output", "out"] * collected, "--", "bash", "-c", script)
    packed = (tmp_path / ("out/0/o.gz" if collected else "o.gz")).read_bytes()
    assert gzip.decompress(packed).split() == [b"%d" % n for n in range(1, 5001)]


def test_what_a_leftover_prints_is_its_items_output(run):
    assert run("--count", 2, "--", "sh", "-c", "(sleep 0.5; echo late {}) & echo {}").text == (
        "0\nlate 0\n1\nlate 1\n"
    )


@pytest.mark.parametrize(
    "leftover", ["sleep 600", "sleep 600 >&- 2>&-", "while echo busy >&2; do sleep 0.01; done"]
)
def test_killing_a_leftover_fails_the_item(client, leftover):
    command = ["sh", "-c", f"{leftover} & echo $!"]
    (record,) = client.submit(command=command, grace=0.3, attempts=1).results()
    assert (record["ok"], record["exit_code"]) == (False, 0)
    assert "was killed after the grace of 0.3 s" in record["error"]
    assert not is_running(int(record["stdout"]))


def test_no_grace_is_needed_to_read_what_a_command_has_printed(client):
    job = client.submit(command=["head", "-c", "200000", "/dev/zero"], count=30, grace=0, attempts=1)
    assert {(each["ok"], len(each["stdout"])) for each in job.results()} == {(True, 200_000)}


@pytest.mark.parametrize("verb", ["run", "submit"])
def test_piped_input_is_not_dropped(desk, verb):
    ran = desk.cli(verb, "--", "sort", stdin=b"b\na\n", code=2)
    assert all(option in ran.stderr for option in ("--stdin", "--each-line -", "--no-stdin"))
    assert desk.api("jobs")["jobs"] == []


def test_redirected_input_is_refused_and_left_unread(desk, tmp_path):
    (tmp_path / "list").write_text("a\n")
    with open(tmp_path / "list") as file:
        assert desk.start_cli("run", "--", "cat", stdin=file).wait(PATIENCE) == 2
        assert desk.start_cli("run", "--no-stdin", "--", "cat", stdin=file).wait(PATIENCE) == 0
        assert file.read() == "a\n"


def test_an_open_pipe_with_no_data_neither_blocks_nor_fails(desk):
    child = desk.start_cli("run", "--", "echo", "ran", stdin=subprocess.PIPE)
    assert (child.wait(PATIENCE), child.stdout.read()) == (0, b"ran\n")


def test_input_that_comes_after_the_job_has_begun_is_not_dropped_in_silence(desk, gate):
    child = desk.start_cli("run", "--", *gate.command, stdin=subprocess.PIPE)
    gate.wait_for()
    os.write(child.stdin.fileno(), b"late\n")
    gate.open()
    assert child.wait(PATIENCE) == 2
    assert b"--no-stdin" in child.stderr.read()


def test_stdin_goes_whole_to_every_item_which_stays_in_the_callers_folder(run, tmp_path):
    data = os.urandom(700_000)
    ran = run("--stdin", "--count", 3, "--", "sh", "-c", "cat; pwd", stdin=data)
    assert ran.stdout == (data + os.fsencode(tmp_path) + b"\n") * 3
    assert run("--stdin", "--", "wc", "-c").text == "0\n"
    assert run("--each-line", "/dev/stdin", "--", "echo", stdin=b"line\n").text == "line\n"


def test_stdin_from_python_is_bytes_or_a_file_and_a_retry_keeps_it(client, tmp_path):
    (tmp_path / "data").write_bytes(b"b\na\n")
    for stdin in (b"b\na\n", Path("data")):
        failed = client.submit(command=["false"], stdin=stdin, attempts=1)
        failed.wait()
        assert [each["stdout"] for each in failed.retry(command=["sort"]).results()] == ["a\nb\n"]
    with pytest.raises(MeshdError, match="stdin goes with a command"):
        client.submit(**function("calls:same"), stdin=b"")


def test_a_job_with_no_items_is_taken_as_typed(run, client):
    assert run("--", sys.executable, "-c", "d={}; print(d)").text == "{}\n"
    job = client.submit(command=["echo", "{index}", "{{}}"])
    assert [each["stdout"] for each in job.results()] == ["{index} {{}}\n"]
    assert job.item(0).runs[0].arguments == ["echo", "{index}", "{{}}"]
    assert run("--program", "greet", "--", "{}").text == "hello 0 {}\n"


def test_the_forms_of_gnu_parallel_are_filled(run, tmp_path):
    for name in ("a.txt", "b.tar.gz"):
        (tmp_path / name).write_text(name)
    run("--each-line", "-", "--", "cp", "{}", "{.}.bak", stdin=b"a.txt\nb.tar.gz\n")
    assert {each.name: each.read_text() for each in tmp_path.glob("*.bak")} == {
        "a.bak": "a.txt",
        "b.tar.bak": "b.tar.gz",
    }
    ran = run("--each-line", "-", "--", "echo", "{#}", "{/}", "{//}", "{/.}", stdin=b"x/y/z.c\n")
    assert ran.text == "1 z.c x/y z\n"
    assert "slot number" in run("--count", 2, "--", "echo", "{%}", code=2).stderr


def test_doubled_braces_are_literal(run):
    ran = run("--from-csv", "-", "--", "echo", "{{name}}", "{name}", "{{.Id}}", stdin=b"name\nAda\n")
    assert ran.text == "{name} Ada {{.Id}}\n"


def test_a_field_that_only_some_inputs_have_is_refused(run):
    ran = run("--from-json", "-", "--", "echo", "{rate}", stdin=b'{"rate": 1}\n{"Rate": 2}\n', code=2)
    assert "input 1 has no field 'rate'" in ran.stderr


@pytest.mark.parametrize("script", ["wc -l $1", 'wc -l "$@"', "wc -l $0", 'wc -l "$0" "$@"'])
def test_a_shell_script_gets_the_line_once_as_the_parameter_that_it_uses(run, tmp_path, script):
    (tmp_path / "three").write_text("1\n2\n3\n")
    assert run("--each-line", "-", "--", "sh", "-c", script, stdin=b"three\n").text == "3 three\n"


def test_an_input_that_cannot_reach_its_command_fails_the_item(client):
    inputs = [{"n": 1, "rest": "x" * 200_000}]
    (record,) = client.submit(
        command=["sh", "-c", 'echo "$MESHD_INPUT"'], inputs=inputs, attempts=1
    ).results()
    assert "too long for $MESHD_INPUT" in record["error"]
    assert [each["stdout"] for each in client.submit(command=["echo", "{n}"], inputs=inputs).results()] == [
        "1\n"
    ]


@pytest.mark.parametrize(
    ("options", "threads"),
    [("", "1 1 1"), ("--cpus 0.5", "1 1 1"), ("--cpus 3", "3 3 3"), ("--env OMP_NUM_THREADS=2", "2 2 1")],
)
def test_libraries_get_as_many_threads_as_the_item_has_cpus(run, work, options, threads):
    names = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"]
    work(f"import os\nat_import = ' '.join(map(os.getenv, {names}))\ndef call(_): return at_import")
    assert run(*options.split(), "--", "printenv", *names).text.split() == threads.split()
    assert run(*options.split(), "--function", "work:call").json() == threads


def test_the_pages_of_a_mapped_file_do_not_count_as_memory(client, tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(300 << 20)
    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("a file here is memory")
    # It stays for several of the guard's rounds.
    script = (
        "import mmap, time; f = open('big', 'rb'); m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)\n"
        "print(sum(m[at] for at in range(0, len(m), 4096))); time.sleep(0.5)"
    )
    (record,) = client.submit(command=[sys.executable, "-c", script], needs={"memory": "100MiB"}).results()
    assert (record["ok"], record["stdout"]) == (True, "0\n")


def test_shared_memory_does_count(client):
    script = (
        "import mmap, time; m = mmap.mmap(-1, 200 << 20)\nwhile m.tell() < len(m): m.write(bytes(1 << 20))\n"
    )
    job = client.submit(command=[sys.executable, "-c", script + "time.sleep(600)"], needs={"memory": "64MiB"})
    assert "needs.memory" in next(job.results())["error"]


@pytest.mark.parametrize("mask", [0o077, 0o002])
def test_files_are_made_under_the_callers_umask(run, work, tmp_path, mask):
    work("def call(_): open('by function', 'w')")
    run("--", "touch", "by command", umask=mask)
    run("--function", "work:call", umask=mask)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.glob("by *")] == [0o666 & ~mask] * 2


def test_a_members_own_program_can_only_be_made_more_private(desk):
    own = int(desk.run(program="mask")[0]["stdout"], 8)
    masks = [int(desk.run(program="mask", umask=each)[0]["stdout"], 8) for each in ("000", "077")]
    assert masks == [own, 0o077]


def test_a_private_fleet_passes_the_callers_environment_without_the_bus_credentials(sandbox):
    env = {"SEED": "1", "ODD": "\udcff\n", "NATS_PASSWORD": "secret", "MESHD_CONFIG_BUS__PASSWORD": "secret"}
    seen = sandbox.cli("run", "--local", "--env", "MORE=2", "--", "env", "-0", env=env).stdout.split(b"\0")
    assert {b"SEED=1", b"ODD=\xff\n", b"MORE=2"} <= set(seen)
    assert not [each for each in seen if b"secret" in each or each.startswith(b"NATS_")]


def test_a_private_client_passes_the_environment_as_it_is_at_each_map(monkeypatch):
    with Client.local() as client:
        for seed in "12":
            monkeypatch.setenv("SEED", seed)
            assert list(client.map("os:getenv", ["SEED"])) == [seed]


def test_a_shared_fleet_gets_the_environment_only_on_request(run):
    command = ["--", "sh", "-c", "echo ${SEED:-unset} ${NATS_URL:-unset}"]
    assert run(*command, env={"SEED": 1}).text == "unset unset\n"
    assert run("--export-env", *command, env={"SEED": 1}).text == "1 unset\n"


def test_a_quoted_cell_keeps_its_line_endings(run):
    assert run(
        "--from-csv", "-", "--", "printf", "%s", "{a}", stdin=b'a,b\r\n"1\r\n2\n3\r",4\r\n'
    ).stdout == (b"1\r\n2\n3\r")


@pytest.mark.parametrize(
    "arguments",
    [
        "submit --file /dev/zero",
        "plan /dev/zero",
        "serve --config /dev/zero",
        "submit -0 --each-line /dev/zero -- echo",
    ],
)
def test_an_endless_file_is_refused(desk, arguments):
    assert "/dev/zero" in desk.cli(*arguments.split(), code=2).stderr
