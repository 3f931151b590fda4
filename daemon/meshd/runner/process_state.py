"""Puts the process back as the set-up left it, so that one call's changes do not reach the next.

That is its folder, umask, environment, alarm and standard streams. Files that stay open are flushed, so
what a successful call wrote outlasts a runner that is killed later.

A check takes several system calls, which is more than a trivial call costs. So an audit hook and a few
wrapped functions say when one is due.
"""

from __future__ import annotations

import gc
import io
import os
import signal
import stat
import sys
from _weakref import ref
from contextlib import suppress

from .channel import emit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .code_copies import SourceTracker

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_FILES = frozenset((io.TextIOWrapper, *_BUFFERS))
_STREAMS = ("stdin", "stdout", "stderr")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MAY_MAKE_FILES = {"os.mkdir", "os.rename", "os.link", "os.symlink", "sqlite3.connect"}
_MAY_MAKE_FILES |= {"os.system", "os.fork", "os.posix_spawn", "subprocess.Popen"}
_AUDITED = _MAY_MAKE_FILES | {"open", "os.chdir", "os.putenv", "os.unsetenv", "os.listdir", "os.scandir"}
_UNAUDITED = {os: ("close", "closerange", "dup2", "umask"), signal: ("alarm", "setitimer")}


class _ReopenableStream(io.FileIO):
    """A standard stream that a call can close for itself alone. `closings` is filled when one does."""

    def __init__(self, descriptor: int, mode: str, closings: list[bool]) -> None:
        super().__init__(descriptor, mode, closefd=False)
        self._closings = closings
        self._shut = False

    @property
    def closed(self) -> bool:
        return self._shut

    def close(self) -> None:
        self._shut, self._closings[:] = True, (True,)

    def reopen(self) -> None:
        self._shut = False


class _MarkingStream(_ReopenableStream):
    def __init__(self, descriptor: int, closings: list[bool], offset: Callable[[], int]) -> None:
        super().__init__(descriptor, "wb", closings)
        self._offset = offset
        self._pipe = os.fstat(descriptor)

    def write(self, data: Any, /) -> int:
        descriptor = self.fileno()
        if not os.path.samestat(os.fstat(descriptor), self._pipe):
            # The program has pointed it at a file of its own, where marks do not belong.
            return super().write(data)
        data = bytes(data)
        emit(descriptor, self._offset(), data)
        return len(data)


def replace_streams(offset: Callable[[], int], closings: list[bool]) -> None:
    """Installs marking standard streams. They are unbuffered, or an unended line would go to a later item."""
    for descriptor, name in enumerate(_STREAMS):
        usual = getattr(sys, name)
        raw = (
            _MarkingStream(descriptor, closings, offset)
            if descriptor
            else _ReopenableStream(0, "rb", closings)
        )
        stream = io.TextIOWrapper(raw, usual.encoding, usual.errors, write_through=True)
        # Under both names, so that a program can wrap its `buffer` anew without that being closed.
        vars(sys).update({name: stream, f"__{name}__": stream})
        vars(stream)["mode"] = usual.mode


class OpenFiles:
    """Finds the files that a program keeps open for writing, and flushes Python's buffers of them."""

    def __init__(self) -> None:
        self._files: list[Callable[[], Any]] = []
        # The descriptors and inodes that the last search accounted for.
        self._searched: set[tuple[int, int]] = set()

    def __bool__(self) -> bool:
        return bool(self._files)

    def find(self) -> None:
        """Call it after a file was opened. The heap is searched only if one is still open."""
        self._drop_closed()
        present = set(_writable_descriptors())
        if present - self._searched:
            descriptors = {descriptor for descriptor, _ in present}
            files = (each for each in gc.get_objects() if type(each) in _FILES)
            self._files = [ref(each) for each in files if _descriptor_of(each) in descriptors]
        self._searched = present

    def flush(self) -> bool:
        """Returns whether there are any."""
        self._drop_closed()
        for each in self._files:
            # Another thread may have closed it just now.
            with suppress(ValueError, AttributeError):
                each().flush()
        return bool(self._files)

    def _drop_closed(self) -> None:
        files = [each for each in self._files if _descriptor_of(each()) is not None]
        if len(files) < len(self._files):
            # The same file may be open again under the same descriptor.
            self._files, self._searched = files, set()


def _descriptor_of(file: Any) -> int | None:
    """None once it is closed, and for text on top of a compressor, whose bytes a flush would change."""
    with suppress(ValueError, OSError):
        buffer = getattr(file, "buffer", file)
        if type(buffer) in _BUFFERS and type(buffer.raw) is io.FileIO:
            return int(buffer.fileno())
    return None


def _writable_descriptors() -> Iterator[tuple[int, int]]:
    import fcntl

    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
                yield descriptor, status.st_ino


