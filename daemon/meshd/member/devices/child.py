"""A probe's own process. It answers each line on its input with a reading."""

import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from meshd.member.devices.host import Host
from meshd.member.devices.mask import Mask
from meshd.member.devices.reading import ProbeError, Reading, excerpt
from meshd.member.devices.vendors import PROBES, Probe


def _take(probe: Probe, mask: Mask | None) -> Reading:
    try:
        reading = probe.read()
    except ProbeError as error:
        return Reading.failed(str(error))
    except Exception as error:
        return Reading.failed(f"reading {probe.source} failed: {excerpt(repr(error))}")
    return replace(reading, samples=mask.apply(reading.samples)) if mask else reading


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        for line in sys.stdin.buffer:
            requests.put(line)
    # The daemon is gone. A reading may be stuck, and so may the tools that it started.
    os.killpg(os.getpid(), signal.SIGKILL)


def main(backend: str, root: str, timeout: str, tpu_metadata_url: str) -> None:
    # Whatever a vendor's library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    probe = PROBES[backend](Host(Path(root), float(timeout), tpu_metadata_url or None))
    mask = next((Mask(os.environ[name]) for name in probe.masks if name in os.environ), None)
    requests = queue.SimpleQueue[bytes]()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while requests.get():
        answers.write(_take(probe, mask).to_line())
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
