"""Finds the files that are not in a job's `send`: those of `send_each`, and those of an earlier stage."""

import asyncio
from functools import partial
from typing import Any

from cachetools import LRUCache

from meshd.bus.link import BusError
from meshd.member.core.events import Run
from meshd.member.scratch.sent_files import ContentCache, Source, StoredContent, collected
from meshd.member.scratch.transfers import JobTransfers
from meshd_protocol import codec, limits
from meshd_protocol.answers import FilesPage, ItemFiles, cursor_text
from meshd_protocol.errors import ErrorCode, invalid
from meshd_protocol.files import OwnFiles
from meshd_protocol.models import validate
from meshd_protocol.ranges import NOTHING, Ranges

_CACHED_LISTS = 8


class OwnFilesCache:
    """The `send_each` lists of the latest jobs, which all of a member's slots share."""

    def __init__(self, contents: ContentCache) -> None:
        self._contents = contents
        self._lists = LRUCache[str | None, OwnFiles](_CACHED_LISTS)

    async def get(self, content: StoredContent) -> OwnFiles:
        if (listed := self._lists.get(content.sha256)) is None:
            with await self._contents.open(content) as file:
                listed = await asyncio.to_thread(lambda: validate(OwnFiles, codec.load(file.read())))
            self._lists[content.sha256] = listed
        return listed


async def of_earlier_stage(run: Run, transfers: JobTransfers) -> list[Source]:
    """What the run's items left there. For `gather` it is what all did, each in a subfolder."""
    assert run.grant.earlier_stage is not None
    job, token = run.grant.earlier_stage
    others = NOTHING if run.job.gather else Ranges.span(0, limits.ITEMS) - run.grant.lease.items
    request, found = {"job": job, "cursor": cursor_text(others)}, list[ItemFiles]()
    while True:
        page = validate(FilesPage, await transfers.repeated(partial(_ask_for_files, transfers, request)))
        if page.token != token:
            raise invalid(f"job {job} is gone, and its id is another job's")
        found += page.items
        request["cursor"] = page.cursor
        if not page.more:
            break
    return [
        Source(
            f"the files of item {each.index} of job {job}",
            collected(each.token, each.files, transfers),
            (str(each.index),) if run.job.gather else (),
        )
        for each in sorted(found, key=lambda each: each.index)
    ]


async def _ask_for_files(transfers: JobTransfers, request: dict[str, Any]) -> object:
    store = transfers.store
    answer = codec.unpack(await store.link.request(store.subjects.api("files"), codec.pack(request)))
    if failure := answer.get("error"):
        raise (
            BusError(failure["message"])
            if failure["code"] == ErrorCode.UNAVAILABLE
            else invalid(failure["message"])
        )
    return answer
