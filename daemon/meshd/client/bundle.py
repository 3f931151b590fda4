"""The files that go with one job. It uploads them, and gives the document fields that name them."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from meshd.client.connection import Connection
from meshd.client.sending import SentPaths, file_content
from meshd.client.upload import Blob, Content, hash_of, in_memory, upload, upload_blob
from meshd.files.listing import FileEntry, FileKind
from meshd.files.tree import explained
from meshd.runner import template
from meshd_protocol import codec, limits
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.files import SentFrom

T = TypeVar("T")
# An index and an input.
Item = tuple[int, Any]
MAX_ITEMS_WITH_FILES = 40_000
_UPLOADS_AT_ONCE = 4
_MANY_CONTENTS = 500
# The document travels with every lease, so a longer list of paths is not kept for a retry.
_MAX_ORIGIN_BYTES = 32 * limits.KIB
_NO_HASH = "0" * 64


class FileBundle:
    """A missing path is refused at once; `deliver` reads the contents."""

    def __init__(self, send: object, stdin: object = None, exclude: object = ()) -> None:
        self._stdin = _standard_input(stdin)
        # Entries that name content which has been uploaded already.
        self.references: list[Any] = []
        # What its pickles name, and the archive of the caller's modules.
        self.blobs: list[Blob] = []
        # The items that placeholders are filled for. Set it if `templates` has any.
        self.items: list[Item] = []
        # Where the contents arrive that the store lacked.
        self.uploaded: list[str] = []
        # Of two files for one place, the later one's counts.
        self._layers: list[SentPaths] = []
        self._exclude = list(map(str, _listed(exclude, "exclude: should be a list of globs, even of one")))
        for each in _listed(send, "send: should be a list of paths, even of one"):
            if isinstance(each, str | bytes | os.PathLike):
                self.add(os.fsdecode(each))
            else:
                self.references.append(each)

    @property
    def paths(self) -> list[str]:
        """The real paths of what all items get."""
        return [path for layer in self._layers for path in layer.sources.values()]

    @property
    def templates(self) -> list[str]:
        return [path for layer in self._layers for path in layer.templates]

    @property
    def sends(self) -> bool:
        return bool(self._layers or self.references)

    @property
    def placeholders(self) -> dict[str, Any]:
        """Fields for checking a document before anything has been hashed."""
        stdin = _NO_HASH if isinstance(self._stdin, Content) else self._stdin
        fields = {"stdin": stdin, "scratch": bool(self._layers), "send_each": self.templates and _NO_HASH}
        return {name: value for name, value in fields.items() if value}

    def add(self, path: str) -> None:
        self._layers = self._layers or [SentPaths(current_folder(), (), self._exclude)]
        self._layers[-1].add(path)

    def lay_over(self, earlier: list[SentFrom]) -> None:
        """Puts the paths of an earlier job under these. It raises if one of them is gone."""
        if not all(each.paths for each in earlier):
            raise invalid(
                "send: it named too many paths to be read again; name their folder, or send them anew"
            )
        again = {(layer.folder, path) for layer in self._layers for path in layer.named}
        layers = []
        for each in earlier:
            if paths := [path for path in each.paths if (each.folder, path) not in again]:
                layers.append(SentPaths(each.folder, paths, [*each.exclude, *self._exclude]))
            for own in (layer for layer in self._layers if layer.folder == each.folder):
                own.exclude = list(dict.fromkeys([*each.exclude, *own.exclude]))
        self._layers = layers + self._layers

    async def deliver(self, connection: Connection, request: Callable[[dict[str, Any]], Awaitable[T]]) -> T:
        """Uploads what the store lacks, then makes the request with the fields that name it."""
        try:
            return await request(await self.upload(connection))
        except MeshdError as error:
            has_content = self._layers or self.blobs or isinstance(self._stdin, Content)
            if error.code != ErrorCode.UNKNOWN_UPLOAD or not has_content:
                raise
        # The store had it, and then the leader changed and the last job to use it was forgotten.
        return await request(await self.upload(connection))

    async def upload(self, connection: Connection, *, quiet: bool = False) -> dict[str, Any]:
        for blob in {each.sha256: each for each in self.blobs}.values():
            await upload_blob(connection, blob)
        try:
            common, own = await asyncio.to_thread(self._contents) if self._layers else ([], {})
            for summary in filter(None, (each.summary for each in self._layers if not quiet)):
                connection.notify(summary)
            stdin = [self._stdin] if isinstance(self._stdin, Content) else []
            every = dict.fromkeys(
                [*common, *stdin, *(each for contents in own.values() for each in contents)]
            )
            if len(every) >= _MANY_CONTENTS and own and not quiet:
                connection.notify(f"sending the files of {len(own):,} items")
            entries = await self._upload_all(connection, every) if every else {}
        except OSError as error:
            raise invalid(f"send: {explained(error)}") from None
        fields = {
            "send": [*self.references, *map(entries.get, common)],
            "stdin": entries[stdin[0]]["sha256"] if stdin else self._stdin,
            "sent_from": self._origins(),
        }
        if self.templates:
            listed = {index: [entries[each] for each in contents] for index, contents in own.items()}
            content = in_memory("the list of each item's files", codec.pack({"files": listed}))
            sha256, size = await hash_of(content)
            await upload(connection, content, sha256, size)
            fields["send_each"] = sha256
        return {name: value for name, value in fields.items() if value}

    async def _upload_all(
        self, connection: Connection, contents: Iterable[Content]
    ) -> dict[Content, dict[str, Any]]:
        entries, begun, waiting = {}, set(), iter(contents)

        async def work() -> None:
            for content in waiting:
                sha256, size = await hash_of(content)
                entries[content] = content.entry | {"sha256": sha256}
                if sha256 not in begun:
                    begun.add(sha256)
                    if await upload(connection, content, sha256, size):
                        self.uploaded.append(content.entry["path"])

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(_UPLOADS_AT_ONCE if self._layers else 1):
                    tasks.create_task(work())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return entries

    def _contents(self) -> tuple[list[Content], dict[int, list[Content]]]:
        """What all items get, and by index what each gets of its own."""
        templates = [(layer, template.parse(path)) for layer in self._layers for path in layer.templates]
        known: dict[tuple[SentPaths, str], Content] = {}
        own: dict[int, list[Content]] = {}
        for index, value in self.items:
            places = [(layer, template.fill(pieces, index, value)) for layer, pieces in templates]
            try:
                known |= {each: each[0].content_of(each[1]) for each in places if each not in known}
            except MeshdError as error:
                raise MeshdError(error.code, f"item {index}: {error}") from None
            if len(known) > limits.OWN_FILES:
                fix = "send their folder to all items, or split the job"
                raise over_limit(f"send: the items name over {limits.OWN_FILES:,} files of their own; {fix}")
            own[index] = [known[each] for each in places]
        return [each for layer in self._layers for each in layer.contents()], own

    def _origins(self) -> list[dict[str, Any]]:
        origins = [
            {
                "folder": each.folder,
                "inode": os.stat(each.folder).st_ino,
                "paths": each.named,
                "exclude": each.exclude,
            }
            for each in self._layers
        ]
        if len(codec.pack(origins)) > _MAX_ORIGIN_BYTES:
            # So that a retry can say that it does not read them again.
            origins = [origins[0] | {"paths": [], "exclude": []}]
        return [] if self.references else origins


def first_items(items: Iterable[Item]) -> list[Item]:
    """Reads the items of a job whose `send` has placeholders."""
    read = list(islice(items, MAX_ITEMS_WITH_FILES + 1))
    if len(read) > MAX_ITEMS_WITH_FILES:
        raise over_limit(f"send: placeholders go with at most {MAX_ITEMS_WITH_FILES:,} items; split the job")
    return read


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise invalid("the current directory no longer exists; change to another, or set cwd") from None


def _listed(given: object, otherwise: str) -> Iterable[Any]:
    if isinstance(given, str | bytes | os.PathLike | Mapping) or not isinstance(given, Iterable):
        raise invalid(otherwise)
    return given


def _standard_input(given: object) -> Content | str | None:
    """Checks the `stdin` field. Text is the hash of content that has been uploaded already."""
    if isinstance(given, bytes):
        return in_memory("stdin", given)
    if isinstance(given, os.PathLike) and os.path.isfile(given):
        return file_content(FileEntry(("stdin",), FileKind.FILE, os.fsdecode(given)))
    if given is None or (isinstance(given, str) and re.fullmatch("[0-9a-fA-F]{64}", given)):
        return given
    raise invalid("stdin: should be bytes, the Path of a file, or the SHA-256 of uploaded content")
