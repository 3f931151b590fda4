"""Sizes a GGUF model for llama.cpp, from the metadata and the list of tensors in all of its files.

It imports gguf and numpy, so the daemon's own process must never import it.
"""

import re
from typing import Any

from gguf import Keys

from meshd.serving.placement.layers import RUNTIME_BYTES
from meshd.serving.sizing.folder import ModelFolder
from meshd.serving.sizing.gguf_header import GgufHeader, read_header
from meshd_protocol.errors import invalid
from meshd_protocol.limits import MIB
from meshd_protocol.placement import DEFAULT_CONTEXT, LAYERS

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
# llama-server's defaults: an f16 cache in steps of 256 tokens that four requests share, and f32 activations
# for 512 tokens at a time.
_CACHE_ELEMENT = 2
_CONTEXT_STEP = 256
_SEQUENCES = 4
_BATCH = 512
_FLOAT = 4
_PROCESS_BYTES = 200 * MIB
# Every n-th block sees the whole context, and the others a window. `load_arch_hparams` of each model.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "cohere2": 4, "gpt-oss": 2, "olmo2": 4}


class _Hyperparameters:
    def __init__(self, header: GgufHeader) -> None:
        self._header = header
        self.architecture = header.values.get(Keys.General.ARCHITECTURE)
        if not isinstance(self.architecture, str):
            raise invalid(f"it is not a model: it has no {Keys.General.ARCHITECTURE}")
        self.blocks = 1
        self.blocks = self.number(Keys.LLM.BLOCK_COUNT)
        if not 1 <= self.blocks <= LAYERS:
            raise invalid(f"it has {self.blocks:,} blocks, and from 1 to {LAYERS:,} can be placed")

    def value(self, key: str) -> object:
        return self._header.values.get(key.replace("{arch}", str(self.architecture)))

    def number(self, key: str, default: int | None = None) -> int:
        return max(self.by_block(key, None if default is None else [default]))

    def by_block(self, key: str, default: list[int] | None = None) -> list[int]:
        """A figure for each block. The file stores it either once, or once for each block."""
        value, key = self.value(key), key.replace("{arch}", str(self.architecture))
        if value is None:
            if default is None:
                raise invalid(f"it is not a language model that can be sized: it has no {key[:80]}")
            return default
        values: list[Any] = value if isinstance(value, list) else [value] * self.blocks
        if len(values) != self.blocks or not all(isinstance(each, int) and each >= 0 for each in values):
            raise invalid(f"{key[:80]} is neither a count nor a count for each block")
        return values


def figures(folder: ModelFolder, name: str, context: int | None, kv_given: int | None) -> dict[str, object]:
    """The fields of `ModelSpec` that llama.cpp's placement needs, for this context length."""
    header = read_header(folder, name)
    params = _Hyperparameters(header)
    context = context or min(DEFAULT_CONTEXT, params.number(Keys.LLM.CONTEXT_LENGTH, 0) or DEFAULT_CONTEXT)
    cells = _in_steps(context)
    weights, output, rest = _weight_bytes(header, params.blocks)
    cache = _cache_bytes(header, params, cells) if kv_given is None else [kv_given] * params.blocks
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


def _weight_bytes(header: GgufHeader, count: int) -> tuple[list[int], int, int]:
    """The bytes of each block, of the output, and of the input, which stays in RAM."""
    blocks, other = [0] * count, dict[str, int]()
    for name, tensor in header.tensors.items():
        if (block := _BLOCK.match(name)) and int(block[1]) < count:
            blocks[int(block[1])] += tensor.size
        else:
            other[name] = tensor.size
    if not all(blocks):
        raise invalid(f"it has no weights for block {blocks.index(0)} of {count}")
    output = sum(size for name, size in other.items() if name.startswith(("output", "cls")))
    # A model that ties its output to its embedding gets a second copy of that on the device.
    tied = 0 if "output.weight" in other else other.get("token_embd.weight", 0)
    return blocks, output + tied, sum(other.values()) - output


