"""Reads and writes small files: job documents, settings and secrets."""

import os
from typing import TextIO

from meshd_protocol import limits
from meshd_protocol.errors import over_limit


def read_limited(file: TextIO, name: object) -> str:
    """Read a whole file, up to the limit for a document. A person may have named an endless device."""
    text = file.read(limits.FILE_BYTES + 1)
    if len(text) > limits.FILE_BYTES:
        raise over_limit(
            f"{name}: it is over the limit of {limits.FILE_BYTES // limits.MIB} MiB for a document; "
            "a long list of inputs goes in a file of its own, with --from-json"
        )
    return text


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open`, with which a new file is readable by this user alone."""
    return os.open(path, flags, 0o600)
