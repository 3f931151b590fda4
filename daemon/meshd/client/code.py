"""Finds the scripts and modules that an ad-hoc job will run from the members' own disks.

Their fingerprints go with the job, so that a member with another version is rejected. The search reads
names and `import` statements, and runs nothing.
"""

import ast
import os
import re
import stat
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from meshd.runner.code_copies import fingerprint
from meshd_protocol import limits
from meshd_protocol.answers import JobCode
from meshd_protocol.job import JobDocument
from meshd_protocol.models import Argv, FunctionName, WireModel, validate

SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".R", ".r", ".jl", ".js", ".pl", ".rb")
# What is installed differs between machines, and rightly so.
_SYSTEM = re.compile(r"/(usr|s?bin|lib|lib64|etc|nix|snap|System|Library)/")
_PACKAGES = ("/site-packages/", "/dist-packages/", "/node_modules/")
_WORD = re.compile(r"""[^\s"'`;|&<>()=]+""")
_MODULE_OPTION = re.compile(r"(?:^|\s)-[a-zA-Z]*m\s+([\w.]+)")
_MAX_SCRIPT_BYTES = limits.MIB


class _SourceFile(NamedTuple):
    fingerprint: tuple[int, int]
    # Of a Python file, what it imports, with a dot in front for each level. Of another script, its text.
    modules: list[str]
    text: str


def code_of(job: JobDocument, sent: Sequence[str]) -> list[dict[str, Any]]:
    """The `code` field for a job. `sent` are the paths that travel with it."""
    search = _CodeSearch(job.cwd, job.env, sent, in_scratch=bool(sent) or job.in_scratch)
    search.add_program(job.function, job.command)
    return search.folders()


def code_of_retry(earlier: JobCode, changes: dict[str, Any], sent: Sequence[str]) -> list[dict[str, Any]]:
    """The `code` field for a retry: the files as they are now, since the usual cure is to edit one."""
    # On a machine that does not have them, the earlier fingerprints are kept.
    program = validate(_ProgramChanges, changes)
    cwd, in_scratch = program.cwd or earlier.cwd, bool(sent) or earlier.in_scratch
    search = _CodeSearch(cwd, program.env, sent, in_scratch=in_scratch)
    if program.function or program.command:
        search.add_program(program.function, program.command)
        return search.folders()
    for folder in earlier.code:
        for name in folder.files:
            search.add_file(os.path.join(folder.path, name), [folder.path, *search.roots])
    return search.folders() or ([] if sent else [folder.model_dump() for folder in earlier.code])


class _ProgramChanges(WireModel):
    function: FunctionName | None = None
    command: Argv | None = None
    cwd: str | None = None
    env: dict[str, str | None] = {}


