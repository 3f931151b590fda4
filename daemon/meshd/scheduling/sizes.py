"""Rounds requests for memory up, so that jobs of thousands of sizes share a few shapes."""

from bisect import bisect_left, insort

from meshd_protocol.job import JobDocument

# Eight steps to each doubling, so a request grows by an eighth at most.
_KEPT_BITS = 4


class Sizes:
    def __init__(self) -> None:
        self._of_members: list[int] = []

    def add(self, memory: int) -> bool:
        """Notes a member's size. Returns whether it is new."""
        if new := self._at_least(memory) != memory:
            insort(self._of_members, memory)
        return new

    def rounded(self, memory: int) -> int:
        """Never past a member's size, so the same members are eligible."""
        step = 1 << max(0, memory.bit_length() - _KEPT_BITS)
        above = -(-memory // step) * step
        return min(above, self._at_least(memory) or above)

    def _at_least(self, memory: int) -> int | None:
        at = bisect_left(self._of_members, memory)
        return self._of_members[at] if at < len(self._of_members) else None


def asking_for(job: JobDocument, memory: int) -> JobDocument:
    if memory == job.needs.memory:
        return job
    # Not `model_copy`, which would keep what the document has cached.
    fields = {name: getattr(job, name) for name in job.model_fields_set}
    fields["needs"] = job.needs.model_copy(update={"memory": memory})
    return JobDocument.model_construct(**fields)
