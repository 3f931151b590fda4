"""AMD's cards and their partitions, from sysfs."""

import re
from collections import Counter
from dataclasses import replace

from meshd.member.devices.probes.base import Probe, fraction, whole_number
from meshd.member.devices.probes.reading import ProbeReading, Process, Sample, checked_memory, unreadable

_NODES = "sys/class/kfd/kfd/topology/nodes"
_PROCESSES = "sys/class/kfd/kfd/proc"
# The graphics of Ryzen processors, by `gfx_target_version`. Firmware may lend them several GiB of RAM.
_BUILT_IN_TARGETS = {90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110502, 110503}
# No card has less.
_MIN_CARD_BYTES = 1 << 30


class AmdProbe(Probe):
    source = "the amdgpu driver"
    mask_variables = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")

    def detect(self) -> bool:
        return self._host.exists(_NODES)

    def read(self) -> ProbeReading:
        nodes, note = self._gpu_nodes()
        # The partitions of one card share its id.
        parts = Counter(properties.get("unique_id") for properties in nodes.values())
        samples = []
        for ordinal, (node, properties) in enumerate(nodes.items()):
            card = properties.get("unique_id")
            samples.append(self._sample(node, ordinal, properties, partition=bool(card) and parts[card] > 1))
        faults = {each.parent: each.fault for each in samples if each.parent and each.fault}
        samples = [replace(each, fault=faults.get(each.parent or "", each.fault)) for each in samples]
        return ProbeReading(samples, note=note, partial=bool(note))

    def _gpu_nodes(self) -> tuple[dict[int, dict[str, int]], str | None]:
        nodes: dict[int, dict[str, int]] = {}
        for node in self._host.list_numbers(_NODES):
            # A container is refused the nodes of cards that it was not given, and ROCR skips them too.
            if (text := self._host.read_text(f"{_NODES}/{node}/properties")) is None:
                continue
            properties = _properties(text)
            is_gpu = properties.get("simd_count", self._host.read_number(f"{_NODES}/{node}/gpu_id"))
            if is_gpu is None:
                # ROCR counts GPUs in this order, so the numbers of the rest are in doubt as well.
                return nodes, f"/{_NODES}/{node}/properties is garbled or cut short"
            if is_gpu:
                nodes[node] = properties
        return nodes, None

    def _sample(self, node: int, ordinal: int, properties: dict[str, int], *, partition: bool) -> Sample:
        host, minor = self._host, properties.get("drm_render_minor")
        render = f"node{node}" if minor is None else f"renderD{minor}"
        drm = f"sys/class/drm/{render}/device"
        uuid = f"GPU-{properties['unique_id']:016x}" if properties.get("unique_id") else None
        bank = _properties(host.read_text(f"{_NODES}/{node}/mem_banks/0/properties") or "")
        sizes = (bank.get("size_in_bytes"), host.read_number(f"{drm}/mem_info_vram_total"))
        # The figures in drm/ are those of the whole card, which says nothing of one partition.
        used_text = None if partition else host.read_text(f"{drm}/mem_info_vram_used")
        busy_text = None if partition else host.read_text(f"{drm}/gpu_busy_percent")
        size = next(filter(None, sizes), properties.get("local_mem_size"))
        used, total = checked_memory(whole_number(used_text), size)
        busy = fraction(whole_number(busy_text))
        # A file that is missing is a figure that this card does not have.
        warning = unreadable(
            "sysfs", memory=total if used_text is None else used, utilisation=0 if busy_text is None else busy
        )
        # With neither figures nor a list, an empty list would pass for an idle card.
        listed = used is not None or busy is not None or host.exists(_PROCESSES)
        errors = re.search(r"^ue: *([0-9]{1,18})$", host.read_text(f"{drm}/ras/umc_err_count") or "", re.M)
        target = properties.get("gfx_target_version")
        names = (host.read_value(f"{drm}/product_name"), _gfx(target) if target else "")
        return Sample(
            render,
            ordinal,
            ordinal,
            name=" ".join(filter(None, names)) or host.read_value(f"{_NODES}/{node}/name") or "AMD GPU",
            uuid=f"{uuid}-{render}" if partition else uuid,
            parent=uuid if partition else None,
            unified=bool(properties.get("cpu_cores_count")),
            built_in=target in _BUILT_IN_TARGETS
            or any(0 < (each or 0) < _MIN_CARD_BYTES for each in (size, sizes[1])),
            memory=total,
            memory_used=used,
            utilization=busy,
            processes=self._processes(host.read_number(f"{_NODES}/{node}/gpu_id")) if listed else None,
            fault=f"uncorrected ECC errors: {errors[1]}" if errors and int(errors[1]) else None,
            warning=warning,
        )

    def _processes(self, gpu: int | None) -> list[Process] | None:
        pids = self._host.list_numbers(_PROCESSES)
        if gpu is None and pids:
            return None
        held = ((pid, self._host.read_number(f"{_PROCESSES}/{pid}/vram_{gpu}")) for pid in pids)
        return [Process(pid, memory) for pid, memory in held if memory]


def _properties(text: str) -> dict[str, int]:
    """Parse a properties file. A line without its newline may have lost digits, and is skipped."""
    return {name: int(value) for name, value in re.findall(r"^(\w+) ([0-9]{1,20})\n", text, re.M)}


def _gfx(version: int) -> str:
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
