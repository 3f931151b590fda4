"""Who the fleet's people are, what each may hold, and what each holds now.

A caller is a name that the bus has verified, or None for one in the daemons' own account. That is everyone
on a bus with no accounts, and such a caller may do everything.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.ledger import Ledger
from meshd.scheduling.shares import Holdings
from meshd_protocol.job import JobDocument
from meshd_protocol.people import SHARED, Limits, Person, PersonView
from meshd_protocol.resources import WHOLE, Claim
from meshd_protocol.units import format_size

# Of the store's larger stream. With the usual sizes that is half of the smaller one.
_DEFAULT_STORE_SHARE = 4
_SHARED_LOGIN = Person(name=SHARED)
_NO_LIMITS = Limits()


@dataclass(eq=False)
class PeopleTable:
    _ledger: Ledger
    # The size of the store's larger stream.
    store_room: int = 2**61

    def __post_init__(self) -> None:
        self._held = defaultdict[str, Holdings](Holdings)

    def find(self, name: str) -> Person | None:
        """The person of that name, unless they were removed."""
        person = self._ledger.people.get(name, _SHARED_LOGIN if name == SHARED else None)
        return None if person is None or person.removed else person

    def is_admin(self, caller: str | None) -> bool:
        return caller is None or bool((person := self.find(caller)) and person.admin)

    def may_read(self, caller: str | None, record: JobRecord) -> bool:
        return self.is_admin(caller) or caller in record.readers

    def may_call(self, caller: str | None, record: JobRecord) -> bool:
        return self.may_read(caller, record) or bool(record.admitted.spec and record.document.shared)

    def listeners(self, record: JobRecord) -> tuple[str, ...]:
        """The people who hear a job's events."""
        return tuple(filter(self.find, dict.fromkeys((*record.readers, *self._ledger.admins))))

    def limits(self, name: str | None) -> Limits:
        """The limits in force. An administrator has only those that were set."""
        if not name or not (person := self._ledger.people.get(name, _SHARED_LOGIN)):
            return _NO_LIMITS
        if person.admin:
            return person.limits
        defaults = {"max_bytes": self.store_room // _DEFAULT_STORE_SHARE, "max_priority": 0}
        return person.limits.model_copy(update=defaults | person.limits.model_dump(exclude_none=True))

    def held(self, name: str | None) -> Holdings:
        return self._held.get(name or "", Holdings())

    def view(self, name: str | None) -> PersonView:
        held = self.held(name)
        return PersonView(
            user=name,
            admin=self.is_admin(name),
            cpus=held.millicpus / 1000,
            gpus=held.device_millis / WHOLE,
            stored_bytes=self._ledger.stored.by_person[name or ""],
            **self.limits(name).model_dump(),
        )

    def count(self, owner: str | None, change: Holdings) -> None:
        if owner:
            self._held[owner] += change

    def has_claim_limit(self, owner: str | None) -> bool:
        person = self._ledger.people.get(owner or "")
        return person is not None and (person.limits.max_cpus, person.limits.max_gpus) != (None, None)

    def claim_excess(self, owner: str | None, more: Holdings, *, alone: bool = False) -> str | None:
        """The limit that `more` would pass, beside what the owner holds or `alone`."""
        if not owner or not self.has_claim_limit(owner):
            return None
        limits, total = self._ledger.people[owner].limits, more if alone else self._held[owner] + more
        if limits.max_cpus is not None and total.millicpus > round(limits.max_cpus * 1000):
            return f"{owner} may hold {limits.max_cpus:g} CPUs at a time (max_cpus)"
        over = limits.max_gpus is not None and total.device_millis > round(limits.max_gpus * WHOLE)
        if over and (more.device_millis or not more.millicpus):
            return f"{owner} may hold {limits.max_gpus:g} devices at a time (max_gpus)"
        return None

    def admits(self, owner: str | None, claims: Iterable[Claim]) -> bool:
        return not self.has_claim_limit(owner) or not self.claim_excess(owner, Holdings.of(claims))

    def store_excess(self, owner: str | None, more: int = 0) -> str | None:
        """Says so if the owner's stored bytes, with `more`, are over their limit."""
        limit = self.limits(owner).max_bytes
        if limit is None or (total := self._ledger.stored.by_person[owner or ""] + more) <= limit:
            return None
        sizes = f"{format_size(total)}, over their limit of {format_size(limit)} (max_bytes)"
        return f"{owner} would store {sizes}; forget some jobs, or ask an administrator"

    def stamped(self, caller: str | None, document: JobDocument) -> JobDocument:
        """The document as it is stored: under the verified name, and within its priority."""
        if caller is None and document.person is None:
            return document
        fields: dict[str, Any] = {"person": None if caller == SHARED else caller}
        if caller:
            fields["user"] = caller
        if (most := self.limits(caller).max_priority) is not None and document.priority > most:
            fields["priority"] = most
        return document.changed(**fields)