def _in_steps(tokens: int) -> int:
    return -(-tokens // _CONTEXT_STEP) * _CONTEXT_STEP


def _cache_bytes(header: GgufHeader, params: _Hyperparameters, cells: int) -> list[int]:
    """Each block's keys and values, or its recurrent state. `llama_model::create_memory` makes them."""
    heads = params.by_block(Keys.Attention.HEAD_COUNT, [0] * params.blocks)
    kv_heads = params.by_block(Keys.Attention.HEAD_COUNT_KV, heads)
    key, value = (
        params.number(each, 0) or params.number(Keys.LLM.EMBEDDING_LENGTH) // (max(heads) or 1)
        for each in (Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH)
    )
    # With latent attention `llama_kv_cache` keeps one compressed key, and no value.
    length = key if params.number(Keys.Attention.KEY_LENGTH_MLA, 0) else key + value
    own_length = params.number(Keys.Attention.KEY_LENGTH_SWA, 0) + params.number(
        Keys.Attention.VALUE_LENGTH_SWA, 0
    )
    # `size_swa` of `llama_kv_cache_iswa`.
    window = _in_steps(min(cells, params.number(Keys.Attention.SLIDING_WINDOW, 0) * _SEQUENCES + _BATCH))
    interval = params.number(Keys.LLM.FULL_ATTENTION_INTERVAL, 0) or 1
    # The last blocks may read the cache of earlier ones.
    cached, state, sizes = (
        params.blocks - params.number(Keys.Attention.SHARED_KV_LAYERS, 0),
        _state_bytes(params),
        [],
    )
    for block, (count, slides) in enumerate(zip(kv_heads, _sliding_blocks(params), strict=True)):
        attends = block < cached and (block + 1) % interval == 0
        elements = count * attends * (window * (own_length or length) if slides else cells * length)
        sizes.append(elements * _CACHE_ELEMENT + state * (f"blk.{block}.ssm_conv1d.weight" in header.tensors))
    return sizes


def _sliding_blocks(params: _Hyperparameters) -> list[bool]:
    """Which blocks see only a window, as `llama_hparams::set_swa_pattern` has it. If unknown, none does."""
    pattern = params.value(Keys.Attention.SLIDING_WINDOW_PATTERN) or _WINDOW_PERIODS.get(
        str(params.architecture)
    )
    if params.number(Keys.Attention.SLIDING_WINDOW, 0):
        if isinstance(pattern, list) and len(pattern) == params.blocks:
            return list(map(bool, pattern))
        if isinstance(pattern, int):
            return [(block + 1) % pattern != 0 for block in range(params.blocks)]
    return [False] * params.blocks


def _state_bytes(params: _Hyperparameters) -> int:
    """Of one recurrent block: `n_embd_r` and `n_embd_s` of `llama_hparams`, for each sequence."""
    keys = (Keys.SSM.CONV_KERNEL, Keys.SSM.INNER_SIZE, Keys.SSM.STATE_SIZE, Keys.SSM.GROUP_COUNT)
    kernel, inner, state, groups = (params.number(key, 0) for key in keys)
    return (max(0, kernel - 1) * (inner + 2 * groups * state) + state * inner) * _FLOAT * _SEQUENCES


def _compute_buffer_bytes(header: GgufHeader, params: _Hyperparameters, cells: int) -> int:
    """One batch's logits, the activations of one block, and the mask that flash attention reads."""
    embedding = header.tensors.get("token_embd.weight")
    vocabulary = embedding.shape[-1] if embedding and embedding.shape else 0
    width = params.number(Keys.LLM.EMBEDDING_LENGTH, 0)
    hidden = params.number(Keys.LLM.FEED_FORWARD_LENGTH, 4 * width)
    return _BATCH * _FLOAT * (vocabulary + 5 * width + 3 * hidden + 2 * cells)
