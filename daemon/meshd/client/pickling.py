"""Turns a caller's functions and inputs into what travels. `runner/objects.py` has the format."""

import dis
import hashlib
import threading
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from meshd.client.modules import OwnModules
from meshd.client.upload import Blob
from meshd.runner import objects
from meshd_protocol.limits import KIB

# A plain input may be this large, and a pickled one travels among the inputs up to the second.
_MAX_PLAIN_BYTES, _MAX_INLINE_BYTES = 480 * KIB, 64 * KIB
_NUMBERS = frozenset((int, float, bool, type(None)))
# On the thread that is pickling, `found` collects the `Shared` objects that it meets.
_pickling = threading.local()


class Shared:
    """What `put` returns. Wherever it is in a function or an input, the function gets the object itself."""

    def __init__(self, mark: dict[str, Any], blobs: list[Blob]) -> None:
        self._mark = mark
        self._blobs = blobs

    def __reduce__(self) -> tuple[Any, ...]:
        if (found := getattr(_pickling, "found", None)) is None:
            raise TypeError("what `put` returns can be pickled only by meshd")
        found += self._blobs
        return objects.load_put, (self._mark,)

    def __deepcopy__(self, _memo: object) -> "Shared":
        return self

    def __repr__(self) -> str:
        return f"<meshd shared object {self._mark[objects.STORED][:12]}>"


class Pickler:
    """Each method adds to `blobs` what has to be uploaded before its result can be used."""

    def __init__(self, editable: Mapping[str, str]) -> None:
        self.modules = OwnModules(editable)

    def input(self, value: Any, blobs: list[Blob]) -> Any:
        if type(value) in _NUMBERS or objects.is_plain(value, _MAX_PLAIN_BYTES):
            return value
        return self.mark(value, blobs)

    def call(self, function: Any, arguments: Any, blobs: list[Blob]) -> dict[str, Any]:
        """The function goes apart from its arguments, so that a large closure is sent once."""
        return {objects.CALL: [self.mark(function, blobs), self.mark(arguments, blobs)]}

    def put(self, value: Any) -> Shared:
        blobs: list[Blob] = []
        mark = self.mark(value, blobs, inline=False)
        return Shared(mark, [each._replace(kept=True) for each in blobs])

    def mark(self, value: Any, blobs: list[Blob], *, inline: bool = True) -> dict[str, Any]:
        """Pickles a value as it is now."""
        outer, _pickling.found = getattr(_pickling, "found", None), blobs
        try:
            pieces = objects.dumps(value)
        finally:
            _pickling.found = outer
        data = b"".join(pieces)
        mark: dict[str, Any] = {objects.PICKLE: data}
        if not inline or len(data) > _MAX_INLINE_BYTES:
            blobs.append(Blob(hashlib.sha256(data).hexdigest(), data))
            mark = {objects.STORED: blobs[-1].sha256}
        names = self.modules.named_in(pieces[1])
        if isinstance(code := getattr(value, "__code__", None), CodeType):
            names += _imported_by(code)
        if archive := self.modules.archive(names):
            blobs.append(archive)
            mark[objects.MODULES] = archive.sha256
        return mark


@lru_cache(maxsize=256)
def _imported_by(code: CodeType) -> tuple[str, ...]:
    """The top-level modules that a function imports as it runs. The caller may never have loaded them."""

    def names(code: CodeType) -> Iterator[str]:
        yield from (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
        for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
            yield from names(inner)

    return tuple(sorted({name.partition(".")[0] for name in names(code)} - {""}))
