"""Answers the leader's `SizeRequest`s. A child reads each model, so numpy never enters the daemon."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Awaitable, Callable
from subprocess import PIPE
from typing import Literal

from meshd.bus.driver import Scope
from meshd.guard.account import Account
from meshd.serving.sizing import SizingInput, SizingResult
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Incarnation, Refusal, Sized, SizeRequest
from meshd_protocol.subjects import Subjects

_MAX_WAITING = 64
_PASSED_ON = (
    "HF_ENDPOINT",
    "HF_HUB_",
    "SSL_CERT_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "PYTHON",
    "LD_",
    "LANG",
    "LC_",
)
_TIMEOUT_SECONDS = 60


async def serve(
    scope: Scope,
    subjects: Subjects,
    me: Incarnation,
    hub: str | None,
    account_of: Callable[[str | None], Awaitable[Account | None]],
) -> None:
    waiting: dict[str, SizeRequest] = {}
    arrived = asyncio.Event()

    def take(request: SizeRequest) -> None:
        # The leader asks again until it has an answer, so a repeat or an overflow can be dropped.
        if len(waiting) < _MAX_WAITING:
            waiting.setdefault(request.token, request)
            arrived.set()

    scope.listen(subjects.member("size", me.name), SizeRequest, take)
    while await arrived.wait():
        arrived.clear()
        while request := next(iter(waiting.values()), None):
            try:
                result = await _size_in_child(request, hub, await account_of(request.person))
            except MeshdError as error:
                result = SizingResult(why=error.message)
            del waiting[request.token]
            scope.link.publish(subjects.member("sized", me.name), codec.encode(_answer(me, request, result)))


def child_variables(hub: str | None, account: Account | None) -> dict[str, str]:
    """For a process that reads a model under a person's account, and so gets none of the daemon's secrets."""
    own = {name: value for name, value in os.environ.items() if name.upper().startswith(_PASSED_ON)}
    own |= ({"HF_ENDPOINT": hub} if hub else {}) | (account.variables if account else {})
    # numpy would start a thread for each core, and nothing here multiplies.
    return own | {"OPENBLAS_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _answer(me: Incarnation, request: SizeRequest, result: SizingResult) -> Sized:
    kind: Literal["path", "start"] = "path" if result.absent else "start"
    job, token = request.job, request.token
    refusal = None if result.model else Refusal(job=job, token=token, kind=kind, why=result.why)
    return Sized(member=me, token=token, job=job, model=result.model, refusal=refusal)


async def _size_in_child(request: SizeRequest, hub: str | None, account: Account | None) -> SizingResult:
    model, env = request.model, child_variables(hub, account)
    try:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "meshd.serving.sizing", json.dumps(account and vars(account))),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=env,
        )
    except OSError as error:
        return SizingResult(why=f"cannot start a process to size {model.path}: {error.strerror}")
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            output, errors = await child.communicate(
                codec.encode(SizingInput(model=model, hub_token=request.hub_token))
            )
    except TimeoutError:
        return SizingResult(why=f"{model.path} could not be read in {_TIMEOUT_SECONDS} s", absent=True)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    if child.returncode:
        last = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
        return SizingResult(why=f"sizing {model.path} ended with status {child.returncode}: {last}")
    return codec.decode(SizingResult, output)
