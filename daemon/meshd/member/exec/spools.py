"""Holds the beginning of a command's long output on disk, until the command has ended."""

import asyncio
import codecs
import errno
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from meshd.files.tree import explained
from meshd_protocol.limits import GIB
from meshd_protocol.results import CHUNK_BYTES

# An endless output stops short of filling the disk: at this share of it, or this much.
_FREE_SHARE, _FREE_BYTES = 0.02, 2 * GIB


class Spool:
    """One stream of one item, in a file that has no name and so cannot outlast the daemon."""

    def __init__(self, folder: Path) -> None:
        self.size = 0
        # Why some of it was dropped.
        self.error: str | None = None
        self._folder = folder
        self._file: BinaryIO | None = None
        self._decoder: codecs.IncrementalDecoder | None = codecs.getincrementaldecoder("utf-8")()

    async def add(self, data: bytes) -> None:
        if self.error is None:
            try:
                await asyncio.to_thread(self._write, data)
            except OSError as error:
                self.error = explained(error)
                self.close()

    def is_text(self, end: bytes) -> bool:
        """Whether the whole stream is UTF-8. Call it once, with the rest of the stream."""
        self._check_text(end, final=True)
        return self._decoder is not None

    async def pieces(self) -> AsyncIterator[bytes]:
        assert self._file is not None
        for offset in range(0, self.size, CHUNK_BYTES):
            yield await asyncio.to_thread(os.pread, self._file.fileno(), CHUNK_BYTES, offset)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write(self, data: bytes) -> None:
        disk = shutil.disk_usage(self._folder)
        if disk.free < min(disk.total * _FREE_SHARE, _FREE_BYTES):
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]
        self.size += len(data)
        self._check_text(data, final=False)

    def _check_text(self, data: bytes, *, final: bool) -> None:
        try:
            if self._decoder:
                self._decoder.decode(data, final)
        except UnicodeDecodeError:
            self._decoder = None
