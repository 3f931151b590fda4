"""Keeps an idle daemon asleep for as long as it can."""

import asyncio


async def next_multiple_of(seconds: float) -> None:
    """Sleeps for about that long. Chores that pace themselves so share one waking of an idle daemon."""
    await asyncio.sleep(1.5 * seconds - (asyncio.get_running_loop().time() + seconds / 2) % seconds)
