import json
import os
from pathlib import Path

import pytest

from meshd.serving.placement.vllm import loads_in_parallel
from meshd.serving.sizing import sized
from meshd_protocol.errors import MeshdError
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec
from tests.model_files import write_safetensors
from tests.model_shapes import write_model

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def size(folder: Path) -> tuple[int | None, ...]:
    model = sized(ModelSpec(engine="vllm", path=str(folder)))
    return model.weight_bytes, model.heads, model.vocabulary


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    (tmp_path / "config.json").write_text('{"num_attention_heads": 32, "vocab_size": 32000}')
    write_safetensors(tmp_path / FIRST, {"a": 5 * GIB, "b": 10})
    write_safetensors(tmp_path / SECOND, {"c": 7})
    return tmp_path


def test_the_weights_are_summed_over_the_shards(folder: Path) -> None:
    assert size(folder) == (5 * GIB + 17, 32, 32000)


def test_a_second_copy_of_the_weights_is_not_counted(folder: Path) -> None:
    write_safetensors(folder / "consolidated.safetensors", {"all": 1000})
    assert size(folder)[0] == 5 * GIB + 17
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": FIRST, "b": FIRST}}))
    assert size(folder)[0] == 5 * GIB + 10


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_attention_heads": 16, "vocab_size": 9, "text_config": {"num_attention_heads": 28}}, (28, 9)),
        ({"thinker_config": {"text_config": {"num_attention_heads": 28, "vocab_size": 7}}}, (28, 7)),
        ({"n_head": 12}, (12, None)),
    ],
)
def test_the_language_models_own_shape_is_found(folder: Path, config: object, expected: object) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    assert size(folder)[1:] == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", b"{", "config.json is corrupt"),
        ("config.json", b"[]", "config.json is corrupt"),
        ("config.json", b'{"vocab_size": "many"}', "vocab_size in config.json"),
        (SECOND, None, f"{SECOND} is missing"),
        (SECOND, b"", f"{SECOND} is truncated, or is not"),
        (SECOND, b"version https://git-lfs", f"{SECOND} is truncated, or is not"),
        (SECOND, b'\x08\0\0\0\0\0\0\0{"a": 1}', "no valid data_offsets"),
        (INDEX, b'{"weight_map": {"a": "../x"}}', "does not name files in the folder"),
        (INDEX, b'{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors is missing"),
    ],
)
def test_a_damaged_folder_is_refused_with_its_cause(
    folder: Path, name: str, content: bytes | None, cause: str
) -> None:
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes(content)
    with pytest.raises(MeshdError, match=cause):
        size(folder)


def test_a_half_downloaded_shard_is_noticed(folder: Path) -> None:
    os.truncate(folder / FIRST, GIB)
    with pytest.raises(MeshdError, match=f"{FIRST} is truncated"):
        size(folder)


def test_other_formats_are_refused(tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "m.gguf").touch()
    with pytest.raises(MeshdError, match="no safetensors files"):
        size(tmp_path)
    with pytest.raises(MeshdError, match=r"goes with llama\.cpp"):
        size(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "counts", "cache_gib"),
    [
        ("Llama-3.1-8B", [1, 2, 4, 8, 16], 16),
        ("Phi-4", [1, 2], 25),
        ("granite-3.1-8b", [1, 2, 4, 8, 16], 20),
        ("Qwen2.5-7B-AWQ", [1, 2, 4], 7),
        ("Qwen3-30B-A3B-FP8", [1, 2], 12),
        ("DeepSeek-V3", [1, 2, 4, 8, 16], 8.578),
        ("Qwen3-Next-80B", [1, 2, 4, 8, 16], 3),
        ("gemma-3-4b", [1, 2, 4, 8], 3.52),
        ("falcon-7b", [1], 1),
    ],
)
def test_real_shapes_give_the_counts_that_load_and_the_cache_of_a_request(tmp_path, name, counts, cache_gib):
    model = sized(ModelSpec(engine="vllm", path=str(write_model(tmp_path, name, GIB)), context=131072))
    assert [count for count in range(1, 17) if loads_in_parallel(model, count)] == counts
    assert model.cache_bytes / GIB == pytest.approx(cache_gib, abs=0.001)


def test_float32_weights_are_loaded_as_16_bits(tmp_path: Path) -> None:
    assert size(write_model(tmp_path, "Llama-3.1-8B", 30 * GIB, "F32"))[0] == 15 * GIB
