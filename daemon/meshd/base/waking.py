"""Timer coalescing: periodic tasks wake together, so an idle daemon wakes less often."""

import asyncio


async def next_multiple_of(seconds: float) -> None:
    """Sleep for 0.5 to 1.5 times `seconds`, until the event loop's clock is a multiple of it."""
    await asyncio.sleep(1.5 * seconds - (asyncio.get_running_loop().time() + seconds / 2) % seconds)
