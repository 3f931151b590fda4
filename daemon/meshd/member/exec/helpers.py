"""Runs a program that prepares for a lease: under the guard, and under an item's account."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Callable
from typing import Any

from meshd.guard.account import Account
from meshd.member.exec.guard_link import GuardLink
from meshd.member.exec.runners import memory_file
from meshd_protocol.errors import invalid

_PROGRESS_SECONDS = 0.5
_MAX_ANSWER_BYTES = 1 << 20


async def run_helper(
    guard: GuardLink,
    argv: list[str],
    env: dict[str, str],
    account: Account | None,
    request: dict[str, Any],
    on_progress: Callable[[int], None] = lambda _: None,
) -> str:
    """Returns the `path` of its answer, or raises its `error`. It is killed if the caller is cancelled.

    Its arguments are the descriptors of two files: the request in JSON, and one for the answer. Its stdout
    is a file too, whose length it sets to the number of bytes that it has done.
    """
    with memory_file() as asked, memory_file() as answered, memory_file() as done:
        asked.write(json.dumps(request).encode())
        asked.seek(0)
        descriptors = [os.dup(each.fileno()) for each in (asked, answered, done)] + [
            os.open(os.devnull, os.O_WRONLY)
        ]
        helper, exited = guard.spawn(argv, env, account, descriptors)
        try:
            counted = 0
            while not (await asyncio.wait([exited], timeout=_PROGRESS_SECONDS))[0]:
                on_progress((length := os.fstat(done.fileno()).st_size) - counted)
                counted = length
        finally:
            guard.send("signal", id=helper, signal=signal.SIGKILL, runner=True)
        answered.seek(0)
        ended = exited.result()
        answer = {"error": ended.error or f"the program that prepares for it ended with {ended.code}"}
        with contextlib.suppress(ValueError):
            answer = json.loads(answered.read(_MAX_ANSWER_BYTES))
    if "path" not in answer:
        raise invalid(str(answer.get("error")))
    return str(answer["path"])
