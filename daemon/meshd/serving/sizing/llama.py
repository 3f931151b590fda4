"""What llama.cpp needs for a GGUF model."""

import re
from pathlib import Path
from typing import Any

from gguf import Keys

from meshd.serving.placement.layers import RUNTIME_BYTES
from meshd.serving.sizing.gguf_files import Header, read
from meshd_protocol.errors import invalid
from meshd_protocol.limits import MIB
from meshd_protocol.placement import DEFAULT_CONTEXT, LAYERS

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
# llama.cpp's defaults: an f16 cache in steps of 256 tokens, and f32 activations for 512 tokens at a time.
_CACHE_ELEMENT = 2
_CONTEXT_STEP = 256
_BATCH_ROW = 512 * 4
_PROCESS_BYTES = 200 * MIB


class _Shapes:
    def __init__(self, header: Header) -> None:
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
        """A figure is stored once, or once for each block."""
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
    header = read(path)
    shapes = _Shapes(header)
    context = context or min(DEFAULT_CONTEXT, shapes.number(Keys.LLM.CONTEXT_LENGTH, 0) or DEFAULT_CONTEXT)
    cells = -(-context // _CONTEXT_STEP) * _CONTEXT_STEP
    weights, output, rest = _weights(header, shapes.blocks)
    cache = _cache(shapes, cells) if kv_given is None else [kv_given] * shapes.blocks
    blocks = [weight + kv for weight, kv in zip(weights, cache, strict=True)]
    compute = _compute(header, shapes, cells)
    return {
        "context": context,
        "layers": shapes.blocks,
        "layer_bytes": -(-sum(weights) // shapes.blocks),
        "kv_bytes_per_layer": -(-sum(cache) // shapes.blocks),
        "block_bytes": blocks if len(set(blocks)) > 1 else None,
        "output_bytes": output,
        "device_overhead": RUNTIME_BYTES + compute,
        "unified_overhead": compute,
        "ram": _PROCESS_BYTES + compute + rest,
    }


def _weights(header: Header, count: int) -> tuple[list[int], int, int]:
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


def _cache(shapes: _Shapes, cells: int) -> list[int]:
    heads = shapes.by_block(Keys.Attention.HEAD_COUNT, [0] * shapes.blocks)
    lengths = sum(
        shapes.number(key, 0) or shapes.number(Keys.LLM.EMBEDDING_LENGTH) // (max(heads) or 1)
        for key in (Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH)
    )
    kv_heads = shapes.by_block(Keys.Attention.HEAD_COUNT_KV, heads)
    return [cells * count * lengths * _CACHE_ELEMENT for count in kv_heads]


def _compute(header: Header, shapes: _Shapes, cells: int) -> int:
    """One batch's logits, the activations of one block, and the mask that flash attention reads."""
    embedding = (tensor for tensor in header.tensors if tensor.name == "token_embd.weight")
    vocabulary = next((int(tensor.shape[-1]) for tensor in embedding if len(tensor.shape)), 0)
    width = shapes.number(Keys.LLM.EMBEDDING_LENGTH, 0)
    hidden = shapes.number(Keys.LLM.FEED_FORWARD_LENGTH, 4 * width)
    return _BATCH_ROW * (vocabulary + 5 * width + 3 * hidden + 2 * cells)