class _FlaggingWrapper:
    """Wraps a built-in so that a call fills `due`. A function would bind itself as a class's attribute."""

    def __init__(self, module: Any, name: str, due: list[bool]) -> None:
        self.__wrapped__, self._due = getattr(module, name), due
        self.__module__, self.__name__ = module.__name__, name

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._due[:] = (True,)
        return self.__wrapped__(*args, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


class ProcessState:
    def __init__(self, due: list[bool], sources: SourceTracker) -> None:
        """Make it before the program is imported. It fills `due` when `restore` has to be called."""
        # Whether a file may have been made or changed. The caller clears it.
        self.wrote = False
        self._due = due
        self._sources = sources
        self._pid = os.getpid()
        self._files = OpenFiles()
        self._opened = False
        self._environment: dict[bytes, bytes] = {}
        self._changed_variables: set[bytes] = set()
        self._dup2, self._umask, self._setitimer = os.dup2, os.umask, signal.setitimer
        for module, names in _UNAUDITED.items():
            for name in names:
                setattr(module, name, _FlaggingWrapper(module, name, due))
        sys.addaudithook(_hook(self._audit))

    def save(self) -> None:
        """Records the state to restore. Call it once, after the set-up."""
        self._folder = os.getcwd()
        self._mask = self._umask(0o077)
        self._umask(self._mask)
        self._environment = dict(os.environb)
        self._changed_variables.clear()
        self._streams = {name: getattr(sys, name) for name in _STREAMS}
        self._has_timer = any(signal.getitimer(signal.ITIMER_REAL))
        self._descriptors = {}
        for descriptor in range(3):
            with suppress(OSError):
                self._descriptors[descriptor] = os.dup(descriptor)

    def set_variable(self, name: str, value: str) -> None:
        """Sets an environment variable for every call from now on."""
        os.environ[name] = value
        self._environment[os.fsencode(name)] = os.fsencode(value)

    def exit_if_forked(self, error: BaseException | None) -> None:
        """Ends a forked child that has left the call. It must not go on as a second runner."""
        if os.getpid() != self._pid:
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))

    def flush(self) -> None:
        """Flushes the call's streams and open files. Raises `OSError` if they cannot be written."""
        for name, saved in self._streams.items():
            if name != "stdin" and (stream := getattr(sys, name, saved)) is not saved:
                with suppress(Exception):
                    stream.flush()
        if self._opened:
            self._opened = False
            self._files.find()
        self.wrote |= self._files.flush()

    def restore(self) -> bool:
        """Restores the saved state. Returns False if it cannot, and the next call needs a new runner."""
        for descriptor, saved in self._descriptors.items():
            # If this fails, the call has closed the runner's own descriptors, and dies of it.
            self._dup2(saved, descriptor)
        self._umask(self._mask)
        if not self._has_timer:
            self._setitimer(signal.ITIMER_REAL, 0)
        self._restore_variables()
        whole = self._restore_streams() and self._restore_folder()
        self._due[:] = (True,) if self._files else ()
        return whole

    def _restore_variables(self) -> None:
        for name in list(self._changed_variables):
            if name in self._environment:
                os.environb[name] = self._environment[name]
            else:
                os.environb.pop(name, None)
                os.unsetenv(name)
        self._changed_variables.clear()

    def _restore_streams(self) -> bool:
        # First, since dropping a call's own wrapper closes what it wraps.
        vars(sys).update(self._streams)
        try:
            for stream in self._streams.values():
                if getattr(stream, "closed", False):
                    stream.buffer.reopen()
        except (AttributeError, ValueError):
            return False
        return True

    def _restore_folder(self) -> bool:
        with suppress(OSError):
            if os.getcwd() == self._folder:
                return True
        with suppress(OSError):
            os.chdir(self._folder)
            return True
        return False

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = args
            if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                self._sources.opened(path)
            if not flags & _WRITING and not isinstance(path, int):
                return
            self._opened = self.wrote = True
        elif event in ("os.listdir", "os.scandir"):
            # Python lists the folders on its path all the time, and keeps track of them by itself.
            if not _caller().startswith(("importlib", "_frozen_importlib", __package__ or "")):
                self._sources.opened(args[0] or ".")
            return
        elif event in ("os.putenv", "os.unsetenv"):
            self._variable_set(*args)
        elif event in _MAY_MAKE_FILES:
            self.wrote = True
            if event == "sqlite3.connect":
                self._sources.opened(args[0])
        self._due[:] = (True,)

    def _variable_set(self, name: bytes, value: bytes | None = None) -> None:
        """Notes a changed variable. One set during an import lasts, since no later call imports again."""
        if not _importing():
            self._changed_variables.add(name)
        elif value is None:
            self._environment.pop(name, None)
        else:
            self._environment[name] = value


def _hook(audit: Callable[[str, tuple[Any, ...]], None]) -> Callable[[str, tuple[Any, ...]], None]:
    """Makes the audit hook. It runs for every event, `id()` among them, so it does as little as it can."""
    audited = _AUDITED

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in audited:
            audit(event, args)

    return hook


def _caller() -> str:
    """The module whose call is being audited."""
    with suppress(ValueError):
        return str(sys._getframe(3).f_globals.get("__name__"))  # noqa: SLF001
    return ""


def _importing() -> bool:
    frame = sys._getframe().f_back  # noqa: SLF001
    while frame and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None
