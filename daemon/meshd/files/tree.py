"""File operations confined to one folder: each step is taken from a descriptor, and follows no link."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import IO, BinaryIO

from meshd_protocol.limits import KIB

Parts = tuple[str, ...]
COPY_BYTES = 64 * KIB
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class Tree:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    @contextlib.contextmanager
    def at(cls, path: str) -> Iterator["Tree"]:
        """Open a folder. `path` itself is trusted, and may be a link."""
        descriptor = os.open(path, _FOLDER)
        try:
            yield cls(descriptor)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def below(self, parts: Parts, *, make: bool = False) -> Iterator["Tree"]:
        descriptor = os.dup(self.descriptor)
        try:
            for depth, name in enumerate(parts, 1):
                if make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=descriptor)
                try:
                    inner = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=descriptor)
                except OSError as error:
                    if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                        raise
                    where = "/".join(parts[:depth])
                    raise OSError(error.errno, "a link or a file is where a folder belongs", where) from None
                os.close(descriptor)
                descriptor = inner
            yield Tree(descriptor)
        finally:
            os.close(descriptor)

    def reclaimed(self, name: str) -> contextlib.AbstractContextManager["Tree"]:
        """Open a subfolder, even if an item has locked it, removed it or put a link in its place."""
        with contextlib.suppress(FileNotFoundError):
            if not self.is_folder(name):
                self.remove(name)
            self.unlock(name)
        return self.below((name,), make=True)

    def read(self, parts: Parts) -> BinaryIO:
        with self.below(parts[:-1]) as folder:
            # Opening a pipe would otherwise wait for a writer.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            return open(os.open(parts[-1], flags, dir_fd=folder.descriptor), "rb")

    def write(self, parts: Parts, source: IO[bytes], *, executable: bool, private: bool = False) -> None:
        """Write a file atomically. Whatever had the name is replaced, never written through."""
        with self.below(parts[:-1], make=True) as folder:
            at, temporary = folder.descriptor, _temporary_name()
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            mode = (0o777 if executable else 0o666) & (0o700 if private else 0o777)
            try:
                with open(os.open(temporary, flags, mode, dir_fd=at), "wb") as file:
                    shutil.copyfileobj(source, file, COPY_BYTES)
                os.rename(temporary, parts[-1], src_dir_fd=at, dst_dir_fd=at)
            except BaseException as error:
                with contextlib.suppress(OSError):
                    os.unlink(temporary, dir_fd=at)
                if isinstance(error, OSError):
                    raise OSError(error.errno, error.strerror, "/".join(parts)) from None
                raise

    def link(self, parts: Parts, target: Parts) -> None:
        """Make a link that climbs real folders and then only descends, so no chain can leave the tree."""
        with self.below(parts[:-1], make=True) as folder:
            text = os.path.relpath("/" + "/".join(target), "/" + "/".join(parts[:-1]))
            os.symlink(text, parts[-1], dir_fd=folder.descriptor)

    def names(self) -> list[str]:
        return os.listdir(self.descriptor)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(name, dir_fd=self.descriptor)

    def unlock(self, name: str) -> None:
        """Give a folder back the permissions that an item took from it."""
        status = self.status(name)
        if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o700 != 0o700:
            os.chmod(name, 0o700, dir_fd=self.descriptor)

    def remove(self, name: str) -> None:
        if not self.is_folder(name):
            os.unlink(name, dir_fd=self.descriptor)
            return
        self.unlock(name)
        with self.below((name,)) as top:
            top.empty()
        os.rmdir(name, dir_fd=self.descriptor)

    def empty(self) -> None:
        """Remove all that is here. Subfolders are first moved up, so no depth exhausts the stack or fds."""
        pending = self.names()
        while pending:
            name = pending.pop()
            if not self.is_folder(name):
                os.unlink(name, dir_fd=self.descriptor)
                continue
            self.unlock(name)
            with self.below((name,)) as inner:
                for each in inner.names():
                    if inner.is_folder(each):
                        inner.unlock(each)
                        pending.append(_temporary_name())
                        os.rename(each, pending[-1], src_dir_fd=inner.descriptor, dst_dir_fd=self.descriptor)
                    else:
                        os.unlink(each, dir_fd=inner.descriptor)
            os.rmdir(name, dir_fd=self.descriptor)

    def is_folder(self, name: str) -> bool:
        return stat.S_ISDIR(self.status(name).st_mode)


def explained(error: OSError) -> str:
    why = error.strerror or str(error)
    return f"{os.fsdecode(error.filename)}: {why}" if isinstance(error.filename, str | bytes) else why


def _temporary_name() -> str:
    return f".meshd-{secrets.token_hex(8)}"
