"""What one member has, what is claimed of it, and which of its devices one more slot would get."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from meshd.scheduling.filter import devices_wanted, usable_devices
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.limits import MIB
from meshd_protocol.resources import WHOLE, Claim, DeviceClaim, Needs

_PLENTY = 1e6
# An idle card's driver shows up as others' use. It would bar every claim that adds up to the card's size.
_DRIVER_BYTES = 640 * MIB


def claim_of(needs: Needs) -> Claim:
    """The claim of a lease that names none."""
    return _plain_claim(needs.millicpus, needs.memory)


@lru_cache(maxsize=256)
def _plain_claim(millicpus: int, memory: int) -> Claim:
    return Claim(millicpus=millicpus, memory=memory)


class Capacity:
    def __init__(self, cpus: float, memory: int) -> None:
        self.resize(cpus, memory)
        self.used_millicpus = 0
        self.used_memory = 0
        # By device key.
        self.millis: Counter[str] = Counter()
        self.vram: Counter[str] = Counter()
        self.ports: Counter[int] = Counter()

    @classmethod
    def of(cls, member: MemberView) -> "Capacity":
        """Reads it from a member of a fleet file, in which what is unknown is no limit."""
        cpus = _PLENTY if member.cpus is None else member.cpus
        capacity = cls(cpus, 2**62 if member.memory is None else member.memory)
        capacity.used_millicpus = round(member.cpus_claimed * 1000)
        capacity.used_memory = member.memory_claimed
        capacity.millis.update({each.key: each.claimed_millis for each in member.devices})
        capacity.vram.update({each.key: each.claimed for each in member.devices})
        return capacity

    def resize(self, cpus: float, memory: int) -> None:
        self.millicpus, self.memory = round(cpus * 1000), memory

    @property
    def free_millicpus(self) -> int:
        return self.millicpus - self.used_millicpus

    def has(self, millicpus: int, memory: int) -> bool:
        return millicpus <= self.free_millicpus and (not memory or self.used_memory + memory <= self.memory)

    def add(self, claim: Claim) -> None:
        self._count(claim, 1)

    def remove(self, claim: Claim) -> None:
        self._count(claim, -1)

    def admits(self, claim: Claim, devices: Sequence[Device]) -> bool:
        if not self.has(claim.millicpus, claim.memory):
            return False
        if claim.port is not None and claim.port in self.ports:
            return False
        if not claim.devices:
            return True
        present = {each.key: each for each in devices if each.healthy and not each.unavailable}
        # Popped, so that a claim cannot name one device twice.
        claimed = ((each, present.pop(each.key, None)) for each in claim.devices)
        return all(device and self.holds(each, device) for each, device in claimed)

    def holds(self, claim: DeviceClaim, device: Device) -> bool:
        """Whether the device has that much left."""
        millis, vram = self.millis[claim.key], self.vram[claim.key]
        if millis >= WHOLE or (claim.millis == WHOLE and vram):
            return False
        vram_fits = device.memory is None or vram + claim.memory <= max(0, device.memory - device.reserved)
        return vram_fits and millis + claim.millis <= WHOLE

    def setting_aside(self, claim: Claim, devices: Sequence[Device]) -> "Capacity":
        """What is left for others while `claim` waits.

        Memory is held only once its devices are free, and CPUs only once its memory is. So a wait for
        one kind of thing never idles another.
        """
        by_key = {each.key: each for each in devices} if claim.devices else {}
        has_devices = all(each.key in by_key and self.holds(each, by_key[each.key]) for each in claim.devices)
        has_memory = has_devices and self.has(self.free_millicpus, claim.memory)
        left = self.copy()
        millicpus, memory = claim.millicpus * has_memory, claim.memory * has_devices
        left.add(Claim(millicpus=millicpus, memory=memory, devices=claim.devices))
        return left

    def copy(self) -> "Capacity":
        twin = Capacity(self.millicpus / 1000, self.memory)
        twin.used_millicpus, twin.used_memory = self.used_millicpus, self.used_memory
        if self.millis or self.ports:
            twin.millis, twin.vram, twin.ports = self.millis.copy(), self.vram.copy(), self.ports.copy()
        return twin

    def _count(self, claim: Claim, sign: int) -> None:
        self.used_millicpus += sign * claim.millicpus
        self.used_memory += sign * claim.memory
        for each in claim.devices:
            self.millis[each.key] += sign * each.millis
            self.vram[each.key] += sign * each.memory
        if claim.port is not None:
            self.ports[claim.port] += sign
            if not self.ports[claim.port]:
                del self.ports[claim.port]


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


def slots_for(job: JobDocument, member: MemberView) -> int:
    """How many items of the job the member could run at once, if it had nothing else to do."""
    if not member.up or member.cpus is None or (job.members and member.name not in job.members):
        return 0
    capacity, slots = Capacity(member.cpus, member.memory or 2**62), 0
    while claim := claim_for(job, member, capacity):
        capacity.add(claim)
        slots += 1
    return slots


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
    taken = capacity.vram[device.key] + max(device.reserved, others_hold(device))
    return needs.vram <= device.memory - taken


def _fullness(device: Device, capacity: Capacity) -> float:
    of_memory = capacity.vram[device.key] / device.memory if device.memory else 0
    return max(capacity.millis[device.key] / WHOLE, of_memory)


def _share(device: Device) -> float:
    return 1 if device.share is None else device.share


def _neighbours(chips: Sequence[Device], count: int) -> list[Device]:
    """Finds a free aligned block of TPU chips. They work together only in such blocks."""
    for first in chips:
        block = [chip for chip in chips if chip.index // count == first.index // count]
        if len(block) == count:
            return block
    return []
