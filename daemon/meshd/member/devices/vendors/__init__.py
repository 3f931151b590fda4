"""One probe for each vendor. They use the standard library alone, so their processes stay small."""

from typing import ClassVar, Protocol

from meshd.member.devices.host import Host
from meshd.member.devices.reading import Reading
from meshd.member.devices.vendors.amd import Amd
from meshd.member.devices.vendors.apple import Apple
from meshd.member.devices.vendors.ascend import Ascend
from meshd.member.devices.vendors.mthreads import MooreThreads
from meshd.member.devices.vendors.nvidia import Nvidia
from meshd.member.devices.vendors.tpu import Tpu


class Probe(Protocol):
    # What it asks, as a reason names it.
    source: ClassVar[str]
    # The first of these variables that the daemon itself has limits the devices that it offers.
    masks: ClassVar[tuple[str, ...]]

    def __init__(self, host: Host) -> None: ...

    def detect(self) -> bool:
        """Whether the hardware may be here. It starts no process and loads no library."""

    def read(self) -> Reading:
        """May hang or crash, so it runs in a process of its own. Raises `ProbeError`."""


PROBES: dict[str, type[Probe]] = {
    "cuda": Nvidia,
    "rocm": Amd,
    "npu": Ascend,
    "musa": MooreThreads,
    "mps": Apple,
    "tpu": Tpu,
}