class _CodeSearch:
    """Searches breadth first from a command or function, through the scripts and modules that it names."""

    def __init__(
        self, cwd: str | None, env: Mapping[str, str | None], sent: Sequence[str], *, in_scratch: bool
    ) -> None:
        # In a scratch folder, a relative name means a file that was sent.
        self._cwd = None if in_scratch else cwd
        named = filter(None, (env.get("PYTHONPATH") or "").split(os.pathsep))
        self._python_path = [path for each in named if (path := self._absolute(each))]
        # Where a function is imported from.
        self.roots = [*filter(None, [cwd]), *self._python_path]
        self._sent = tuple(os.path.join(each, "") for each in sent)
        self._seen: set[str] = set()
        self._pending: list[tuple[str, list[str]]] = []

    def add_program(self, function: str | None, command: Sequence[str] | None) -> None:
        if function:
            self._add_module(function.partition(":")[0], self.roots)
        elif command:
            self._add_command(command)

    def _add_command(self, argv: Sequence[str]) -> None:
        program = self._absolute(argv[0]) if "/" in argv[0] else None
        if program and self._cwd and program.startswith(os.path.join(self._cwd, "")):
            self._add_script(program)
        for argument in argv:
            self._scan_word(argument)
        self._scan_text(" ".join(argv))

    def _add_module(self, name: str, roots: list[str]) -> None:
        """Adds a module and the packages above it, from the first root that has its top package."""
        parts = name.split(".")
        for root in roots:
            top = os.path.join(root, parts[0])
            if os.path.isfile(top + ".py") or os.path.isdir(top):
                self._add_package(root, parts, roots)
                return

    def add_file(self, path: str, roots: list[str]) -> None:
        installed = _SYSTEM.match(path) or any(each in path for each in _PACKAGES)
        if path not in self._seen and not installed:
            self._seen.add(path)
            self._pending.append((path, roots))

    def folders(self) -> list[dict[str, Any]]:
        """Runs the search, and returns the fingerprints of the files that are not sent, by folder."""
        folders: dict[str, dict[str, Any]] = {}
        count = 0
        # The list grows meanwhile, so the nearest files come first.
        for path, roots in self._pending:
            above, name = os.path.split(path)
            try:
                status = os.stat(path)
                if not stat.S_ISREG(status.st_mode):
                    continue
                source = _read(path, status.st_ctime_ns, status.st_size)
                inode = os.stat(above).st_ino
            except (OSError, ValueError):
                continue
            if not os.path.join(os.path.realpath(path), "").startswith(self._sent):
                folder = folders.setdefault(above, {"path": above, "inode": inode, "changed": 0, "files": {}})
                folder["changed"] = max(folder["changed"], status.st_ctime_ns)
                folder["files"][name] = source.fingerprint
                if (count := count + 1) == limits.CODE_FILES:
                    break
            self._add_dependencies(source, above, roots)
        return list(folders.values())

    def _add_dependencies(self, source: _SourceFile, folder: str, roots: list[str]) -> None:
        self._scan_text(source.text)
        for name in source.modules:
            if level := len(name) - len(name.lstrip(".")):
                package = os.path.normpath(os.path.join(folder, *[".."] * (level - 1)))
                self._add_package(package, name[level:].split("."), roots)
            else:
                self._add_module(name, roots)

    def _add_package(self, folder: str, parts: list[str], roots: list[str]) -> None:
        for part in parts:
            folder = os.path.join(folder, part)
            self.add_file(folder + ".py", roots)
            self.add_file(os.path.join(folder, "__init__.py"), roots)

    def _scan_text(self, text: str) -> None:
        for word in _WORD.findall(text):
            self._scan_word(word)
        for name in _MODULE_OPTION.findall(text):
            self._add_module(f"{name}.__main__", [*filter(None, [self._cwd]), *self._python_path])

    def _scan_word(self, word: str) -> None:
        if word.endswith(SCRIPT_SUFFIXES) and (path := self._absolute(word)):
            self._add_script(path)

    def _add_script(self, path: str) -> None:
        environment = os.path.dirname(os.path.dirname(path))
        signs = (os.path.join(environment, name) for name in ("pyvenv.cfg", "conda-meta"))
        if os.path.basename(os.path.dirname(path)) != "bin" or not any(map(os.path.exists, signs)):
            self.add_file(path, [os.path.dirname(path), *self._python_path])

    def _absolute(self, name: str) -> str | None:
        if "\0" in name or not (self._cwd or os.path.isabs(name)):
            return None
        return os.path.normpath(os.path.join(self._cwd or "", name))


@lru_cache(maxsize=2 * limits.CODE_FILES)
def _read(path: str, _changed: int, size: int) -> _SourceFile:
    """Fingerprints and scans a file. `_changed` only keys the cache."""
    with open(path, "rb") as file:
        source = file.read(_MAX_SCRIPT_BYTES) if size <= _MAX_SCRIPT_BYTES else b""
    first_line = source.partition(b"\n")[0] if source.startswith(b"#!") else b""
    if path.endswith(".py") or b"python" in first_line:
        return _SourceFile(fingerprint(path), list(_imports(source)), "")
    is_script = first_line or path.endswith(SCRIPT_SUFFIXES)
    return _SourceFile(fingerprint(path), [], os.fsdecode(source) if is_script else "")


def _imports(source: bytes) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (package + each.name for each in node.names)
