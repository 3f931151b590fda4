"""Reads a job's items back from the fleet."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from meshd.client.bundle import MAX_ITEMS_WITH_FILES, Item, first_items
from meshd.client.connection import JobProxy
from meshd_protocol.answers import InputsPage
from meshd_protocol.models import validate


async def item_pages(job: JobProxy, *, unsuccessful: bool = False) -> AsyncGenerator[list[Item], None]:
    after: int | None = 0
    while after is not None:
        page = validate(InputsPage, await job.call("inputs", after=after, unsuccessful=unsuccessful))
        after = page.next
        yield page.items


async def items_for_files(job: JobProxy, *, unsuccessful: bool = False) -> list[Item]:
    items: list[Item] = []
    async with aclosing(item_pages(job, unsuccessful=unsuccessful)) as pages:
        async for page in pages:
            if len(items := items + page) > MAX_ITEMS_WITH_FILES:
                break
    return first_items(items)
