"""Reads a file that a person names and that has to fit in memory. It may be a device, or endless."""

from typing import TextIO

from meshd_protocol import limits
from meshd_protocol.errors import over_limit


def read_limited(file: TextIO, name: object) -> str:
    text = file.read(limits.FILE_BYTES + 1)
    if len(text) > limits.FILE_BYTES:
        raise over_limit(
            f"{name}: it is over the limit of {limits.FILE_BYTES // limits.MIB} MiB for a document; "
            "a long list of inputs goes in a file of its own, with --from-json"
        )
    return text
