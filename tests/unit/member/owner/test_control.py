"""Pause and resume, against a real `OwnerWatch` with no bus."""

import asyncio
import contextlib
import json
import math
import os
import pwd
import socket
import stat
import time
from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from meshd.base.logs import make_logger
from meshd.config.daemon import Config
from meshd.member.accounts import Accounts
from meshd.member.owner.control import ControlReply, ControlRequest, PauseFile, send_request
from meshd.member.owner.watch import OwnerWatch
from meshd_protocol.fleet import Device

PAUSE, RESUME = ControlRequest(verb="pause"), ControlRequest(verb="resume")


@contextlib.asynccontextmanager
async def watching(
    state_dir: Path, last_socket: Path | None = None, **more: object
) -> AsyncIterator[list[str]]:
    """Gives the actions told so far."""
    actions: list[str] = []
    config = Config(name="ws", state_dir=state_dir, owner={"policy": "off"}, **more)
    log, runs_items = make_logger("error", "text"), Accounts(config).runs_items
    watch = OwnerWatch(
        config, log, lambda: 0, lambda: True, lambda v, _: actions.append(v.action), runs_items, None, list
    )
    watch.observe_devices([Device(backend="cuda", index=index) for index in range(2)])
    task = asyncio.create_task(watch.run())
    while not (task.done() or (last_socket or state_dir / "control.sock").exists()):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    try:
        yield actions
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def first_action(state_dir: Path) -> str:
    async def start() -> str:
        async with watching(state_dir) as actions:
            return actions[0]

    return asyncio.run(start())


def ask_once(state_dir: Path, request: ControlRequest) -> tuple[ControlReply, str]:
    """The answer, and the last action told by the time that it came."""

    async def converse() -> tuple[ControlReply, str]:
        async with watching(state_dir) as actions:
            return await asyncio.to_thread(send_request, state_dir / "control.sock", request), actions[-1]

    return asyncio.run(converse())


@pytest.mark.parametrize("folder", ["short", "long" * 50])
def test_pause_and_resume_act_before_they_answer_and_outlast_a_restart(tmp_path, folder):
    (state_dir := tmp_path / folder).mkdir()
    assert ask_once(state_dir, PAUSE) == (
        ControlReply(member="ws", unavailable="paused by its owner"),
        "evict",
    )
    assert first_action(state_dir) == "evict"
    assert ask_once(state_dir, RESUME) == (ControlReply(member="ws"), "run")
    assert first_action(state_dir) == "run"


def test_each_pause_is_kept_apart_across_restarts_and_a_plain_resume_ends_them_all(tmp_path):
    def after(verb: str, *devices: str, seconds: float | None = None) -> tuple[float, dict[str, float]]:
        assert not ask_once(tmp_path, ControlRequest(verb=verb, devices=devices, seconds=seconds))[0].error
        return PauseFile(tmp_path).remaining()

    assert after("pause", "0") == (0, {"cuda:0": math.inf})
    assert first_action(tmp_path) == "run"
    hour = pytest.approx(3600, abs=150)
    assert after("pause", "ws:cuda:1", seconds=3600) == (0, {"cuda:0": math.inf, "cuda:1": hour})
    assert after("pause") == (math.inf, {"cuda:0": math.inf, "cuda:1": hour})
    assert after("resume", "cuda:0") == (math.inf, {"cuda:1": hour})
    assert after("resume") == (0, {})


def test_one_unknown_device_pauses_none(tmp_path):
    answer, action = ask_once(tmp_path, ControlRequest(verb="pause", devices=["0", "2"]))
    assert (answer.error, action) == ("ws has no device '2'; it has cuda:0, cuda:1", "run")
    assert PauseFile(tmp_path).remaining() == (0, {})


@pytest.mark.parametrize(("ago", "left"), [(600, 3000), (7200, 0), (-30 * 86400, 3600)])
def test_a_timed_pause_runs_on_while_the_daemon_is_down_and_never_grows(tmp_path, ago, left):
    (tmp_path / "pause.json").write_text(json.dumps({"v": 1, "since": time.time() - ago, "seconds": 3600}))
    assert math.isclose(PauseFile(tmp_path).remaining()[0], left, abs_tol=150)


@pytest.mark.parametrize("content", ["", "[]", '{"v": 2, "since": 0, "seconds": 1}'])
def test_a_pause_that_cannot_be_understood_holds_until_resumed(tmp_path, content):
    (tmp_path / "pause.json").write_text(content)
    assert first_action(tmp_path) == "evict"
    assert ask_once(tmp_path, RESUME)[1] == first_action(tmp_path) == "run"


def test_a_pause_that_cannot_be_stored_holds_and_says_so(tmp_path):
    (tmp_path / "pause.new").mkdir()
    answer, action = ask_once(tmp_path, PAUSE)
    assert action == "evict"
    assert "a restart will undo it" in answer.error


@pytest.mark.parametrize(
    "line", [b"pause", b"[]", b'{"verb": "stop"}', b'{"verb": "pause", "seconds": -1}', b"x" * 5000]
)
def test_a_bad_request_gets_an_error_and_changes_nothing(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)

    async def converse() -> None:
        async with watching(tmp_path) as actions:
            reader, writer = await asyncio.open_unix_connection("control.sock")
            with contextlib.closing(writer):
                writer.write(line + b"\n")
                assert json.loads(await reader.readline())["error"]
            assert set(actions) == {"run"}

    asyncio.run(converse())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")
def test_any_local_user_can_pause_but_not_the_one_that_items_run_as(tmp_path, monkeypatch):
    (shared := tmp_path / "run").mkdir(mode=0o755)
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(shared))
    # By a relative name, since pytest's folders above this one are closed to other users.
    monkeypatch.chdir(shared)

    async def pause_as(uid: int) -> ControlReply:
        connection = socket.socket(socket.AF_UNIX)
        os.seteuid(uid)
        try:
            connection.connect("control.sock")
        finally:
            os.seteuid(0)
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        with contextlib.closing(writer):
            writer.write(b'{"verb": "pause"}\n')
            return ControlReply.model_validate_json(await reader.readline())

    async def converse() -> None:
        async with watching(tmp_path, shared / "control.sock", run={"user": "nobody"}) as actions:
            assert stat.S_IMODE((tmp_path / "control.sock").stat().st_mode) == 0o600
            assert "items run under this account" in (await pause_as(pwd.getpwnam("nobody").pw_uid)).error
            assert actions[-1] == "run"
            assert (await pause_as(12345)).error is None
            assert actions[-1] == "evict"

    asyncio.run(converse())
