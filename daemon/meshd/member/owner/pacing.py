"""Spaces out the starts of leases while a machine's owner wants every core.

Items then get next to no CPU. But the daemon and the bus run at normal priority, and a stream of very short
leases would have them take several times what the items do.
"""

# Of the machine's CPUs, the share that other programs use.
_CROWDED = 0.9
_SECONDS_A_LEASE = 0.5


class StartPacer:
    def __init__(self, slots: int) -> None:
        self._interval = _SECONDS_A_LEASE / max(1, slots)
        self._crowded = False
        self._next_at = 0.0

    def observe(self, *, busy: bool, others_cpu: float) -> None:
        self._crowded = busy and others_cpu >= _CROWDED

    def take_turn(self, now: float) -> float:
        """Returns how long a lease has to wait before it starts."""
        if not self._crowded:
            return 0
        # A lease that was stopped while it waited leaves its turn unused, so turns must not pile up.
        starts_at = min(max(now, self._next_at), now + _SECONDS_A_LEASE)
        self._next_at = starts_at + self._interval
        return starts_at - now
