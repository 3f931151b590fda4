"""The main program of a probe's child process. It answers each line on its input with a reading.

The line is a JSON list of the devices that are out of the pool for a fault.
"""

import json
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from meshd.member.devices.probes.base import Probe, ProbeError, ProbeHost, excerpt, whole_number
from meshd.member.devices.probes.reading import ProbeReading, Sample
from meshd.member.devices.probes.registry import PROBES


class VisibilityMask:
    """Limits devices to those in the daemon's own visibility variable, which the vendors' tools ignore.

    An entry is a number, or the start of a UUID. As in CUDA, the list ends at one that names nothing.
    """

    def __init__(self, text: str) -> None:
        self._entries = [entry.strip() for entry in text.split(",")]
        # An entry keeps its first meaning, so that a card that vanishes does not let in its neighbour.
        self._resolved: dict[str, str] = {}

    def apply(self, samples: list[Sample]) -> list[Sample]:
        for entry in self._entries:
            if entry not in self._resolved:
                if not (identity := _resolve(entry, samples)):
                    break
                self._resolved[entry] = identity
        admitted = set(self._resolved.values())
        return [replace(each, built_in=False) for each in samples if {each.identity, each.parent} & admitted]


def _resolve(entry: str, samples: list[Sample]) -> str | None:
    """The identity of the one device, or card of slices, that an entry of the mask names."""
    if (number := whole_number(entry)) is not None:
        found = [sample for sample in samples if sample.ordinal == number]
        # CUDA's number is a card's, with all of its slices.
        return (found[0].parent if len(found) > 1 else found[0].identity) if found else None
    named = {
        each.parent if each.parent and each.parent.startswith(entry) else each.identity
        for each in samples
        if any(uuid and uuid.startswith(entry) for uuid in (each.parent, each.uuid))
    }
    return named.pop() if entry and len(named) == 1 else None


def _read(probe: Probe, mask: VisibilityMask | None) -> ProbeReading:
    try:
        reading = probe.read()
    except ProbeError as error:
        return ProbeReading.failed(str(error))
    except Exception as error:
        return ProbeReading.failed(f"reading {probe.source} failed: {excerpt(repr(error))}")
    return replace(reading, samples=mask.apply(reading.samples)) if mask else reading


def _forward_requests(requests: queue.SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        for line in sys.stdin.buffer:
            requests.put(line)
    # The daemon is gone. A reading may be stuck, and so may the tools that it started.
    os.killpg(os.getpid(), signal.SIGKILL)


def main(backend: str, root: str, timeout: str, tpu_metadata_url: str) -> None:
    # Whatever a vendor's library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    probe = PROBES[backend](ProbeHost(Path(root), float(timeout), tpu_metadata_url or None))
    masks = [VisibilityMask(os.environ[name]) for name in probe.mask_variables if name in os.environ]
    mask = masks[0] if masks else None
    requests = queue.SimpleQueue[bytes]()
    threading.Thread(target=_forward_requests, args=(requests,), daemon=True).start()
    while request := requests.get():
        answers.write(_read(probe, mask).to_line())
        answers.flush()
        if broken := json.loads(request):
            probe.let_go_of(broken)


if __name__ == "__main__":
    main(*sys.argv[1:])
