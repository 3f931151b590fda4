"""`[timings]` and `[limits]`: the settings that concern a whole fleet."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from meshd_protocol.models import InputModel
from meshd_protocol.units import Duration, Size

Period = Annotated[Duration, Field(gt=0)]


class Timings(InputModel):
    heartbeat: Period = 1
    lost_after: Period = 4
    beacon: Period = 0.5
    takeover: Period = 2
    # Outlasts a JetStream election, which stops writes for up to 7 s.
    journal_patience: Period = 10
    lease: Period = 15
    # How long an attached job's client may be silent before no item starts, and before the job is cancelled.
    client_silence: Period = 30
    client_patience: Period = 86400

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        rules = {
            "lost_after is at least three heartbeats": self.lost_after / (3 * self.heartbeat),
            "takeover is at least three beacons": self.takeover / (3 * self.beacon),
            "lost_after is at least takeover": self.lost_after / self.takeover,
            "journal_patience is at least takeover": self.journal_patience / self.takeover,
            "client_patience is at least client_silence": self.client_patience / self.client_silence,
            "lease is at least lost_after plus takeover": self.lease / (self.lost_after + self.takeover),
        }
        if broken := [rule for rule, ratio in rules.items() if round(ratio, 9) < 1]:
            raise ValueError(f"timings must agree: {'; '.join(broken)}")
        return self

    @property
    def margin(self) -> float:
        """Extra seconds to wait after a lease runs out, for clock drift and for killing its item."""
        return max(1.0, self.lease / 8)

    @property
    def deaf_after(self) -> float:
        """Seconds without any message, even its own echo, after which a daemon stops counting silence."""
        return 2.5 * self.beacon


class Quotas(InputModel):
    open_jobs: int = Field(50_000, ge=1)
    # Unset, it is the size of the store's larger stream.
    job_bytes: Size | None = None
    retention: Duration = 7 * 86400
    finished_jobs: int = Field(20_000, ge=1)
