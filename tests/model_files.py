"""Small model files. The GGUF has random weights, and is whole enough for llama-server to run."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy

BLOCKS, WIDTH, HIDDEN, HEADS, KV_HEADS = 4, 256, 512, 8, 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]

NORM_BYTES = WIDTH * 4
EMBEDDING_BYTES = len(TOKENS) * WIDTH * 2
BLOCK_BYTES = 2 * NORM_BYTES + (3 * WIDTH + 3 * HIDDEN) * WIDTH * 2


def write_gguf(
    path: Path,
    *,
    tied: bool = False,
    kv_heads: int | Sequence[int] = KV_HEADS,
    head_length: int | None = None,
    f32_blocks: Sequence[int] = (),
    merges: int = 0,
    tensors_a_file: int = 0,
) -> Path:
    """Gives the file to load, which for a split model is the first."""
    # Deci is Llama with shapes that may differ from block to block.
    architecture = "llama" if isinstance(kv_heads, int) else "deci"
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_file)
    writer.add_block_count(BLOCKS)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    if head_length:
        writer.add_key_length(head_length)
        writer.add_value_length(head_length)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    if merges:
        writer.add_token_merges([f"a {number}" for number in range(merges)])
        writer.add_array("test.scores", [0.5] * merges)
        writer.add_string("test.after", "the long arrays")

    chance = numpy.random.default_rng(0)

    def add(name: str, *shape: int, wide: bool = False) -> None:
        kind = numpy.float32 if wide or len(shape) == 1 else numpy.float16
        values = chance.normal(len(shape) == 1, 0.02, shape)
        if name == "output":
            # It then writes only ASCII. llama-server fails a completion that is not UTF-8.
            values[: 3 + ord(" ")] = values[3 + ord("~") :] = 0
        writer.add_tensor(f"{name}.weight", values.astype(kind))

    add("token_embd", len(TOKENS), WIDTH)
    add("output_norm", WIDTH)
    if not tied:
        add("output", len(TOKENS), WIDTH)
    head = head_length or WIDTH // HEADS
    for block in range(BLOCKS):
        cached = head * (kv_heads if isinstance(kv_heads, int) else kv_heads[block])
        shapes = {
            "attn_norm": (WIDTH,),
            "attn_q": (head * HEADS, WIDTH),
            "attn_k": (cached, WIDTH),
            "attn_v": (cached, WIDTH),
            "attn_output": (WIDTH, head * HEADS),
            "ffn_norm": (WIDTH,),
            "ffn_gate": (HIDDEN, WIDTH),
            "ffn_up": (HIDDEN, WIDTH),
            "ffn_down": (WIDTH, HIDDEN),
        }
        for name, shape in shapes.items():
            add(f"blk.{block}.{name}", *shape, wide=block in f32_blocks)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}*.gguf"))


def write_safetensors(path: Path, sizes: Mapping[str, int]) -> None:
    """The weights are a hole in the file, so they can be of any size."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
