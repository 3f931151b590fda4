"""Every subject that a fleet uses."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote

from pydantic import Field

DEFAULT_FLEET = "meshd"
FleetName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]


def escape(name: str) -> str:
    """Percent-encode a member's name as one subject token."""
    return quote(name, safe="").replace(".", "%2E").replace("~", "%7E")


def is_inbox(subject: str) -> bool:
    """Whether a reply may go there. The caller chooses the subject, and could name one of ours."""
    tokens = subject.split(".")
    literal = {"", "*", ">"}.isdisjoint(tokens)
    return literal and subject.startswith(("_INBOX", "_R_.")) and len(subject) <= 256


@dataclass(frozen=True)
class Subjects:
    fleet: str = DEFAULT_FLEET

    @property
    def submit(self) -> str:
        return f"{self.fleet}.submit"

    @property
    def leader(self) -> str:
        return f"{self.fleet}.leader"

    @property
    def journal(self) -> str:
        return f"{self.fleet}.store.journal"

    def api(self, verb: str) -> str:
        return f"{self.fleet}.api.{verb}"

    def member(self, topic: str, name: str) -> str:
        """`topic` is heartbeat, busy, inventory, perf, sized, lease, size or tail."""
        return f"{self.fleet}.{topic}.{escape(name)}"

    def every_member(self, topic: str) -> str:
        return f"{self.fleet}.{topic}.*"

    def picks(self, job: int) -> str:
        return f"{self.fleet}.picks.{job}"

    def events(self, job: int) -> str:
        return f"{self.fleet}.events.{job}"

    def echo(self, token: str) -> str:
        return f"{self.fleet}.echo.{token}"

    def results(self, job_token: str) -> str:
        return f"{self.fleet}.store.results.{job_token}"

    def object(self, *path: str) -> str:
        return ".".join((self.fleet, "store.object", *path))

    def snapshot(self, *path: str) -> str:
        return ".".join((self.fleet, "store.snapshot", *path))
