"""A machine with accelerators that do not exist: a `host_root`, stand-in tools and a stand-in NVML."""

import importlib.util
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshd.member.devices.probes.base import ProbeHost
from tests.hardware import tables

MIB, GIB = 1 << 20, 1 << 30
KFD = "sys/class/kfd/kfd"
# It prints the file that is named after its arguments.
_TOOL = '#!/bin/sh\nIFS=_\n[ -e "$0.hangs" ] && sleep 600\nexec cat "$0.says.$*"\n'


def card(name: str, **changes: Any) -> dict[str, Any]:
    """An idle NVIDIA card of 24 GiB, whose UUID is `GPU-<name>`."""
    fixed = {"uuid": f"GPU-{name}", "name": "Made-up 24G", "capability": [8, 9], "memory": 24 * GIB}
    return fixed | {"used": 0, "busy": 0} | changes


class Machine:
    def __init__(self, root: Path) -> None:
        self.root = root
        (root / "bin").mkdir(parents=True)
        self.env = {"PATH": f"{root / 'bin'}{os.pathsep}{os.defpath}", "PYTHONPATH": str(root / "lib")}

    def host(self, timeout: float = 60, url: str | None = None, **variables: str) -> ProbeHost:
        return ProbeHost(self.root, timeout, url, self.env | variables)

    def write(self, name: str, text: object = "") -> Path:
        """At once, so that a probe never reads half of it."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / "draft").write_text(str(text))
        return (self.root / "draft").replace(path)

    def says(self, command: str, output: str) -> None:
        tool, *arguments = command.split()
        self.write(f"bin/{tool}.says.{'_'.join(arguments)}", output)
        if not (self.root / "bin" / tool).exists():
            self.write(f"bin/{tool}", _TOOL).chmod(0o755)

    def nvidia(self, *cards: dict[str, Any], **state: Any) -> None:
        self.write("lib/cards.json", json.dumps({"cards": cards} | state))
        if not (self.root / "lib/xids").exists():
            self.write("lib/xids")
            shutil.copy(Path(__file__).with_name("pynvml.py"), self.root / "lib")
            self.write("dev/nvidiactl")

    def xid(self, name: str, number: int) -> None:
        self.write("lib/xids", (self.root / "lib/xids").read_text() + f"GPU-{name} {number}\n")

    def nvml(self) -> Any:
        spec = importlib.util.spec_from_file_location("stand_in_nvml", self.root / "lib/pynvml.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    def amd(self, count: int) -> None:
        """Cards of 16 GiB. Card n is node n + 1, after the CPU's, with `gpu_id` 1000 + n."""
        self.write(f"{KFD}/topology/nodes/0/properties", "cpu_cores_count 8\nsimd_count 0\n")
        for n in range(count):
            node, drm = f"{KFD}/topology/nodes/{n + 1}", f"sys/class/drm/renderD{128 + n}/device"
            self.write(f"{node}/gpu_id", f"{1000 + n}\n")
            self.write(f"{node}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {16 * GIB}\n")
            self.write(f"{drm}/mem_info_vram_used", "0\n")
            self.write(f"{drm}/gpu_busy_percent", "0\n")
            own = f"drm_render_minor {128 + n}\nunique_id {171 + n}\n"
            self.write(f"{node}/properties", "simd_count 416\ngfx_target_version 90010\n" + own)

    def ascend(self, cards: Sequence[int], **changes: Any) -> None:
        self.says("npu-smi info -m", tables.npu_mapping(cards))
        self.says("npu-smi info", tables.npu_info(cards, **changes))

    def adapters(self, state: str, *names: str) -> None:
        for name in names:
            self.write(f"sys/class/net/{name}/operstate", f"{state}\n")

    def tpu(self, chips: int) -> None:
        for n in range(chips):
            self.write(f"dev/accel{n}")

    def vfio(self, group: int, address: str, vendor: str = "0x1ae0", device: str = "0x006f") -> None:
        self.write(f"dev/vfio/{group}")
        self.write(f"sys/kernel/iommu_groups/{group}/devices/{address}/vendor", f"{vendor}\n")
        self.write(f"sys/kernel/iommu_groups/{group}/devices/{address}/device", f"{device}\n")
