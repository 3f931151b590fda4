"""Requests that travel while the client does something else."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def begun(request: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Returns once the request has been sent."""
    task = asyncio.create_task(request)
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        task.cancel()
        raise
    return task


def give_up(task: asyncio.Task[Any] | None) -> None:
    if task and not task.cancel() and not task.cancelled():
        # A failure that nobody waits for any more would be logged with a traceback.
        task.exception()
