"""The limits that a fleet's operator can set. The leader's own configuration is the one that counts."""

from pydantic import Field

from meshd_protocol.models import Written
from meshd_protocol.units import Duration, Size


class Quotas(Written):
    open_jobs: int = Field(50_000, ge=1)
    # Unset, it is the room of the store's larger stream.
    job_bytes: Size | None = None
    retention: Duration = 7 * 86400
    finished_jobs: int = Field(20_000, ge=1)
