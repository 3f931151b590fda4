"""Writes a Llama-shaped safetensors folder as GGUF, so that llama-server can run a real model."""

import json
from pathlib import Path

import gguf
import numpy

from tests.model_files import finish


def convert(folder: Path, path: Path) -> Path:
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads, blocks = (
        config[f"num_{key}"] for key in ("attention_heads", "key_value_heads", "hidden_layers")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(blocks)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, folder)
    data = (folder / "model.safetensors").read_bytes()
    start, names = (
        8 + int.from_bytes(data[:8], "little"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, blocks),
    )
    for name, tensor in json.loads(data[8:start]).items():
        if name != "__metadata__":
            assert tensor["dtype"] == "BF16"
            halves = numpy.frombuffer(data[slice(*(start + each for each in tensor["data_offsets"]))], "<u2")
            values = (halves.astype("<u4") << 16).view("<f4").reshape(tensor["shape"])
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                # llama.cpp rotates neighbours, where transformers rotates a head's two halves.
                values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            writer.add_tensor(
                names.get_name(name, (".weight",)), values.astype("<f2") if values.ndim > 1 else values
            )
    finish(writer)
    return path


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    numbers, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(numbers, key=numbers.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
