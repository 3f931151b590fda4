"""Which of a member's devices a slot gets, and how much of each."""

from collections.abc import Iterator, Sequence

from meshd.scheduling.capacity import Capacity
from meshd.scheduling.filter import devices_wanted, usable_devices
from meshd_protocol.claims import WHOLE, Claim, DeviceClaim
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.limits import MIB
from meshd_protocol.needs import Needs

# An idle card's driver shows up as others' use. It would bar every claim that adds up to the card's size.
_DRIVER_BYTES = 640 * MIB


def claim_for(job: JobDocument, member: MemberView, capacity: Capacity) -> Claim | None:
    """Returns what one more slot of the job would claim on the member, or None if it does not fit now."""
    needs = job.slot_needs
    if not capacity.has(needs.millicpus, needs.memory):
        return None
    for devices in _choices(job, member, capacity) if needs.device_count else [[]]:
        # Unified memory is RAM too.
        memory = needs.memory + sum(needs.vram for device in devices if device.unified)
        if capacity.has(needs.millicpus, memory):
            parts = [_part_of(device, needs) for device in sorted(devices, key=lambda each: each.index)]
            return Claim(millicpus=needs.millicpus, memory=memory, devices=parts)
    return None


def others_hold(device: Device) -> int:
    others = device.others_memory or 0
    return others if others > _DRIVER_BYTES else 0


def _choices(job: JobDocument, member: MemberView, capacity: Capacity) -> Iterator[list[Device]]:
    """The best set of devices of each backend. A slot never mixes backends."""
    needs = job.slot_needs
    count = devices_wanted(needs, member.name)
    free = [device for device in usable_devices(needs, member) if _has_room(device, needs, capacity)]
    sign = -1 if job.strategy == "binpack" else 1
    # Rounded, so that a flicker in others' use does not reorder idle devices.
    free.sort(key=lambda each: (sign * _fullness(each, capacity), -round(_share(each), 1), each.index))
    for backend in dict.fromkeys(device.backend for device in free):
        devices = [device for device in free if device.backend == backend]
        in_blocks = backend == "tpu" and not needs.devices
        chosen = _neighbours(devices, count) if in_blocks else devices[:count]
        if len(chosen) == count:
            yield chosen


def _part_of(device: Device, needs: Needs) -> DeviceClaim:
    size = max(0, (device.memory or 0) - device.reserved)
    if 0 < needs.gpus < 1:
        millis, memory = max(1, int(needs.gpus * WHOLE + 1e-6)), max(int(size * needs.gpus), needs.vram)
    elif needs.vram and not needs.gpus and size and device.backend != "tpu":
        millis, memory = 0, needs.vram
    else:
        millis, memory = WHOLE, size
    return DeviceClaim(backend=device.backend, index=device.index, millis=millis, memory=memory)


def _has_room(device: Device, needs: Needs, capacity: Capacity) -> bool:
    if capacity.millis[device.key] >= WHOLE or not capacity.holds(_part_of(device, needs), device):
        return False
    if not needs.vram or device.memory is None:
        return True
    # Only stated bytes are checked against others' use. Otherwise any desktop would bar its own card.
    taken = capacity.vram[device.key] + device.reserved + others_hold(device)
    return needs.vram <= device.memory - taken


def _fullness(device: Device, capacity: Capacity) -> float:
    return max(
        capacity.millis[device.key] / WHOLE, capacity.vram[device.key] / device.memory if device.memory else 0
    )


def _share(device: Device) -> float:
    return 1 if device.share is None else device.share


def _neighbours(chips: Sequence[Device], count: int) -> list[Device]:
    """Finds a free aligned block of TPU chips. They work together only in such blocks."""
    for first in chips:
        block = [chip for chip in chips if chip.index // count == first.index // count]
        if len(block) == count:
            return block
    return []
