"""Decides when a daemon that does not lead should campaign.

The journal's fence decides who wins, so a campaign is never unsafe. This only keeps campaigns rare:
silence counts only while the daemon hears its own echo, and candidates go in turn.
"""

import math
import zlib

from meshd.config.fleet import Timings
from meshd_protocol.messages import Beacon, Incarnation


class Election:
    def __init__(self, me: Incarnation, timings: Timings, now: float, *, alone: bool = False) -> None:
        """A daemon that runs its own bus is most likely `alone` on it, and has nobody to let go first."""
        self._me = me
        self._timings = timings
        self._silent_since = self._last_heard = now
        self._echo_at = now
        self._patience = timings.takeover
        # With no rank from a leader, ids spread the candidates out.
        self._spread = zlib.crc32(me.id.encode()) / 2**32
        self._rank = 0 if alone else 2 * self._spread
        self.beacons = 0

    @property
    def wake_at(self) -> float:
        return self._echo_at

    def next_in_line(self, now: float) -> bool:
        """The leader named this daemon first, and its beacon is late."""
        return self._rank == 0 and now >= self._silent_since + 1.5 * self._timings.beacon

    def beacon(self, beacon: Beacon, now: float) -> None:
        if beacon.leader == self._me:
            return
        order = beacon.successors
        self._rank = order.index(self._me.name) if self._me.name in order else len(order) + self._spread
        self._silent_since = self._last_heard = now
        if beacon.resigned:
            self.hurry(now)
        else:
            self.beacons += 1
            self._patience = self._timings.takeover
            self._echo_at = now + 1.5 * self._timings.beacon

    def hurry(self, now: float, *, after: float = 0) -> None:
        """There is reason to think that nobody leads."""
        self._silent_since = self._last_heard = self._echo_at = now
        self._patience = after

    def tick(self, now: float) -> bool:
        """Returns whether to send an echo."""
        if now < self._echo_at:
            return False
        step = now + self._timings.beacon / 2
        self._echo_at = min(step, self._due) if self._due > now else step
        return True

    def echo(self, now: float) -> float | None:
        """If it is time to campaign, returns how long the leader has been silent."""
        if now - self._last_heard > self._timings.deaf_after:
            self._silent_since = now
        self._last_heard = now
        if now < self._due:
            return None
        silent_for = now - self._silent_since
        self._silent_since, self._patience = now, math.inf
        return silent_for

    def lost(self, now: float) -> None:
        """A campaign failed or a term ended. A rival has time for one beacon before the next try."""
        self.hurry(now, after=1.5 * self._timings.beacon)

    @property
    def _due(self) -> float:
        return self._silent_since + self._patience + self._rank * self._timings.beacon / 2
