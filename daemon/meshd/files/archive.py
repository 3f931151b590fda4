"""Packs and unpacks many files as one object: a plain tar, which any client can make and read.

The same files always give the same bytes. No owner goes in, and times only where they are asked for. Of a
mode, only whether the file can be run is kept, and whether it is private to its owner.
"""

import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import BinaryIO, NamedTuple

from meshd.files.listing import FileEntry, FileKind
from meshd.files.tree import COPY_BYTES, Parts, Tree
from meshd_protocol.errors import invalid, over_limit
from meshd_protocol.files import ARCHIVE_ENTRIES, PIECE_BYTES, parts_of

_GROUP_AND_OTHERS = 0o077
_TYPES = {FileKind.FILE: tarfile.REGTYPE, FileKind.FOLDER: tarfile.DIRTYPE, FileKind.LINK: tarfile.SYMTYPE}
# Content is read through a buffer, whose size depends on the version of Python.
_MAX_READ_BYTES = max(COPY_BYTES, io.DEFAULT_BUFFER_SIZE)


class ArchiveFile(io.BufferedReader):
    """A file that refuses long reads. tarfile reads content in steps, but a header whole, however long."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _MAX_READ_BYTES:
            raise tarfile.ReadError("a header is too long")
        return super().read(size)


class Unpacked(NamedTuple):
    parts: Parts
    is_file: bool = False
    # In nanoseconds, if the archive has it. It is left to the caller to set.
    mtime: int | None = None


def pack(
    entries: Iterable[FileEntry], open_file: Callable[[str], BinaryIO], *, times: bool = False
) -> Iterator[bytes]:
    """Yield a tar of the entries in pieces of `PIECE_BYTES`, and a shorter last one."""
    buffer = bytearray()
    for data in _tar_bytes(entries, open_file, times):
        buffer += data
        while len(buffer) >= PIECE_BYTES:
            yield bytes(buffer[:PIECE_BYTES])
            del buffer[:PIECE_BYTES]
    if buffer:
        yield bytes(buffer)


def unpack(
    file: ArchiveFile,
    tree: Tree,
    *,
    links: bool,
    under: Parts = (),
    wanted: Callable[[Parts], bool] = lambda _: True,
) -> Iterator[Unpacked]:
    """Extract a tar into `tree`, and yield each entry once it is there."""
    with tree.below(under, make=True):
        yield Unpacked(under)
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            for member in _members(archive):
                parts = (*under, *parts_of(member.name))
                if parts != under and wanted(parts):
                    _extract(archive, member, tree, parts, under if links else None)
                    yield Unpacked(parts, member.isreg(), _mtime_of(member))
    except (tarfile.TarError, ArithmeticError, RecursionError) as error:
        raise invalid(f"it is not a whole, uncompressed tar ({error})") from None
    except ValueError as error:
        raise invalid(str(error)) from None


def _mtime_of(member: tarfile.TarInfo) -> int | None:
    # A float has too few digits for nanoseconds.
    seconds = Decimal(member.pax_headers.get("mtime", member.mtime))
    return int(seconds.scaleb(9)) if 0 < seconds < 2**32 else None


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for _ in range(ARCHIVE_ENTRIES + 1):
        if (member := archive.next()) is None:
            return
        # tarfile would keep every header that it has read.
        archive.members.clear()  # type: ignore[attr-defined]
        yield member
    raise over_limit(f"it holds more than the limit of {ARCHIVE_ENTRIES:,} files and folders")


def _extract(
    archive: tarfile.TarFile, member: tarfile.TarInfo, tree: Tree, parts: Parts, links_under: Parts | None
) -> None:
    if member.isdir():
        with tree.below(parts, make=True):
            return
    if member.issym() and links_under is not None:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(member.name), member.linkname))
        if target.startswith("/") or target.partition("/")[0] == "..":
            raise ValueError(f"{member.name[:200]!r} is a link that leads outside its folder")
        tree.link(parts, (*links_under, *parts_of(target)))
    elif member.isreg() and not member.issparse() and (content := archive.extractfile(member)):
        executable, private = bool(member.mode & stat.S_IXUSR), not member.mode & _GROUP_AND_OTHERS
        tree.write(parts, content, executable=executable, private=private)
    else:
        raise ValueError(f"{member.name[:200]!r} is not a plain file or a folder")


def _tar_bytes(
    entries: Iterable[FileEntry], open_file: Callable[[str], BinaryIO], times: bool
) -> Iterator[bytes]:
    for entry in entries:
        if entry.kind is not FileKind.FILE:
            yield _header(entry, 0, 0o755)
            continue
        with open_file(entry.source) as file:
            status = os.fstat(file.fileno())
            mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            private = not status.st_mode & _GROUP_AND_OTHERS
            mtime = status.st_mtime_ns if times else 0
            yield _header(entry, status.st_size, mode & ~_GROUP_AND_OTHERS if private else mode, mtime)
            left = status.st_size
            while left:
                if not (data := file.read(min(left, PIECE_BYTES))):
                    raise invalid(f"{'/'.join(entry.parts)[:200]!r} changed while it was being read")
                left -= len(data)
                yield data
            yield bytes(-status.st_size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _header(entry: FileEntry, size: int, mode: int, mtime: int = 0) -> bytes:
    header = tarfile.TarInfo("/".join(entry.parts))
    header.type, header.size, header.mode = _TYPES[entry.kind], size, mode
    if mtime > 0:
        header.mtime, nanoseconds = divmod(mtime, 10**9)
        header.pax_headers = {"mtime": f"{header.mtime}.{nanoseconds:09}"} if nanoseconds else {}
    if entry.kind is FileKind.LINK:
        header.linkname = posixpath.relpath("/" + "/".join(entry.target), "/" + "/".join(entry.parts[:-1]))
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8")
