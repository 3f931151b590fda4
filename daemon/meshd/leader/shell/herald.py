"""Publishes jobs' events, after the leases and replies that came with them."""

import asyncio
import json
from typing import Any

from meshd.bus.driver import Scope
from meshd_protocol.subjects import Subjects

# A short job has ended by then, and has not had to wait for its own events.
_DELAY_SECONDS = 0.025


class Herald:
    def __init__(self, scope: Scope, subjects: Subjects) -> None:
        self._link = scope.link
        self._subjects = subjects
        self._events: list[dict[str, Any]] = []
        scope.at_end(self._publish)

    def announce(self, event: dict[str, Any]) -> None:
        if event["state"].final:
            asyncio.get_running_loop().call_soon(self._publish)
        elif not self._events:
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._publish)
        self._events.append(event)

    def _publish(self) -> None:
        events, self._events = self._events, []
        with self._link.one_write():
            for event in events:
                self._link.publish(self._subjects.events(event["job"]), json.dumps(event).encode())
