"""Sizes a folder with `config.json` and safetensors files, for vLLM."""

import json
import re
from pathlib import Path
from typing import Any

from meshd_protocol.errors import invalid
from meshd_protocol.limits import MIB

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.safetensors", re.DOTALL)
# The format's own limit on a header.
_MAX_JSON_BYTES = 100 * MIB
# Where a model of several parts keeps its language model.
_NESTED_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")


def figures(folder: Path) -> dict[str, object]:
    folder.stat()
    if not folder.is_dir():
        hint = "; a GGUF file goes with llama.cpp" if folder.suffix == ".gguf" else ""
        raise invalid(f"vllm takes a folder with config.json and safetensors files{hint}")
    config = _json_file(folder / "config.json")
    while nested := next((config[key] for key in _NESTED_CONFIGS if isinstance(config.get(key), dict)), None):
        config = {key: value for key, value in config.items() if key not in _NESTED_CONFIGS} | nested
    return {
        "weight_bytes": sum(map(_tensor_bytes, _weight_files(folder))),
        "heads": _count(config, *_HEADS),
        "vocabulary": _count(config, "vocab_size"),
    }


def _count(config: dict[str, Any], *keys: str) -> int | None:
    for key in keys:
        if (value := config.get(key)) is not None:
            if type(value) is not int or value < 1:
                raise invalid(f"{key} in config.json is not a positive whole number")
            return value
    return None


def _weight_files(folder: Path) -> list[Path]:
    """The files that vLLM loads. A folder may hold the weights twice, and its index says which count."""
    if (folder / _INDEX).exists():
        files = _json_file(folder / _INDEX).get("weight_map")
        if not files or not isinstance(files, dict) or not all(map(_is_file_name, files.values())):
            raise invalid(f"{_INDEX} is corrupt: its weight_map does not name files in the folder")
        return [folder / name for name in sorted(set(files.values()))]
    names = {file.name for file in folder.iterdir() if file.suffix == ".safetensors"}
    names = {name for name in names if not name.startswith(("consolidated", "."))} or names
    if not names:
        raise invalid("it has no safetensors files")
    for stem, count in {shard.groups() for name in names if (shard := _SHARD.fullmatch(name))}:
        names |= {f"{stem}-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)}
    return [folder / name for name in sorted(names)]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name[:1] != "/" and ".." not in name.split("/")


def _tensor_bytes(path: Path) -> int:
    size = _size(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= min(_MAX_JSON_BYTES, size - 8):
            raise invalid(f"{path.name} is truncated, or is not a safetensors file")
        header = _json(file.read(length), path)
    header.pop("__metadata__", None)
    total = 0
    for name, tensor in header.items():
        match tensor:
            case {"data_offsets": [int(start), int(end)]} if 0 <= start <= end:
                if 8 + length + end > size:
                    raise invalid(f"{path.name} is truncated: {name[:80]!r} runs past its end")
                total += end - start
            case _:
                raise invalid(f"{path.name} is corrupt: {name[:80]!r} has no valid data_offsets")
    return total


def _size(path: Path) -> int:
    if not path.is_file():
        raise invalid(f"{path.name} is {'not a regular file' if path.exists() else 'missing'}")
    return path.stat().st_size


def _json_file(path: Path) -> dict[str, Any]:
    if _size(path) > _MAX_JSON_BYTES:
        raise invalid(f"{path.name} is over {_MAX_JSON_BYTES // MIB} MiB")
    return _json(path.read_bytes(), path)


def _json(text: bytes, path: Path) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path.name} is corrupt: {error}") from None
    if not isinstance(data, dict):
        raise invalid(f"{path.name} is corrupt: it does not hold a JSON object")
    return data
