"""What someone holds of the fleet, and when that is so much that another may take some of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from meshd_protocol.job import JobDocument
from meshd_protocol.resources import WHOLE, Claim

# In a share of the fleet, a whole device counts as this many CPUs.
_CPUS_A_DEVICE = 8
# A claim of bytes alone names no part of its device.
_MILLIS_BY_BYTES = WHOLE // 2


@dataclass(frozen=True)
class Holdings:
    millicpus: int = 0
    device_millis: int = 0

    @classmethod
    def of(cls, claims: Iterable[Claim]) -> Self:
        millicpus = millis = 0
        for claim in claims:
            millicpus += claim.millicpus
            millis += sum(each.millis or _MILLIS_BY_BYTES for each in claim.devices)
        return cls(millicpus, millis)

    @classmethod
    def least_for(cls, job: JobDocument) -> Self:
        """The least that one running item holds. Only its placement can say how much a model takes."""
        needs = job.slot_needs
        millis = int(needs.gpus * WHOLE + 1e-6) or (_MILLIS_BY_BYTES if needs.device_count else 0)
        return cls(needs.millicpus * job.gang_size, millis * job.gang_size)

    def __add__(self, other: "Holdings") -> "Holdings":
        return Holdings(self.millicpus + other.millicpus, self.device_millis + other.device_millis)

    def __mul__(self, times: int) -> "Holdings":
        return Holdings(self.millicpus * times, self.device_millis * times)

    def __str__(self) -> str:
        counts = (self.millicpus / 1000, "CPU"), (self.device_millis / WHOLE, "device")
        parts = (f"{count:g} {noun}{'' if count == 1 else 's'}" for count, noun in counts if count)
        return " and ".join(parts) or "nothing"

    @property
    def weight(self) -> int:
        return self.millicpus + _CPUS_A_DEVICE * self.device_millis


def far_below(taker: float, wanted: int, giver_after: float) -> bool:
    """Whether one user's standing is so far below another's that the other's items should yield.

    The giver must still stand at twice the taker once it has yielded. That gap is what keeps it from taking
    the slots back.
    """
    return giver_after >= 2 * taker + wanted / 4
