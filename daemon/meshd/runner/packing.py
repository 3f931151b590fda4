"""Packs a long run of values as they will be stored, so that the daemon never has to look at one.

It is only a short cut. What it passes over is pickled, and packed by the daemon, with the same result.
"""

from __future__ import annotations

import sys
from functools import lru_cache, partial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BLOCK_VALUES = 2048


def blocks_of(values: list[Any], most: int) -> list[bytes] | None:
    """Each block is that many values in msgpack, one after another. The last may have fewer."""
    blocks = []
    try:
        if len(values) < BLOCK_VALUES or not (make_packer := _packer()):
            return None
        # A new one, since a packer keeps the largest buffer that it has needed.
        packer = make_packer()
        for start in range(0, len(values), BLOCK_VALUES):
            block = values[start : start + BLOCK_VALUES]
            blocks.append(packer.pack(block)[len(packer.pack_array_header(len(block))) :])
            if (most := most - len(blocks[-1])) < 0:
                return None
    except Exception:
        return None
    return blocks


@lru_cache(maxsize=None)
def _packer() -> Any:
    # A program that uses msgpack itself may have patched it, or may return its extension types.
    if "msgpack" in sys.modules:
        return None
    try:
        from msgpack._cmsgpack import Packer
    except ImportError:
        return None
    return partial(Packer, use_bin_type=True, unicode_errors="surrogatepass")
