"""Files that travel with a job: references to uploaded content, and globs for what comes back."""

import base64
import binascii
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from meshd_protocol.limits import KIB
from meshd_protocol.models import Count, InputModel, OsText, Token, WireModel

# Content travels and is stored in pieces of at most this size, which fit a message as base64 too.
PIECE_BYTES = 512 * KIB
# Entries of `send` and of `collect`. Any number of files fits one entry, as an archive.
_MAX_ENTRIES = 1000
# Files, folders and links in one archive.
ARCHIVE_ENTRIES = 200_000
MAX_DEPTH = 100
_MAX_NAME_BYTES = 255
# The innermost braces that hold a list or a range of numbers. Other braces are placeholders, or text.
_BRACES = re.compile(r"\{(?:((?:[^{},]|\{[^{},]*\})*(?:,(?:[^{},]|\{[^{},]*\})*)+)|(\d{1,9})\.\.(\d{1,9}))\}")
_MAX_GLOB_LENGTH = 4096


def parts_of(path: str) -> tuple[str, ...]:
    """Split a relative path into its names, and refuse one that leaves its folder. `.` has no names."""
    parts = tuple(part for part in path.split("/") if part not in ("", "."))
    if path.startswith("/") or ".." in parts:
        raise ValueError(f"{path[:200]!r} leads outside its folder; give a relative path with no ..")
    if "\0" in path:
        raise ValueError(f"{path[:200]!r} holds a NUL character")
    if len(parts) > MAX_DEPTH:
        raise ValueError(f"{path[:200]!r} is more than {MAX_DEPTH} folders deep")
    if any(len(part.encode(errors="surrogateescape")) > _MAX_NAME_BYTES for part in parts):
        raise ValueError(f"{path[:200]!r} has a name of more than {_MAX_NAME_BYTES} bytes")
    return parts


def _normalize(path: str) -> str:
    return "/".join(parts_of(path)) or "."


def _normalize_glob(pattern: str) -> str:
    if not pattern:
        raise ValueError("is empty; use . for everything")
    return _normalize(pattern)


def expand_braces(patterns: list[str]) -> list[str]:
    """Expand `*.{zip,html}` and `part{01..12}` as a shell does."""
    pending, expanded = patterns.copy(), []
    while pending:
        pattern = pending.pop()
        if found := _BRACES.search(pattern) if len(pattern) <= _MAX_GLOB_LENGTH else None:
            pending += (pattern[: found.start()] + each + pattern[found.end() :] for each in _choices(found))
        else:
            expanded.append(pattern)
        if len(pending) + len(expanded) > _MAX_ENTRIES:
            raise ValueError(
                f"with its braces expanded, it has more than the limit of {_MAX_ENTRIES:,} globs"
            )
    return expanded[::-1]


def _choices(braces: re.Match[str]) -> list[str]:
    listed, *ends = braces.groups()
    if listed is not None:
        return listed.split(",")
    width = max(map(len, ends)) if any(len(end) > 1 and end.startswith("0") for end in ends) else 0
    first, last = sorted(map(int, ends))
    return [f"{number:0{width}}" for number in range(first, last + 1)[: _MAX_ENTRIES + 1]]


def _check_braces(patterns: list[str]) -> list[str]:
    expand_braces(patterns)
    return patterns


def _refuse_bare_path(entry: object) -> object:
    if isinstance(entry, str):
        raise ValueError(
            f"{entry[:80]!r} is a path, and the fleet cannot read your disk; upload the file with "
            'api.upload and give {"path": ..., "sha256": ...}, or submit with meshd\'s own client'
        )
    return entry


def _from_base64(data: object) -> object:
    try:
        return base64.b64decode(data, validate=True) if isinstance(data, str) else data
    except (binascii.Error, ValueError):
        raise ValueError("is not base64") from None


# In JSON, they are base64.
Bytes = Annotated[bytes, BeforeValidator(_from_base64)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]


class SentFile(InputModel):
    """Uploaded content and its place in the scratch folder. An `archive` is a tar, unpacked into `path`."""

    path: Annotated[str, AfterValidator(_normalize)]
    sha256: Sha256
    executable: StrictBool = False
    archive: StrictBool = False
    # When the file was last changed, in nanoseconds since 1970.
    mtime: Count | None = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.path == "." and not self.archive:
            raise ValueError("path: a file needs a name")
        return self


class SentFrom(InputModel):
    """What the caller named in `send`, so that a retry can read it again. `inode` is that of `folder`."""

    folder: OsText
    inode: Annotated[int, Field(ge=0, lt=2**64)]
    paths: list[OsText]
    exclude: list[OsText] = Field(default_factory=list)


class OwnFiles(InputModel):
    """The content that a job's `send_each` names, as JSON or msgpack: each item's files, by its index."""

    files: dict[int, list[SentFile]]


class FileUpload(InputModel):
    """Uploads a file, or a piece of one.

    A small file is `data` alone. A larger one gives `sha256` and `size` with each piece, in order.
    Without `data`, it asks how much of that content the store has.
    """

    sha256: Sha256 | None = None
    size: Count | None = None
    offset: Count = 0
    data: Annotated[Bytes, Field(max_length=PIECE_BYTES)] | None = None

    @model_validator(mode="after")
    def _check_named(self) -> Self:
        if self.sha256 is None and self.data is None:
            raise ValueError("an upload gives inputs, data or sha256")
        if self.data is not None and (self.offset or self.size) and None in (self.sha256, self.size):
            raise ValueError("a piece of a larger file needs the sha256 and the size of the whole")
        return self


class FileProgress(WireModel):
    """The answer to a file's upload. Until it is `stored`, the next piece to send begins at `offset`."""

    sha256: Sha256
    offset: Count
    stored: bool


class Collected(WireModel):
    """A result record's `files`: a tar in numbered chunks. `skipped` names the first few left out of it."""

    object: Token
    chunks: Count
    size: Count
    count: Count
    skipped: list[str] = []
    # Format 1 has none.
    sha256: Sha256 | None = None


class CodeFolder(InputModel):
    """The caller's copies of the job's scripts and modules in one folder, for members to compare theirs with.

    `inode` and `changed`, the files' latest change time in nanoseconds, tell a member that it has the
    caller's own folder, where a later edit is no fault.
    """

    path: OsText
    inode: Annotated[int, Field(ge=0, lt=2**64)]
    changed: Count
    # By name, each file's size and CRC-32.
    files: dict[OsText, tuple[Count, Count]]


def _refuse_string(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("should be a list, even of one")
    return value


Send = Annotated[
    list[Annotated[SentFile, BeforeValidator(_refuse_bare_path)]],
    Field(max_length=_MAX_ENTRIES),
    BeforeValidator(_refuse_string),
]
Collect = Annotated[
    list[Annotated[str, AfterValidator(_normalize_glob)]],
    Field(max_length=_MAX_ENTRIES),
    AfterValidator(_check_braces),
    BeforeValidator(_refuse_string),
]
