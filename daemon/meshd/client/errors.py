"""What `map` raises when it cannot give the next value."""

from typing import Any

from meshd_protocol.answers import JobStatus
from meshd_protocol.errors import MeshdError


class ItemFailedError(MeshdError):
    """An item used all of its attempts. `record` is its result record."""

    def __init__(self, job: int, record: dict[str, Any]) -> None:
        where = f"item {record['index']} of job {job} failed on {record['member']}"
        traceback = record.get("stderr", "")[-8000:]
        super().__init__("item_failed", f"{where}: {record.get('error')}\n{traceback}".rstrip())
        self.job = job
        self.record = record

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.job, self.record)


class JobFailedError(MeshdError):
    """The job ended before all of its items had run. `status` says how."""

    def __init__(self, status: JobStatus) -> None:
        because = f": {status.reason}" if status.reason else ""
        super().__init__("job_failed", f"job {status.id} ended {status.state}{because}")
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status,)
