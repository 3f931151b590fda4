"""Sizes a GGUF model for llama.cpp, from the metadata and the list of tensors in all of its files.

It imports gguf and numpy, so the daemon's own process must never import it.
"""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from gguf import GGUFReader, GGUFValueType, Keys, ReaderTensor

from meshd.serving.placement.llama import RUNTIME_BYTES
from meshd_protocol.errors import invalid
from meshd_protocol.limits import MIB
from meshd_protocol.placement import DEFAULT_CONTEXT, LAYERS

_SPLIT_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
_MAX_ENTRIES = 100_000
_MAX_ELEMENTS = 2**24
_MAX_STRING_BYTES = 64 * MIB
_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
# llama.cpp's defaults: an f16 cache in steps of 256 tokens, and f32 activations for 512 tokens at a time.
_CACHE_ELEMENT = 2
_CONTEXT_STEP = 256
_BATCH_ROW = 512 * 4
_PROCESS_BYTES = 200 * MIB


class _BoundedReader(GGUFReader):
    """A GGUF reader that checks lengths and skips long arrays.

    The package's own trusts every length, and makes arrays of each token: a gigabyte for Llama 3.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        kind = numpy.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if not 0 <= int(count) * kind.itemsize <= len(self.data) - offset:
            raise EOFError
        return numpy.frombuffer(self.data.data, kind, int(count), offset)

    def _get_str(self, offset: int) -> Any:
        _bounded(self._number(offset, "Q"), _MAX_STRING_BYTES, "bytes in a string")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _bounded(count, _MAX_ENTRIES, "fields"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _bounded(count, _MAX_ENTRIES, "tensors"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Steps over any array that is too long to hold a figure for each layer."""
        if raw_type != GGUFValueType.ARRAY or (count := self._number(orig_offs + 4, "Q")) <= LAYERS:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, at = GGUFValueType(self._number(orig_offs, "I")), orig_offs + 12
        _bounded(count, _MAX_ELEMENTS, "elements in an array")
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
class _GgufHeader:
    first: GGUFReader
    tensors: list[ReaderTensor]

    def value(self, key: str) -> object:
        field = self.first.get_field(key)
        try:
            return field.contents() if field else None
        except (ValueError, IndexError):
            raise invalid(f"the value of {key[:80]} is corrupt") from None


def _read_header(path: Path) -> _GgufHeader:
    if path.is_dir():
        raise invalid("it is a folder, and llama.cpp takes a GGUF file; a safetensors folder goes with vllm")
    header = _GgufHeader(first := _open(path, "it"), list(first.tensors))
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
        return _BoundedReader(path)
    except (EOFError, struct.error, OverflowError):
        why = f"{what} is truncated or corrupt: its header describes more than the file holds"
        raise invalid(why) from None
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        raise invalid(f"{what} is corrupt, or a kind of GGUF that is not known: {str(error)[:200]}") from None


def _bounded(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it claims {int(count):,} {what}")
    return count


class _Hyperparameters:
    def __init__(self, header: _GgufHeader) -> None:
        self._header = header
        self.architecture = header.value(Keys.General.ARCHITECTURE)
        if not isinstance(self.architecture, str):
            raise invalid(f"it is not a model: it has no {Keys.General.ARCHITECTURE}")
        self.blocks = 1
        self.blocks = self.number(Keys.LLM.BLOCK_COUNT)
        if not 1 <= self.blocks <= LAYERS:
            raise invalid(f"it has {self.blocks:,} blocks, and from 1 to {LAYERS:,} can be placed")

    def number(self, key: str, default: int | None = None) -> int:
        return max(self.by_block(key, None if default is None else [default]))

    def by_block(self, key: str, default: list[int] | None = None) -> list[int]:
        """A figure for each block. The file stores it either once, or once for each block."""
        key = key.replace("{arch}", str(self.architecture))
        value = self._header.value(key)
        if value is None:
            if default is None:
                raise invalid(f"it is not a language model that can be sized: it has no {key[:80]}")
            return default
        values: list[Any] = value if isinstance(value, list) else [value] * self.blocks
        if len(values) != self.blocks or not all(isinstance(each, int) and each >= 0 for each in values):
            raise invalid(f"{key[:80]} is neither a count nor a count for each block")
        return values


def figures(path: Path, context: int | None, kv_given: int | None) -> dict[str, object]:
    """The fields of `ModelSpec` that llama.cpp's placement needs, for this context length."""
    header = _read_header(path)
    params = _Hyperparameters(header)
    context = context or min(DEFAULT_CONTEXT, params.number(Keys.LLM.CONTEXT_LENGTH, 0) or DEFAULT_CONTEXT)
    cells = -(-context // _CONTEXT_STEP) * _CONTEXT_STEP
    weights, output, rest = _weight_bytes(header, params.blocks)
    cache = _kv_cache_bytes(params, cells) if kv_given is None else [kv_given] * params.blocks
    blocks = [weight + kv for weight, kv in zip(weights, cache, strict=True)]
    compute = _compute_buffer_bytes(header, params, cells)
    return {
        "context": context,
        "layers": params.blocks,
        "layer_bytes": -(-sum(weights) // params.blocks),
        "kv_bytes_per_layer": -(-sum(cache) // params.blocks),
        "block_bytes": blocks if len(set(blocks)) > 1 else None,
        "output_bytes": output,
        "device_overhead": RUNTIME_BYTES + compute,
        "unified_overhead": compute,
        "ram": _PROCESS_BYTES + compute + rest,
    }


def _weight_bytes(header: _GgufHeader, count: int) -> tuple[list[int], int, int]:
    """The bytes of each block, of the output, and of the input, which stays in RAM."""
    blocks, other = [0] * count, dict[str, int]()
    for tensor in header.tensors:
        if (block := _BLOCK.match(tensor.name)) and int(block[1]) < count:
            blocks[int(block[1])] += int(tensor.n_bytes)
        else:
            other[tensor.name] = int(tensor.n_bytes)
    if not all(blocks):
        raise invalid(f"it has no weights for block {blocks.index(0)} of {count}")
    output = sum(size for name, size in other.items() if name.startswith(("output", "cls")))
    # A model that ties its output to its embedding gets a second copy of that on the device.
    tied = 0 if "output.weight" in other else other.get("token_embd.weight", 0)
    return blocks, output + tied, sum(other.values()) - output


def _kv_cache_bytes(params: _Hyperparameters, cells: int) -> list[int]:
    heads = params.by_block(Keys.Attention.HEAD_COUNT, [0] * params.blocks)
    lengths = sum(
        params.number(key, 0) or params.number(Keys.LLM.EMBEDDING_LENGTH) // (max(heads) or 1)
        for key in (Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH)
    )
    kv_heads = params.by_block(Keys.Attention.HEAD_COUNT_KV, heads)
    return [cells * count * lengths * _CACHE_ELEMENT for count in kv_heads]


def _compute_buffer_bytes(header: _GgufHeader, params: _Hyperparameters, cells: int) -> int:
    """One batch's logits, the activations of one block, and the mask that flash attention reads."""
    embedding = (tensor for tensor in header.tensors if tensor.name == "token_embd.weight")
    vocabulary = next((int(tensor.shape[-1]) for tensor in embedding if len(tensor.shape)), 0)
    width = params.number(Keys.LLM.EMBEDDING_LENGTH, 0)
    hidden = params.number(Keys.LLM.FEED_FORWARD_LENGTH, 4 * width)
    return _BATCH_ROW * (vocabulary + 5 * width + 3 * hidden + 2 * cells)
