"""Gathers what each member has to be told during an event, and sends it as one `Orders` message."""

from collections import defaultdict
from dataclasses import dataclass, field

from meshd.base.effects import Publish
from meshd.leader.state.entities import Lease, Member
from meshd.leader.state.journal import Journal
from meshd.leader.state.lease_states import LeaseState
from meshd_protocol import limits
from meshd_protocol.journal import Pulse
from meshd_protocol.messages import Epoch, Grant, Heartbeat, Incarnation, Orders
from meshd_protocol.subjects import Subjects

_BYTES_A_PEER = 256


@dataclass
class _Unsent:
    grants: list[Grant] = field(default_factory=list)
    specs: dict[str, bytes] = field(default_factory=dict)
    start: list[str] = field(default_factory=list)
    answers: int | None = None
    renew: list[str] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    resend_inventory: bool = False


class OrderBook:
    def __init__(self, journal: Journal, epoch: Epoch, subjects: Subjects) -> None:
        self._journal = journal
        self._epoch = epoch
        self._subjects = subjects
        self._unsent: defaultdict[Member, _Unsent] = defaultdict(_Unsent)

    def notify(self, member: Member) -> None:
        """Sends orders even with nothing new. All orders list the leases to stop, and the notices heard."""
        self._unsent.setdefault(member, _Unsent())

    def grant(self, lease: Lease, grant: Grant) -> None:
        unsent = self._unsent[lease.member]
        unsent.grants.append(grant)
        unsent.specs[lease.job.token] = lease.job.record.admitted.spec
        if lease.job.document.no_overlap and unsent.answers is None:
            self._journal.record(Pulse())
            unsent.answers = lease.member.reconciled

    def start(self, part: Lease) -> None:
        self._unsent[part.member].start.append(part.id)

    def renew(self, leases: list[Lease]) -> None:
        """Extends `no_overlap` leases, once an append has shown that this leader still leads."""
        for lease in leases:
            self._unsent[lease.member].answers = lease.member.reconciled
            self._unsent[lease.member].renew.append(lease.id)
        if leases:
            self._journal.record(Pulse())

    def job_ended(self, member: Member, token: str) -> None:
        self._unsent[member].ended.append(token)

    def repair(self, member: Member, heartbeat: Heartbeat) -> None:
        """Answers a heartbeat which shows that the member's inventory, or orders to it, were lost."""
        if member.inventory is None or member.inventory.digest != heartbeat.inventory:
            self._unsent[member].resend_inventory = True
        if heartbeat.serial < member.serial_at_last_beat:
            # Later orders let the next heartbeat prove that the lost grants never came.
            self.notify(member)
        member.serial_at_last_beat = member.serial

    def discard(self, member: Member) -> None:
        self._unsent.pop(member, None)

    def greet(self, daemon: Incarnation, *, name_taken: bool = False) -> None:
        """Tells a daemon that is no member yet which epoch this is, or that its name is taken."""
        self._publish(Orders(epoch=self._epoch, to=daemon, serial=0, name_taken=name_taken))

    def send(self) -> None:
        for member, unsent in self._unsent.items():
            if member.record.up:
                for grants in _split_to_fit(unsent):
                    self._send(member, unsent, grants)
        self._unsent.clear()

    def _send(self, member: Member, unsent: _Unsent, grants: list[Grant]) -> None:
        member.serial += 1
        for grant in grants:
            if lease := member.leases.get(grant.lease.id):
                lease.serial = member.serial
        leases = member.leases.values()
        orders = Orders(
            epoch=self._epoch,
            to=member.record.incarnation,
            serial=member.serial,
            grants=grants,
            specs={grant.lease.token: unsent.specs[grant.lease.token] for grant in grants},
            revoke=[*(each.id for each in leases if each.state is LeaseState.REVOKED), *member.orphans],
            discard=[*(each.id for each in leases if each.job.record.outcome), *member.orphans],
            heard=member.last_notice,
            start=unsent.start,
            answers=unsent.answers,
            renew=unsent.renew,
            ended=unsent.ended,
            resend_inventory=unsent.resend_inventory,
        )
        self._publish(orders)

    def _publish(self, orders: Orders) -> None:
        self._journal.emit(Publish(self._subjects.member("lease", orders.to.name), orders))


def _split_to_fit(unsent: _Unsent) -> list[list[Grant]]:
    """Splits the grants into groups whose job documents fit one message together."""
    groups: list[list[Grant]] = [[]]
    sizes: dict[str, int] = {}
    for grant in unsent.grants:
        token = grant.lease.token
        if (grant.peers or grant.appended or token not in sizes) and sum(sizes.values()) > limits.SPEC_BYTES:
            groups.append([])
            sizes = {}
        # The peers of a large gang, a wide placement, or appended inputs can outweigh the job.
        sizes[token] = len(unsent.specs[token])
        if grant.peers or grant.appended:
            inputs = sum(len(each.data) for each in grant.appended)
            sizes[grant.lease.id] = _BYTES_A_PEER * len(grant.peers or ()) + inputs
        groups[-1].append(grant)
    return groups
