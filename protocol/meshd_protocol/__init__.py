"""The wire format of meshd: models, ranges, subjects and the codec. No I/O.

The wire itself is public and is described in docs/protocol.md. These Python modules are internal.
Start with `job` (what a user submits), `api` and `answers` (client and leader), `messages` (leader and
members), and `journal` and `results` (what is stored). A class's name and docstring reach `meshd schema`.
"""

__all__: list[str] = []
