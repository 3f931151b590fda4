"""TPU slices: what a type such as `v4-16` stands for, and the labels that a slice's hosts carry."""

import re
from dataclasses import dataclass

SLICE_LABEL = "tpu-slice"
TYPE_LABEL = "tpu-type"
WORKER_LABEL = "tpu-worker"
CHIP_REQUESTS = (1, 2, 4, 8)

_CORES_PER_CHIP = {"v2": 2, "v3": 2, "v4": 2, "v5p": 2, "v5litepod": 1, "v6e": 1, "v7x": 2}
_TYPE = re.compile(r"(?:v|tpu)([0-9]{1,3}[a-z]{0,20})-([0-9]{1,6})")


def generation_of(text: str) -> str | None:
    """Return a slice type's generation, known or not: `v7x` for `tpu7x-16`. None if it is no slice type."""
    match = _TYPE.fullmatch(text.strip().lower())
    return f"v{match[1]}" if match else None


@dataclass(frozen=True)
class SliceType:
    generation: str
    cores: int

    @classmethod
    def parse(cls, text: str) -> "SliceType":
        match = _TYPE.fullmatch(text.strip().lower())
        if not match or not int(match[2]):
            raise ValueError(f"{text[:40]!r} is not a TPU slice's type such as v4-16")
        if (generation := f"v{match[1]}") not in _CORES_PER_CHIP:
            known = ", ".join(_CORES_PER_CHIP)
            raise ValueError(f"unknown TPU generation {generation[:40]!r}; known: {known}")
        return cls(generation, int(match[2]))

    def __str__(self) -> str:
        return f"{self.generation}-{self.cores}"

    @property
    def head_label(self) -> str:
        """The label that only worker 0 of the slice carries."""
        return f"TPU-{self}-head"

    @property
    def chips(self) -> int:
        return max(1, self.cores // _CORES_PER_CHIP[self.generation])

    @property
    def chips_a_host(self) -> int:
        one_host = _CORES_PER_CHIP[self.generation] == 1 and self.chips <= 8
        return self.chips if one_host else min(4, self.chips)

    @property
    def hosts(self) -> int:
        return -(-self.chips // self.chips_a_host)
