"""Encodes and decodes messages. Daemons speak msgpack; a client is answered in the format it asked in.

Text keeps lone surrogates, so a file name that is not UTF-8 comes out as it went in.
"""

import base64
import json
import math
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from typing import Any, Generic

import msgpack
from pydantic import BaseModel

from meshd_protocol import limits
from meshd_protocol.errors import invalid, over_limit
from meshd_protocol.models import M, validate

_BIG_INTEGER = 1
_CONTAINERS = (dict, list, tuple)
_MSGPACK_MAP_STARTS = {*range(0x80, 0x90), 0xDE, 0xDF}
_TOO_DEEP = f"the document is nested deeper than the limit of {limits.NESTING}"


class Format(Enum):
    JSON = "JSON"
    MSGPACK = "msgpack"


def pack(data: object) -> bytes:
    try:
        return msgpack.packb(data, default=_packable, unicode_errors="surrogatepass")
    except (TypeError, ValueError) as error:
        raise invalid(str(error)) from None


def packer() -> Callable[[object], bytes]:
    """Like `pack` for plain data, and quicker for many small values. It is for one thread."""
    return msgpack.Packer(default=_packable, unicode_errors="surrogatepass").pack


def pack_as_read(values: Iterable[object]) -> tuple[int, bytes]:
    """Return the count of `values` and their packed list. Each is packed as read, as it may be reused."""
    packer = msgpack.Packer(default=_packable, unicode_errors="surrogatepass", autoreset=False)
    add, count = packer.pack, 0
    for count, value in enumerate(values, 1):  # noqa: B007
        try:
            add(value)
        except (TypeError, ValueError) as error:
            raise invalid(str(error)) from None
    return count, msgpack.Packer().pack_array_header(count) + packer.bytes()


def pack_entries(values: list[Any]) -> bytes:
    """Pack a list without its header, for `pack_with`."""
    return pack(values)[len(msgpack.Packer().pack_array_header(len(values))) :]


def pack_with(fields: dict[str, object], key: str, packed: list[bytes], count: int) -> bytes:
    """Pack a map of `fields`, with under `key` a list of `count` entries that are packed already."""
    packer = msgpack.Packer()
    parts = [pack(part) for pair in fields.items() for part in pair]
    head = [packer.pack_map_header(len(fields) + 1), *parts, pack(key), packer.pack_array_header(count)]
    return b"".join((*head, *packed))


def unpack(data: bytes) -> Any:
    try:
        try:
            return _unpackb(data)
        except TypeError:
            # A list as a key. Only then is each map built in Python, with its keys made tuples.
            return _unpackb(data, object_pairs_hook=_map_with_tuple_keys)
    except msgpack.StackError:
        raise over_limit(_TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise invalid(f"not valid msgpack: {str(error) or 'unknown type'}") from None


def packed_fields(data: bytes) -> dict[Any, bytes]:
    """Split a packed map into its keys and its values, which stay packed."""
    reader = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    reader.feed(data)
    fields = {}
    try:
        for _ in range(reader.read_map_header()):
            name, start = reader.unpack(), reader.tell()
            reader.skip()
            fields[name] = data[start : reader.tell()]
    except (TypeError, ValueError, msgpack.UnpackException):
        raise invalid("not a valid msgpack map") from None
    return fields


def encode(message: BaseModel) -> bytes:
    return pack(message.model_dump(exclude_none=True))


def decode(model: type[M], data: bytes) -> M:
    return validate(model, unpack(data))


def format_of(data: bytes) -> Format:
    """Tell a request's format by its first byte: no JSON text begins as a msgpack map does."""
    return Format.MSGPACK if data and data[0] in _MSGPACK_MAP_STARTS else Format.JSON


def load(data: bytes) -> Any:
    """Decode what a client sent, in either format."""
    document = unpack(data) if format_of(data) is Format.MSGPACK else load_json(data)
    check_nesting(document)
    return document


def load_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise over_limit(_TOO_DEEP) from None
    except ValueError as error:
        raise invalid(f"not valid JSON: {error}") from None


def dump(data: object, form: Format) -> bytes:
    return pack(data) if form is Format.MSGPACK else to_json(data).encode()


def to_json(data: object) -> str:
    """Encode any value from `unpack` as strict JSON: bytes become base64, NaN and infinities null."""
    return json.dumps(_jsonable(data))


def check_nesting(document: object) -> None:
    level: list[Any] = [document]
    for _ in range(limits.NESTING + 1):
        # By type first, which runs no Python for each of a million plain inputs.
        if not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, level))):
            return
        containers = [value for value in level if isinstance(value, _CONTAINERS)]
        level = []
        for each in containers:
            level += each.values() if isinstance(each, dict) else each
    raise over_limit(_TOO_DEEP)


def _packable(value: object) -> object:
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent; use numbers, text, bytes, lists and dicts")


def _unpack_extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension type {code}")
    return int.from_bytes(data, signed=True)


_unpackb = partial(
    msgpack.unpackb, strict_map_key=False, unicode_errors="surrogatepass", ext_hook=_unpack_extension
)


def _map_with_tuple_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_hashable(key) if type(key) is list else key: value for key, value in pairs}


def _hashable(key: object) -> object:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _jsonable(value: object) -> object:
    if isinstance(value, dict):
        return dict(zip(map(_json_key, value), map(_jsonable, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, int) and value.bit_length() > 14_000:
        # Python refuses to print an integer of more than 4,300 decimal digits.
        return hex(value)
    return value.to_unix() if isinstance(value, msgpack.Timestamp) else value


def _json_key(key: object) -> str:
    plain = _jsonable(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


class Rereader(Generic[M]):
    """Decodes one sender's messages, and reuses each field whose bytes are the same as in the last one."""

    def __init__(self, model: type[M]) -> None:
        self._model = model
        self._packed: dict[Any, bytes] = {}
        self._fields: dict[str, Any] = {}

    def decode(self, data: bytes) -> M:
        packed, known = packed_fields(data), self._fields
        fields = {
            name: known[name] if name in known and self._packed.get(name) == value else unpack(value)
            for name, value in packed.items()
        }
        message = validate(self._model, fields)
        self._packed, self._fields = packed, vars(message)
        return message
