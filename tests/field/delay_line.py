"""Delays packets between two TAP devices, for kernels without netem.

`python -m tests.field.delay_line NAME NAME SECONDS` makes the devices, which last as long as it runs.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def _tap(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return device


def main(one: int, other: int, delay: float) -> None:
    across, packets = {one: other, other: one}, deque()
    while True:
        wait = max(0, packets[0][0] - time.monotonic()) if packets else None
        for device in select.select(list(across), [], [], wait)[0]:
            with suppress(BlockingIOError):
                while True:
                    packets.append((time.monotonic() + delay, across[device], os.read(device, 1 << 16)))
        while packets and packets[0][0] <= time.monotonic():
            # A device takes nothing until it is up.
            with suppress(OSError):
                os.write(*packets.popleft()[1:])


if __name__ == "__main__":
    main(_tap(sys.argv[1]), _tap(sys.argv[2]), float(sys.argv[3]))
