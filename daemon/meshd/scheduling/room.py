"""What is claimed of one member. The leader and the member both count with this, so they agree."""

from collections import Counter
from collections.abc import Sequence

from meshd_protocol.claims import WHOLE, Claim, DeviceClaim
from meshd_protocol.fleet import Device
from meshd_protocol.job import Needs


def claim_of(needs: Needs) -> Claim:
    """The claim of a lease that names none."""
    return Claim(millicpus=needs.millicpus, memory=needs.memory)


class Room:
    def __init__(self, cpus: float, memory: int) -> None:
        self.millicpus = round(cpus * 1000)
        self.memory = memory
        self.used_millicpus = 0
        self.used_memory = 0
        # By device key.
        self.millis: Counter[str] = Counter()
        self.vram: Counter[str] = Counter()
        self.ports: Counter[int] = Counter()

    @property
    def free_millicpus(self) -> int:
        return self.millicpus - self.used_millicpus

    @property
    def free_memory(self) -> int:
        return self.memory - self.used_memory

    def add(self, claim: Claim) -> None:
        self._count(claim, 1)

    def remove(self, claim: Claim) -> None:
        self._count(claim, -1)

    def admits(self, claim: Claim, devices: Sequence[Device]) -> bool:
        if claim.millicpus > self.free_millicpus or claim.memory > self.free_memory:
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
        if millis == WHOLE or (claim.millis == WHOLE and vram):
            return False
        return millis + claim.millis <= WHOLE and (
            device.memory is None or vram + claim.memory <= device.memory
        )

    def copy(self) -> "Room":
        twin = Room(self.millicpus / 1000, self.memory)
        twin.used_millicpus, twin.used_memory = self.used_millicpus, self.used_memory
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
