"""The clock for every time-out. It is monotonic, and counts the time that the machine slept."""

import time

# The runner cannot import meshd, and reads the same clock in `runner/channel.py`.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def now() -> float:
    return time.clock_gettime(_CLOCK)
