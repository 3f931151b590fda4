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


def _add_tokens(writer: gguf.GGUFWriter) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
    _add_tokens(writer)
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
    finish(writer)
    return min(path.parent.glob(f"{path.stem}*.gguf"))


_FEED_FORWARD = {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
_ATTENTION = {
    "attn_k": (128, WIDTH),
    "attn_v": (128, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "attn_q_norm": (32,),
    "attn_k_norm": (32,),
}
_EXPERTS = {"ffn_gate_inp": (2, WIDTH), "ffn_gate_inp_shexp": (WIDTH,)}
_EXPERTS |= {f"{name}_exps": (2, *shape) for name, shape in _FEED_FORWARD.items()}
_EXPERTS |= {f"{name}_shexp": shape for name, shape in _FEED_FORWARD.items()}
_NORMS = dict.fromkeys(("ffn_norm", "post_attention_norm", "post_ffw_norm"), (WIDTH,))
_RECURRENT = {
    "attn_qkv": (512, WIDTH),
    "attn_gate": (256, WIDTH),
    "ssm_conv1d": (512, 4),
    "ssm_dt.bias": (8,),
    "ssm_a.": (8,),
    "ssm_ba": (16, WIDTH),
    "ssm_norm": (32,),
    "ssm_out": (WIDTH, 256),
}
_LATENT = {
    "attn_q": (8 * 48, WIDTH),
    "attn_kv_a_mqa": (80, WIDTH),
    "attn_kv_a_norm": (64,),
    "attn_k_b": (8, 64, 32),
    "attn_v_b": (8, 32, 64),
    "attn_output": (WIDTH, WIDTH),
    "ffn_norm": (WIDTH,),
}
# By architecture: its values, and the tensors of each of six blocks.
_FAMILIES = {
    "gemma3": (
        {"attention.sliding_window": 512},
        [_ATTENTION | {"attn_q": (WIDTH, WIDTH)} | _NORMS | _FEED_FORWARD] * 6,
    ),
    "deepseek2": (
        {
            "attention.head_count_kv": 1,
            "attention.key_length": 80,
            "attention.value_length": 64,
            "attention.key_length_mla": 48,
            "attention.value_length_mla": 32,
            "attention.kv_lora_rank": 64,
            "attention.q_lora_rank": 0,
            "rope.dimension_count": 16,
            "leading_dense_block_count": 6,
            "expert_feed_forward_length": HIDDEN,
            "expert_shared_count": 1,
            "expert_count": 2,
            "expert_used_count": 1,
        },
        [_LATENT | _FEED_FORWARD] * 6,
    ),
    "qwen3next": (
        {
            "full_attention_interval": 3,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 256,
            "ssm.state_size": 32,
            "ssm.time_step_rank": 8,
            "ssm.group_count": 4,
            "expert_count": 2,
            "expert_used_count": 1,
            "expert_feed_forward_length": HIDDEN,
            "expert_shared_feed_forward_length": HIDDEN,
        },
        [
            (_RECURRENT if block % 3 < 2 else _ATTENTION | {"attn_q": (2 * WIDTH, WIDTH)})
            | _EXPERTS
            | {"post_attention_norm": (WIDTH,)}
            for block in range(6)
        ],
    ),
}


def write_family(path: Path, architecture: str) -> Path:
    """A model with sliding windows, latent attention or recurrent blocks, which llama-server loads."""
    values, blocks = _FAMILIES[architecture]
    writer = gguf.GGUFWriter(path, architecture)
    usual = {
        "block_count": 6,
        "context_length": 32768,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
    }
    for key, value in (
        usual | {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS} | values
    ).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_tokens(writer)
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    for block, own in enumerate(blocks):
        shapes |= {f"blk.{block}.{name}": shape for name, shape in (own | {"attn_norm": (WIDTH,)}).items()}
    for name, shape in shapes.items():
        whole = name.rstrip(".") if name.endswith((".", ".bias")) else f"{name}.weight"
        writer.add_tensor(whole, numpy.full(shape, 0.01, numpy.float32))
    finish(writer)
    return path


def write_safetensors(path: Path, sizes: Mapping[str, int], dtype: str = "U8") -> None:
    """The weights are a hole in the file, so they can be of any size."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        header[name] = {"dtype": dtype, "shape": [size], "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
