"""The probe of each backend in `meshd_protocol.resources.BACKENDS`."""

from meshd.member.devices.probes.amd import AmdProbe
from meshd.member.devices.probes.apple import AppleProbe
from meshd.member.devices.probes.ascend import AscendProbe
from meshd.member.devices.probes.base import Probe
from meshd.member.devices.probes.mthreads import MooreThreadsProbe
from meshd.member.devices.probes.nvidia import NvidiaProbe
from meshd.member.devices.probes.tpu import TpuProbe

PROBES: dict[str, type[Probe]] = {
    "cuda": NvidiaProbe,
    "rocm": AmdProbe,
    "npu": AscendProbe,
    "musa": MooreThreadsProbe,
    "mps": AppleProbe,
    "tpu": TpuProbe,
}
