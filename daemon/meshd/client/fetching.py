"""Writes the files that items collected to `<folder>/<index>/`."""

import asyncio
import io
import os
import tempfile
from collections.abc import Iterator
from itertools import islice

from meshd.client.job_link import JobLink
from meshd.client.pages import Page
from meshd.files import archive
from meshd.files.tree import Tree, explained
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.files import Collected
from meshd_protocol.models import validate

Folder = str | os.PathLike[str]
_AT_A_TIME = 8


def prepare(folder: Folder) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise invalid(f"{os.fspath(folder)}: it is a file, not a folder") from None
    except OSError as error:
        raise invalid(f"{os.fspath(folder)}: {error.strerror}") from None


async def save(job: JobLink, page: Page, folder: Folder, *, failed: bool) -> int:
    """Returns the number of files. They are those of the items that succeeded, or else of the `failed`."""

    async def save_item(index: int, files: Collected) -> int:
        # Next to its destination: the system's temporary folder is often held in memory.
        with tempfile.TemporaryFile(dir=folder) as spool:
            for chunk in range(files.chunks):
                await asyncio.to_thread(spool.write, await job.download(files.object, chunk))
            spool.flush()
            os.lseek(spool.fileno(), 0, os.SEEK_SET)
            with archive.ArchiveFile(io.FileIO(spool.fileno(), closefd=False)) as whole:
                await asyncio.to_thread(_unpack, whole, os.fspath(folder), index)
        for why in files.skipped:
            job.connection.notify(f"not collected from item {index}: {why}")
        return files.count

    prepare(folder)
    count, items = 0, _collected(page, failed=failed)
    while some := list(islice(items, _AT_A_TIME)):
        for outcome in await asyncio.gather(*(save_item(*each) for each in some), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            count += outcome
    return count


def _collected(page: Page, *, failed: bool) -> Iterator[tuple[int, Collected]]:
    for stretch in page.stretches:
        for record in stretch.records() if stretch.source.batch.files_size else ():
            if "files" in record and record["ok"] != failed:
                yield record["index"], validate(Collected, record["files"])


def _unpack(file: archive.ArchiveFile, folder: str, index: int) -> None:
    try:
        with Tree.at(folder) as tree:
            for _ in archive.unpack(file, tree, links=False, under=(str(index),)):
                pass
    except OSError as error:
        raise invalid(
            f"the files of item {index} cannot be written to {folder}: {explained(error)}"
        ) from None
    except MeshdError as error:
        raise MeshdError(ErrorCode.RESULTS_LOST, f"the files of item {index} are damaged: {error}") from None
