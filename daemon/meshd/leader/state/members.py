"""The members: who is up, and what each has reported."""

from collections import OrderedDict

from meshd.leader.log.ledger import MemberRecord
from meshd.leader.state.entities import Member, Table
from meshd.leader.state.journal import Journal
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.journal import Joined, Lost, MemberForgotten
from meshd_protocol.messages import Availability, Busy, Heartbeat, Incarnation, Inventory, Offer, Perf

_JOINING = "joining: the leader has not heard all of its report yet"
_KNOWN_FIELDS = frozenset(KNOWN_FIELDS)
_OFFERED = Offer.model_fields.keys() & MemberView.model_fields.keys()
# Copying it is far quicker than filling in a new view's defaults.
_BLANK = MemberView.model_construct(name="")


class MemberTable(Table[str, Member]):
    """Every member, by name. Follow a change to one with `EligibilityTable.refresh`."""

    def __init__(self, journal: Journal, me: Incarnation, silent_for: float) -> None:
        """`silent_for` is how long the last leader had been silent when this one campaigned."""
        self._journal = journal
        self._me = me
        self._rows: dict[str, Member] = {}
        # The longest silent first.
        self.up: OrderedDict[str, Member] = OrderedDict()
        # Up, but the leader has not heard all of their report.
        self.joining: set[str] = set()
        # Their leases have to be adopted before an inherited job is leased.
        self.awaited: set[str] = set()
        # Their last heartbeat listed a transfer.
        self.transferring: dict[str, Member] = {}
        records = journal.ledger.members
        for name in sorted(records, key=lambda name: records[name].hosting is None):
            member = self._add(records[name])
            if member.record.up:
                self.up[name] = member
                if member.record.hosting is None or self.is_leader(member):
                    self.awaited.add(name)
                else:
                    member.heard_at -= silent_for

    @property
    def all_reported(self) -> bool:
        return not (self.awaited or self.joining)

    def is_leader(self, member: Member) -> bool:
        return member.record.incarnation == self._me

    def find(self, daemon: Incarnation) -> Member | None:
        """The member that this very daemon is, or was when it was lost."""
        member = self._rows.get(daemon.name)
        return member if member and member.record.incarnation == daemon else None

    def join(self, daemon: Incarnation) -> Member:
        member = self._rows.get(daemon.name)
        if member and member.record.incarnation != daemon:
            member.inventory, member.item_seconds, member.last_notice = None, {}, 0
        self._journal.record(Joined(member=daemon))
        return member or self._add(self._journal.ledger.members[daemon.name])

    def lose(self, member: Member, lost: Lost) -> None:
        self._journal.record(lost)
        member.rival, member.availability = None, Availability()
        self.transferring.pop(member.name, None)
        del self.up[member.name]

    def forget(self, name: str) -> None:
        self._journal.record(MemberForgotten(member=name))
        self._rows.pop(name, None)

    def hear(self, member: Member, heartbeat: Heartbeat) -> None:
        member.heard_at, member.heartbeat = self._journal.now, heartbeat
        member.availability = heartbeat.availability
        for notices in (heartbeat.refusals, heartbeat.evictions):
            for notice in notices:
                member.last_notice = max(member.last_notice, notice.number)
        self.up[member.name] = member
        self.up.move_to_end(member.name)
        self.transferring.pop(member.name, None)
        if heartbeat.transfers:
            self.transferring[member.name] = member

    def hear_report(self, member: Member, report: Busy | Inventory | Perf) -> None:
        match report:
            case Busy():
                member.availability = report.availability
            case Inventory():
                member.inventory = report
            case Perf():
                member.item_seconds = report.item_seconds

    def set_rival(self, member: Member, rival: Incarnation | None) -> None:
        member.rival = (rival, self._journal.now) if rival else None

    def stop_awaiting(self, member: Member) -> bool:
        """Returns whether that was the last member whose leases a new leader waited for."""
        was_awaited = member.name in self.awaited
        self.awaited.discard(member.name)
        return was_awaited and not self.awaited

    def update_profile(self, member: Member) -> bool:
        """Rebuilds the member's profile if what it is made of has changed, and returns whether it did."""
        member.cached_view = None
        record, heartbeat = member.record, member.heartbeat
        digest = member.inventory and member.inventory.digest
        reported = heartbeat and heartbeat.inventory == digest and member.reconciled is not None
        joining = record.up and not reported
        facts = record.up, record.cordoned, record.incarnation.start, [*record.marks.values()]
        if (source := (facts, digest, member.availability, joining)) == member.profile_source:
            return False
        member.profile_source = source
        member.profile = _profile(member, leader=self.is_leader(member), joining=joining)
        member.capacity.resize(member.profile.cpus or 0, member.profile.memory or 0)
        if joining:
            self.joining.add(member.name)
        else:
            self.joining.discard(member.name)
        return True

    def _add(self, record: MemberRecord) -> Member:
        name = record.incarnation.name
        member = self._rows[name] = Member(name, record, self._journal.now, MemberView(name=name))
        return member


def _profile(member: Member, *, leader: bool, joining: bool) -> MemberView:
    record, availability = member.record, member.availability
    fields = {
        "name": member.name,
        "up": record.up,
        "leader": leader,
        "cordoned": record.cordoned,
        "failed": {program: mark.why for program, mark in record.marks.items()},
        "busy": availability.busy,
        "unavailable": _JOINING if joining else availability.unavailable,
    }
    if member.inventory:
        offer = member.inventory.offer
        fields |= {name: getattr(offer, name) for name in _OFFERED}
        fields["unknown_fields"] = sorted(_KNOWN_FIELDS.difference(offer.job_fields))
        reserved = {key: {"unavailable": why} for key, why in availability.devices.items() if why}
        fields["devices"] = [each.model_copy(update=reserved.get(each.key)) for each in offer.devices]
    return _BLANK.model_copy(update=fields)
