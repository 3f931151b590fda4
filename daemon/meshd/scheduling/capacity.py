"""Counts what one member has and what is claimed of it. The leader and the member both use it."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from meshd_protocol.claims import WHOLE, Claim, DeviceClaim
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.needs import Needs

_PLENTY = 1e6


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
        capacity = cls(
            _PLENTY if member.cpus is None else member.cpus, 2**62 if member.memory is None else member.memory
        )
        capacity.used_millicpus, capacity.used_memory = (
            round(member.cpus_claimed * 1000),
            member.memory_claimed,
        )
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
        return all(
            (device := present.pop(each.key, None)) and self.holds(each, device) for each in claim.devices
        )

    def holds(self, claim: DeviceClaim, device: Device) -> bool:
        """Whether the device has that much left."""
        millis, vram = self.millis[claim.key], self.vram[claim.key]
        if millis >= WHOLE or (claim.millis == WHOLE and vram):
            return False
        return millis + claim.millis <= WHOLE and (
            device.memory is None or vram + claim.memory <= max(0, device.memory - device.reserved)
        )

    def setting_aside(self, claim: Claim, devices: Sequence[Device]) -> "Capacity":
        """What is left for others while `claim` waits.

        Memory is held only once its devices are free, and CPUs only once its memory is. So a wait for
        one kind of thing never idles another.
        """
        by_key = {each.key: each for each in devices} if claim.devices else {}
        has_devices = all(each.key in by_key and self.holds(each, by_key[each.key]) for each in claim.devices)
        has_memory = has_devices and self.has(self.free_millicpus, claim.memory)
        left = self.copy()
        left.add(
            Claim(
                millicpus=claim.millicpus * has_memory,
                memory=claim.memory * has_devices,
                devices=claim.devices,
            )
        )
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
