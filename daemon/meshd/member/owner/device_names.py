"""The ways that an owner may name one of this machine's devices."""

import re
from collections.abc import Collection

from pydantic import TypeAdapter, ValidationError

from meshd_protocol.claims import device_key
from meshd_protocol.errors import invalid
from meshd_protocol.needs import Backend

_NAME = re.compile(r"(?:(?:(?P<member>.+):)?(?P<backend>[^:]+):)?(?P<index>[0-9]{1,9})")


def device_named(name: str, member: str, keys: Collection[str]) -> str:
    """The one of `keys` that `0`, `cuda:0` or `ws1:cuda:0` means."""
    match = _NAME.fullmatch(name.strip())
    if not match:
        raise invalid(f"{name[:80]!r} is not a device such as 0, cuda:0 or {member}:cuda:0")
    if match["member"] not in (None, member):
        raise invalid(f"{name[:80]!r} is not on this machine, which is {member}; run the command there")
    index = int(match["index"])
    backends = [_backend(match["backend"])] if match["backend"] else {key.split(":")[0] for key in keys}
    meant = sorted(key for backend in backends if (key := device_key(backend, index)) in keys)
    if len(meant) > 1:
        raise invalid(f"{member} has several devices numbered {index}; name one of {', '.join(meant)}")
    if not meant:
        present = ", ".join(sorted(keys, key=lambda key: (key.split(":")[0], len(key), key))) or "none"
        raise invalid(f"{member} has no device {name[:80]!r}; it has {present}")
    return meant[0]


def _backend(name: str) -> str:
    try:
        return TypeAdapter[str](Backend).validate_python(name)
    except ValidationError:
        return name
