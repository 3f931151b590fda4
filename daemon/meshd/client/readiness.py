"""Waits for a service's replicas."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from meshd_protocol.answers import Endpoints

# How long ready replicas wait for one that does not come up.
_LAGGARD_SECONDS = 30


async def ready_urls(
    now: Endpoints, poll: Callable[[], Awaitable[Endpoints]], timeout: float | None
) -> list[str]:
    """Once some are ready and none is starting, or the job has ended."""
    none_ready_at = time.monotonic()
    try:
        async with asyncio.timeout(timeout):
            while not now.state.final:
                if not now.urls:
                    none_ready_at = time.monotonic()
                elif (
                    len(now.urls) == len(now.endpoints) or time.monotonic() > none_ready_at + _LAGGARD_SECONDS
                ):
                    break
                now = await poll()
    except TimeoutError:
        if not now.urls:
            because = f": {now.reason}" if now.reason else ""
            raise TimeoutError(f"no replica of job {now.job} is ready{because}") from None
    return now.urls
