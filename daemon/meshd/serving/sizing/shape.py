"""Reads a language model's shape from its `config.json`, as transformers and vLLM would."""

import math
from collections.abc import Iterator
from typing import Any

from meshd_protocol.errors import invalid
from meshd_protocol.placement import LAYERS

# Where a model of several parts keeps its language model.
_NESTED_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
# Each figure's usual name, and its others. vLLM's are in `CONFIG_FIELD_ALIASES`.
_NAMES = {
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("n_head_kv", "num_kv_heads", "multi_query_group_num", "num_attention_groups"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "d_model"),
    "head_dim": ("kv_channels",),
}
# What transformers' class for each type fills in. A nested config often leaves these out.
_FIGURES = (
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_hidden_layers",
    "hidden_size",
    "vocab_size",
)
_DEFAULTS = {
    "llama": (32, None, None, 32, 4096, 32000),
    "mistral": (32, 8, None, 32, 4096, 32000),
    "mixtral": (32, 8, None, 32, 4096, 32000),
    "gemma": (16, 16, 256, 28, 3072, 256000),
    "gemma2": (8, 4, 256, 26, 2304, 256000),
    "gemma3_text": (8, 4, 256, 26, 2304, 262208),
    "qwen2": (32, None, None, 32, 4096, 151936),
    "qwen3": (32, None, 128, 32, 4096, 151936),
    "qwen3_moe": (32, 4, None, 24, 2048, 151936),
    "phi3": (32, None, None, 32, 3072, 32064),
    "cohere2": (64, None, None, 40, 8192, 256000),
    "falcon": (71, None, None, 32, 4544, 65024),
}
# Without `layer_types`, every n-th layer sees the whole context.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2}
_CACHELESS = ("linear_attention", "mamba", "conv", "mlp", "moe")
_FEED_FORWARD = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
# A window's cache also holds one step's tokens, `max_num_batched_tokens`, which is at most this by default.
_STEP_TOKENS = 8192
_CACHE_ELEMENT = 2


class ModelShape:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = _with_defaults(config)
        while nested := next(
            (each for key in _NESTED_CONFIGS if isinstance(each := config.get(key), dict)), None
        ):
            self._config, config = self._config | _with_defaults(nested), nested
        self.heads = self._count("num_attention_heads")
        self.layers = self._count("num_hidden_layers")
        self.vocabulary = self._count("vocab_size")
        if (self.layers or 0) > LAYERS:
            raise invalid(f"it has {self.layers:,} layers, and up to {LAYERS:,} can be placed")

    @property
    def kv_heads(self) -> int | None:
        """`get_total_num_kv_heads`. A latent cache is whole on every device, as one head's is."""
        config = self._config
        single = config.get("multi_query", config.get("model_type") == "falcon")
        if config.get("kv_lora_rank") or (single and not config.get("new_decoder_architecture")):
            return 1
        return self._count("num_key_value_heads") or self.heads

    @property
    def split_units(self) -> int | None:
        """Each device's part has to be whole blocks: `validate_fp8_block_shape`, and the like for groups."""
        block = math.lcm(*_quantization_blocks(self._config.get("quantization_config")))
        widths = [width for key in _FEED_FORWARD if type(width := self._config.get(key)) is int and width > 0]
        if block > 1 and self.heads and (length := self._count("v_head_dim") or self._head_length):
            widths.append(self.heads * length)
        units = [1 if width % block else width // block for width in widths]
        # A vision tower is split by its own heads.
        if isinstance(tower := self._config.get("vision_config"), dict):
            heads = tower.get("num_attention_heads", tower.get("num_heads"))
            units += [heads] if type(heads) is int and heads > 0 else []
        return math.gcd(*units) or None

    def cache_bytes(self, context: int) -> int | None:
        """What `_check_enough_kv_cache_memory` demands for one request of this many tokens."""
        if not (self.layers and self.kv_heads):
            return None
        latent = self._count("kv_lora_rank")
        width = (
            latent + (self._count("qk_rope_head_dim") or 0)
            if latent
            else 2 * self.kv_heads * self._head_length
        )
        window = self._config.get("sliding_window") if self._config.get("use_sliding_window", True) else None
        tokens = {"full_attention": context, "sliding_attention": context}
        if type(window) is int and window > 0:
            tokens["sliding_attention"] = min(context, window + _STEP_TOKENS)
        kept = (
            tokens.get(kind, 0 if kind in _CACHELESS else context) for kind in self._layer_types(self.layers)
        )
        return sum(kept) * width * _CACHE_ELEMENT

    @property
    def _head_length(self) -> int:
        return self._count("head_dim") or (self._count("hidden_size") or 0) // (self.heads or 1)

    def _layer_types(self, layers: int) -> list[str]:
        config = self._config
        if isinstance(listed := config.get("layer_types") or config.get("layers_block_type"), list):
            return list(map(str, listed))
        if isinstance(letters := config.get("hybrid_override_pattern"), str):
            return ["full_attention" if letter == "*" else "mamba" for letter in letters]
        other, period = (
            "linear_attention",
            config.get("full_attention_interval") or config.get("attn_layer_period"),
        )
        if type(period) is not int:
            other = "sliding_attention"
            period = config.get("sliding_window_pattern") or _WINDOW_PERIODS.get(
                str(config.get("model_type"))
            )
        if type(period) is not int or period < 1:
            return [
                "sliding_attention" if config.get("model_type") == "mistral" else "full_attention"
            ] * layers
        return [other if (layer + 1) % period else "full_attention" for layer in range(layers)]

    def _count(self, key: str) -> int | None:
        if (value := self._config.get(key)) is not None and (type(value) is not int or value < 1):
            raise invalid(f"{key} in config.json is not a positive whole number")
        return value


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The config's figures under their usual names, over those of its type."""
    defaults = dict(zip(_FIGURES, _DEFAULTS.get(str(config.get("model_type")), ()), strict=False))
    renamed = {name: config[other] for name, others in _NAMES.items() for other in others if other in config}
    return defaults | renamed | config


def _quantization_blocks(settings: object) -> Iterator[int]:
    """The sides of the blocks, and the sizes of the groups, that share a scale."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            if key in ("weight_block_size", "block_structure", "group_size", "q_group_size"):
                sides = value if isinstance(value, list) else [value]
                yield from (side for side in sides if type(side) is int and side > 0)
            else:
                yield from _quantization_blocks(value)
