"""Every subject that a fleet uses."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote, unquote

from pydantic import Field

DEFAULT_FLEET = "meshd"
FleetName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]


def escape(name: str) -> str:
    """Percent-encode a member's or a person's name as one subject token."""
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

    @property
    def logins(self) -> str:
        return f"{self.fleet}.logins.all"

    @property
    def logins_held(self) -> str:
        return f"{self.fleet}.logins.held"

    @property
    def growth(self) -> str:
        """Where the bus's first host answers those that are to be its second and third."""
        return f"{self.fleet}.growth"

    def sent_by(self, person: str | None) -> "Subjects":
        """Where the bus puts what a person sends. None is everyone."""
        return Subjects(f"{self.fleet}.from.{'*' if person is None else escape(person)}")

    def sent_to(self, person: str) -> "Subjects":
        """Where the bus takes what a person hears from."""
        return Subjects(f"{self.fleet}.to.{escape(person)}")

    def caller(self, subject: str) -> str | None:
        """The person who sent a message, as the bus vouches. None for one of the daemons' own account."""
        _, kind, *rest = subject.split(".")
        return unquote(rest[0]) if kind == "from" else None

    def api(self, verb: str) -> str:
        return f"{self.fleet}.api.{verb}"

    def member(self, topic: str, name: str) -> str:
        """`topic` is that of a message from the member, or lease, size, enter, tail, terminal or tunnel."""
        return f"{self.fleet}.{topic}.{escape(name)}"

    def every_member(self, topic: str) -> str:
        return f"{self.fleet}.{topic}.*"

    def picks(self, job: int) -> str:
        return f"{self.fleet}.picks.{job}"

    def events(self, job: int | str) -> str:
        return f"{self.fleet}.events.{job}"

    def echo(self, token: str) -> str:
        return f"{self.fleet}.echo.{token}"

    def results(self, job_token: str) -> str:
        return f"{self.fleet}.store.results.{job_token}"

    def object(self, *path: str) -> str:
        return ".".join((self.fleet, "store.object", *path))

    def snapshot(self, *path: str) -> str:
        return ".".join((self.fleet, "store.snapshot", *path))
