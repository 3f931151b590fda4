"""Sizes a folder with `config.json` and safetensors files, for vLLM."""

import json
import re
from typing import Any

from meshd.serving.sizing.folder import ModelFolder
from meshd.serving.sizing.shape import ModelShape
from meshd_protocol.errors import invalid
from meshd_protocol.limits import MIB

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.safetensors", re.DOTALL)
# The format's own limit on a header.
_MAX_JSON_BYTES = 100 * MIB


def figures(folder: ModelFolder, context: int | None) -> dict[str, object]:
    shape = ModelShape(_json_file(folder, "config.json"))
    return {
        "weight_bytes": sum(_loaded_bytes(folder, name) for name in weight_files(folder)),
        "cache_bytes": context and shape.cache_bytes(context),
        "layers": shape.layers,
        "heads": shape.heads,
        "kv_heads": shape.kv_heads,
        "vocabulary": shape.vocabulary,
        "split_units": shape.split_units,
    }


def weight_files(folder: ModelFolder) -> list[str]:
    """The files that vLLM loads. A folder may hold the weights twice, and its index says which count."""
    if _INDEX in folder.names():
        files = _json_file(folder, _INDEX).get("weight_map")
        if not files or not isinstance(files, dict) or not all(map(_is_file_name, files.values())):
            raise invalid(f"{_INDEX} is corrupt: its weight_map does not name files in the folder")
        return sorted(set(files.values()))
    names = {name for name in folder.names() if name.endswith(".safetensors")}
    names = {name for name in names if not name.startswith(("consolidated", "."))} or names
    if not names:
        raise invalid("it has no safetensors files")
    for stem, count in {shard.groups() for name in names if (shard := _SHARD.fullmatch(name))}:
        names |= {f"{stem}-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)}
    return sorted(names)


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and name[:1] != "/" and ".." not in name.split("/")


def _loaded_bytes(folder: ModelFolder, name: str) -> int:
    size = folder.size(name)
    with folder.open(name) as file:
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= min(_MAX_JSON_BYTES, size - 8):
            raise invalid(f"{name} is truncated, or is not a safetensors file")
        header = _json(file.read(length), name)
    header.pop("__metadata__", None)
    total = 0
    for key, tensor in header.items():
        match tensor:
            case {"data_offsets": [int(start), int(end)]} if 0 <= start <= end:
                if 8 + length + end > size:
                    raise invalid(f"{name} is truncated: {key[:80]!r} runs past its end")
                # `_resolve_auto_dtype` loads float32 as 16 bits.
                total += (end - start) // (2 if tensor.get("dtype") == "F32" else 1)
            case _:
                raise invalid(f"{name} is corrupt: {key[:80]!r} has no valid data_offsets")
    return total


def _json_file(folder: ModelFolder, name: str) -> dict[str, Any]:
    if folder.size(name) > _MAX_JSON_BYTES:
        raise invalid(f"{name} is over {_MAX_JSON_BYTES // MIB} MiB")
    with folder.open(name) as file:
        return _json(file.read(), name)


def _json(text: bytes, name: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"{name} is corrupt: {error}") from None
    if not isinstance(data, dict):
        raise invalid(f"{name} is corrupt: it does not hold a JSON object")
    return data
