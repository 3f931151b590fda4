"""The metadata and the tensors of a GGUF model, over all of its files."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from gguf import GGUFReader, GGUFValueType, Keys, ReaderTensor

from meshd_protocol.errors import invalid
from meshd_protocol.limits import MIB
from meshd_protocol.placement import LAYERS

_SPLIT_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
_MOST_ENTRIES = 100_000
_MOST_ELEMENTS = 2**24
_LONGEST_STRING = 64 * MIB


class _Reader(GGUFReader):
    """The package's reader trusts every length, and makes arrays of each token: a gigabyte for Llama 3."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        kind = numpy.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if not 0 <= int(count) * kind.itemsize <= len(self.data) - offset:
            raise EOFError
        return numpy.frombuffer(self.data.data, kind, int(count), offset)

    def _get_str(self, offset: int) -> Any:
        _bounded(self._number(offset, "Q"), _LONGEST_STRING, "bytes in a string")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _bounded(count, _MOST_ENTRIES, "fields"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _bounded(count, _MOST_ENTRIES, "tensors"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Steps over any array that is too long to hold a figure for each layer."""
        if raw_type != GGUFValueType.ARRAY or (count := self._number(orig_offs + 4, "Q")) <= LAYERS:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, at = GGUFValueType(self._number(orig_offs, "I")), orig_offs + 12
        _bounded(count, _MOST_ELEMENTS, "elements in an array")
        if kind == GGUFValueType.STRING:
            length, data = struct.Struct(self._order + "Q").unpack_from, self.data.data
            for _ in range(count):
                at += 8 + length(data, at)[0]
        else:
            at += count * self.gguf_scalar_to_np[kind](0).itemsize
        return at - orig_offs, [], [], [GGUFValueType.ARRAY, kind]

    def _number(self, offset: int, code: str) -> int:
        return int(struct.unpack_from(self._order + code, self.data.data, offset)[0])

    @property
    def _order(self) -> str:
        return "<" if self.endianess.name == "LITTLE" else ">"


@dataclass(frozen=True)
class Header:
    first: GGUFReader
    tensors: list[ReaderTensor]

    def value(self, key: str) -> object:
        field = self.first.get_field(key)
        try:
            return field.contents() if field else None
        except (ValueError, IndexError):
            raise invalid(f"the value of {key[:80]} is corrupt") from None


def read(path: Path) -> Header:
    if path.is_dir():
        raise invalid("it is a folder, and llama.cpp takes a GGUF file; a safetensors folder goes with vllm")
    header = Header(first := _open(path, "it"), list(first.tensors))
    count = header.value(Keys.Split.LLM_KV_SPLIT_COUNT)
    if not isinstance(count, int) or count < 2:
        return header
    name = _SPLIT_NAME.fullmatch(path.name)
    if not name or int(name[3]) != count:
        raise invalid(f"it is one of {count} files, whose names have to end like -00001-of-{count:05}.gguf")
    files = [path.with_name(f"{name[1]}-{number:05}-of-{name[3]}.gguf") for number in range(1, count + 1)]
    if path != files[0] or header.value(Keys.Split.LLM_KV_SPLIT_NO):
        raise invalid(f"llama.cpp loads a split model from its first file, {files[0].name}")
    for file in files[1:]:
        if not file.exists():
            raise invalid(f"its part {file.name} is missing")
        header.tensors.extend(_open(file, f"its part {file.name}").tensors)
    promised = header.value(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
    if promised not in (None, found := len({tensor.name for tensor in header.tensors})):
        raise invalid(f"its {count} files hold {found} tensors, and the first one promises {promised}")
    return header


def _open(path: Path, what: str) -> GGUFReader:
    path.stat()
    if not path.is_file():
        raise invalid(f"{what} is not a regular file")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise invalid(f"{what} is not a GGUF file")
    try:
        return _Reader(path)
    except (EOFError, struct.error, OverflowError):
        raise invalid(
            f"{what} is truncated or corrupt: its header describes more than the file holds"
        ) from None
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        raise invalid(f"{what} is corrupt, or a kind of GGUF that is not known: {str(error)[:200]}") from None


def _bounded(count: int, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"it claims {int(count):,} {what}")
    return count
