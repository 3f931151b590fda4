"""The shapes of some published models, as their `config.json` gives them."""

import json
from pathlib import Path

from tests.model_files import write_safetensors


def _config(architecture: str, kind: str, *figures: int, **more: object) -> dict[str, object]:
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    usual = {
        "architectures": [architecture],
        "model_type": kind,
        "max_position_embeddings": 131072,
        "torch_dtype": "bfloat16",
    }
    return usual | dict(zip(names.split(), figures, strict=True)) | more


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_GEMMA = {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
}
CONFIGS = {
    "Llama-3.1-8B": _config("LlamaForCausalLM", "llama", 32, 4096, 14336, 32, 8, 128256),
    "Phi-4": _config("Phi3ForCausalLM", "phi3", 40, 5120, 17920, 40, 10, 100352),
    "granite-3.1-8b": _config("GraniteForCausalLM", "granite", 40, 4096, 12800, 32, 8, 49159),
    "Qwen2.5-7B-AWQ": _config(
        *("Qwen2ForCausalLM", "qwen2", 28, 3584, 18944, 28, 4, 152064),
        quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        torch_dtype="float16",
    ),
    "Qwen3-30B-A3B-FP8": _config(
        *("Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 6144, 32, 4, 151936),
        head_dim=128,
        moe_intermediate_size=768,
        quantization_config=_FP8,
    ),
    "DeepSeek-V3": _config(
        *("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 18432, 128, 128, 129280),
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        v_head_dim=128,
        moe_intermediate_size=2048,
        quantization_config=_FP8,
    ),
    "Qwen3-Next-80B": _config(
        *("Qwen3NextForCausalLM", "qwen3_next", 48, 2048, 5120, 16, 2, 151936),
        head_dim=256,
        full_attention_interval=4,
        moe_intermediate_size=512,
    ),
    "gemma-3-4b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        "text_config": _GEMMA | {"sliding_window": 1024},
        "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16},
    },
    "falcon-7b": {"architectures": ["FalconForCausalLM"], "model_type": "falcon", "multi_query": True},
}


def write_model(folder: Path, name: str, weight_bytes: int, dtype: str = "BF16") -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    write_safetensors(folder / "model.safetensors", {"all": weight_bytes}, dtype)
    return folder
