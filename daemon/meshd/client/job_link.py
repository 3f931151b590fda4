"""Requests about one job, and what their answers have shown of it."""

from collections.abc import AsyncGenerator
from typing import Any, Self

from meshd.client.connection import Connection
from meshd_protocol.answers import Accepted, JobStatus
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.job import JobState
from meshd_protocol.models import validate


class JobLink:
    def __init__(self, connection: Connection, job_id: int) -> None:
        self.id = job_id
        self.connection = connection
        self.reason: str | None = None
        self.ended = False
        # Set by a `map` that has given all of its values, if they are worth deleting from the store.
        self.consumed = False
        # It has an idempotency key, so it may be asked for again.
        self.keyed = False
        self._told: str | None = None
        self._warned: str | None = None
        self._submitted_at: float | None = None

    @classmethod
    def accepted(cls, connection: Connection, answer: Accepted) -> Self:
        """A new job. If it cannot run, that is told at once."""
        job = cls(connection, answer.job)
        job.reason = answer.reason
        job.tell(answer.state or JobState.WAITING, answer.reason)
        return job

    async def status(self) -> JobStatus:
        return self.noted(validate(JobStatus, await self.call("status")))

    async def cancel(self) -> JobStatus:
        if self._submitted_at is not None:
            # The id must still be this job's, and not one that a wiped store gave to someone else.
            await self.status()
        return self.noted(validate(JobStatus, await self.call("cancel")))

    async def chunks(self, name: str, count: int) -> AsyncGenerator[bytes, None]:
        """Those of a stored object. Only a few travel at a time, over all of a client's downloads."""
        for number in range(count):
            async with self.connection.downloading:
                answer = await self.call("download", following=True, object=name, chunk=number)
            yield answer["data"]

    async def call(self, verb: str, *, following: bool = False, **fields: Any) -> dict[str, Any]:
        try:
            return await self.connection.call(verb, {"job": self.id, **fields}, following=following)
        except MeshdError as error:
            if following and error.code == ErrorCode.UNKNOWN_JOB and self._submitted_at is not None:
                self.ended = True
                raise MeshdError(
                    ErrorCode.RESULTS_LOST, f"the job is gone from the fleet ({error})"
                ) from None
            raise

    def noted(self, status: JobStatus, *, following: bool = False) -> JobStatus:
        if self._submitted_at not in (None, status.submitted_at):
            raise self.replaced()
        if following:
            self.tell(status.state, status.reason)
            if status.warning not in (None, self._warned):
                self._warned = status.warning
                self.connection.notify(f"job {self.id}: {status.warning}")
        self._submitted_at, self.reason, self.ended = status.submitted_at, status.reason, status.state.final
        return status

    def tell(self, state: JobState, reason: str | None) -> None:
        if reason not in (None, self._told) and not state.final:
            self._told = reason
            self.connection.notify(f"job {self.id} is {state}: {reason}")

    def replaced(self) -> MeshdError:
        self.ended = True
        return MeshdError(
            ErrorCode.RESULTS_LOST,
            f"job {self.id} is gone: the store was wiped or rolled back, and reused its id",
        )
