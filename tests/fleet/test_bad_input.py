"""Bad input gets one message that names the cause. The `team` fixture checks that the daemons survive."""

import pytest

from tests.fleet.harness import wait_until

DOCUMENTS = {
    "malformed": (b'{"program": ', "JSON"),
    "not an object": (b"[1, 2]", "object"),
    "unknown field": (b'{"program": "greet", "atempts": 2}', "did you mean 'attempts'"),
    "bad range": (b'{"program": "greet", "array": "9-1"}', "9-1 ends before it starts"),
    "no program": (b'{"count": 3}', "exactly one of"),
    "bad size": (b'{"program": "greet", "needs": {"memory": "lots"}}', "needs.memory"),
    "unknown upload": (b'{"program": "greet", "upload": "never-sent"}', "no inputs were uploaded"),
}
each_document = pytest.mark.parametrize(("document", "cause"), DOCUMENTS.values(), ids=DOCUMENTS)


@each_document
def test_a_bad_request_is_refused_with_the_cause(team, document, cause):
    error = wait_until(lambda: team.ask("submit", document), "an answer")["error"]
    assert error["code"] == "invalid"
    assert cause in error["message"]


@each_document
def test_a_bad_published_document_becomes_a_rejected_job_that_says_why(team, document, cause):
    with team.connect() as bus:
        status = team.wait(bus.request("meshd.submit", document)["seq"])
    assert status["state"] == "rejected"
    assert cause in status["reason"]


@pytest.mark.parametrize(
    ("verb", "body", "code"),
    [
        ("status", {"job": 10**9}, "unknown_job"),
        ("status", {"job": "seven"}, "invalid"),
        ("results", {"job": 1, "cursor": "nonsense"}, "invalid"),
        ("cordon", {"member": "nobody"}, "unknown_member"),
        ("dance", {}, "invalid"),
        ("submit", {"program": "greet", "count": 10**13}, "limit"),
    ],
)
def test_each_kind_of_refusal_has_its_code(team, verb, body, code):
    assert wait_until(lambda: team.ask(verb, body), "an answer")["error"]["code"] == code


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("run", "--array", "9-1", "--", "true"), "9-1"),
        (("run", "--each-line", "absent.txt", "--", "true"), "absent.txt"),
        (("status", 10**9), "no job 1000000000"),
    ],
)
def test_a_command_exits_2_with_one_line(team, args, cause):
    ran = team.cli(*args, code=2)
    (line,) = ran.stderr.splitlines()
    assert cause in line
    assert ran.stdout == b""


@pytest.mark.parametrize(
    ("text", "cause"),
    [("cpus = ", "line 1"), ("cpuss = 2", "cpuss"), ("[timings]\nheartbeat = 3", "three heartbeats")],
)
def test_a_bad_configuration_file_is_named_with_its_fault(sandbox, text, cause):
    (sandbox.folder / "member.toml").write_text(text + "\n")
    (line,) = sandbox.cli("serve", "--config", "member.toml", code=2).stderr.splitlines()
    assert "member.toml" in line
    assert cause in line


def test_a_bus_out_of_reach_exits_3_and_is_named(sandbox):
    address = f"127.0.0.1:{sandbox.reserve_port()}"
    ran = sandbox.cli("run", "--", "true", env={"NATS_URL": f"nats://user:hunter2@{address}"}, code=3)
    (line,) = ran.stderr.splitlines()
    assert address in line
    assert "hunter2" not in line


def test_a_daemon_that_starts_before_its_bus_waits_for_it(fleet):
    fleet.bus.stop()
    daemon = fleet.add("early")
    wait_until(lambda: str(fleet.bus.port) in daemon.log(), "the daemon to name the bus")
    fleet.bus.start()
    fleet.wait_up("early")
    assert "Traceback" not in daemon.log()
