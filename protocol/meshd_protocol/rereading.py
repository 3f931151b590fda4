"""Decodes a sender's messages, each of which mostly repeats the last."""

from typing import Any, Generic

from meshd_protocol import codec
from meshd_protocol.models import M, validate


class Rereader(Generic[M]):
    """Decodes one sender's messages, and reuses each field whose bytes are the same as in the last one."""

    def __init__(self, model: type[M]) -> None:
        self._model = model
        self._packed: dict[Any, bytes] = {}
        self._fields: dict[str, Any] = {}

    def decode(self, data: bytes) -> M:
        packed, known = codec.packed_fields(data), self._fields
        fields = {
            name: known[name] if name in known and self._packed.get(name) == value else codec.unpack(value)
            for name, value in packed.items()
        }
        message = validate(self._model, fields)
        self._packed, self._fields = packed, vars(message)
        return message
