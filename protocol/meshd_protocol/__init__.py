"""The wire format of meshd: models, ranges, subjects and the codec. No I/O.

The wire itself is public and is described in docs/protocol.md. These Python modules are internal.
"""

__all__: list[str] = []
