"""Reads the header of a GGUF file as a stream, so that the file can be on a hub.

The `gguf` package's reader maps the whole file, trusts every length, makes an array of each token, and
refuses a type of tensor that it has not heard of.
"""

import math
import re
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from gguf import GGML_QUANT_SIZES, Keys

from meshd.serving.sizing.folder import ModelFolder
from meshd_protocol.errors import invalid
from meshd_protocol.limits import MIB
from meshd_protocol.placement import LAYERS

_SPLIT_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
_MAX_ENTRIES = 100_000
_MAX_ELEMENTS = 2**24
_MAX_STRING_BYTES = 64 * MIB
_MAX_DIMENSIONS = 4
_STRING, _ARRAY = 8, 9
# By the number of each other type of value, its code for `struct`.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_BLOCK_SIZES = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}


class Tensor(NamedTuple):
    shape: list[int]
    size: int


@dataclass(frozen=True)
class GgufHeader:
    # An array that is too long to hold a figure for each layer is left out.
    values: dict[str, Any]
    tensors: dict[str, Tensor]


def file_names(first: str) -> list[str]:
    """The files of the model that is loaded from this one, going by its name."""
    if not (name := _SPLIT_NAME.fullmatch(first)):
        return [first]
    return [f"{name[1]}-{number:05}-of-{name[3]}.gguf" for number in range(1, int(name[3]) + 1)]


def read_header(folder: ModelFolder, name: str) -> GgufHeader:
    """The values of the first file, and the tensors of all."""
    header = _read_file(folder, name)
    count = header.values.get(Keys.Split.LLM_KV_SPLIT_COUNT)
    if not isinstance(count, int) or count < 2:
        return header
    if len(names := file_names(name)) != count:
        raise invalid(f"it is one of {count} files, whose names have to end like -00001-of-{count:05}.gguf")
    if name != names[0] or header.values.get(Keys.Split.LLM_KV_SPLIT_NO):
        raise invalid(f"llama.cpp loads a split model from its first file, {names[0]}")
    for part in names[1:]:
        header.tensors.update(_read_file(folder, part).tensors)
    promised = header.values.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
    if promised not in (None, found := len(header.tensors)):
        raise invalid(f"its {count} files hold {found} tensors, and the first one promises {promised}")
    return header


def _read_file(folder: ModelFolder, name: str) -> GgufHeader:
    size = folder.size(name)
    with folder.open(name) as file:
        if file.read(4) != b"GGUF":
            raise invalid(f"{name} is not a GGUF file")
        try:
            return _Parser(file, size).header()
        except (EOFError, struct.error):
            why = "its header describes more than the file holds"
            raise invalid(f"{name} is truncated or corrupt: {why}") from None
        except ValueError as error:
            raise invalid(f"{name} is corrupt, or a kind of GGUF that is not known: {error}") from None


class _Parser:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._order = "<"

    def header(self) -> GgufHeader:
        if not (version := self._number("I")) & 0xFFFF:
            self._order, version = ">", version >> 24
        if version not in (2, 3):
            raise ValueError(f"it has version {version}")
        tensors, fields = self._count(_MAX_ENTRIES, "tensors"), self._count(_MAX_ENTRIES, "fields")
        values = {self._text(): self._value(self._number("I")) for _ in range(fields)}
        listed = sorted(self._tensor() for _ in range(tensors))
        alignment = values.get(Keys.General.ALIGNMENT, 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is no positive number")
        data_bytes, found = self._size - -(-self._file.tell() // alignment) * alignment, {}
        ends = [*(each[0] for each in listed[1:]), data_bytes]
        for (start, name, shape, kind), end in zip(listed, ends, strict=False):
            # One of a type that is newer than the package lasts until the next begins.
            block, block_bytes = _BLOCK_SIZES.get(kind, (0, 0))
            size = math.prod(shape) * block_bytes // block if block else end - start
            if size < 0 or start + size > data_bytes:
                raise EOFError
            found[name] = Tensor(shape, size)
        return GgufHeader(values, found)

    def _tensor(self) -> tuple[int, str, list[int], int]:
        name, dimensions = self._text(), self._count(_MAX_DIMENSIONS, "dimensions", "I")
        shape, kind = [self._number("Q") for _ in range(dimensions)], self._number("I")
        return self._number("Q"), name, shape, kind

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._number(_code_of(kind))
        kind, count = self._number("I"), self._count(_MAX_ELEMENTS, "elements in an array")
        if kind == _STRING:
            for _ in range(count):
                self._skip(self._count(_MAX_STRING_BYTES, "bytes in a string"))
        elif count <= LAYERS:
            return [self._number(_code_of(kind)) for _ in range(count)]
        else:
            self._skip(count * struct.calcsize(_code_of(kind)))
        return None

    def _text(self) -> str:
        return self._file.read(self._count(_MAX_STRING_BYTES, "bytes in a string")).decode(errors="replace")

    def _count(self, limit: int, what: str, code: str = "Q") -> int:
        if (count := int(self._number(code))) > limit:
            raise ValueError(f"it claims {count:,} {what}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(self._order + code, self._file.read(struct.calcsize(code)))[0]

    def _skip(self, count: int) -> None:
        if self._file.seek(count, 1) > self._size:
            raise EOFError


def _code_of(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"it has a value of type {kind}")
    return _SCALARS[kind]
