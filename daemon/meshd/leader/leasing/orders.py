"""Turns the drafts that an event left behind into messages."""

from meshd.base.effects import Publish
from meshd.leader.books import Member
from meshd.leader.term import Draft, Term
from meshd_protocol import limits
from meshd_protocol.journal import Hosting, Pulse
from meshd_protocol.messages import Grant, Orders

_BYTES_A_PEER = 256


def renew_exclusive_leases(term: Term) -> None:
    """Answers the holders of `no_overlap` leases, once an append has shown that this leader still leads."""
    renewed = False
    for job in term.exclusive_jobs.values():
        for lease in job.leases.values():
            member = lease.member
            if member.reconciled is not None and lease.id in member.leases and not lease.revoked:
                draft = term.draft(member)
                draft.answers, renewed = member.reconciled, True
                draft.renew.append(lease.id)
    if renewed:
        term.record(Pulse())


def send_orders(term: Term) -> None:
    if term.hosting_grew:
        term.hosting_grew = False
        term.record(_hosting(term.members[term.setting.me.name]))
    for name, draft in term.drafts.items():
        if name in term.listening:
            for grants in _fitted(draft):
                _send(term, term.members[name], draft, grants)
    term.drafts.clear()


def _hosting(me: Member) -> Hosting:
    recorded = {each.id: each for each in me.record.hosting or ()}
    changed = [
        lease.holding.model_copy(update={"items": lease.items})
        for lease in me.leases.values()
        # A gang's part or a replica also changes as it starts.
        if not (known := recorded.pop(lease.id, None))
        or known.items != lease.items
        or lease.job.document.needs_port
    ]
    return Hosting(member=me.name, leases=changed, ended=list(recorded))


def _fitted(draft: Draft) -> list[list[Grant]]:
    """The grants in groups whose job documents fit one message together."""
    groups: list[list[Grant]] = [[]]
    sizes: dict[str, int] = {}
    for grant in draft.grants:
        token = grant.lease.token
        if (grant.peers or token not in sizes) and sum(sizes.values()) > limits.SPEC_BYTES:
            groups.append([])
            sizes = {}
        # The peers of a large gang, or a wide placement, can outweigh the job.
        sizes[token] = len(draft.specs[token])
        if grant.peers:
            sizes[grant.lease.id] = _BYTES_A_PEER * len(grant.peers)
        groups[-1].append(grant)
    return groups


def _send(term: Term, member: Member, draft: Draft, grants: list[Grant]) -> None:
    member.serial += 1
    for grant in grants:
        if lease := member.leases.get(grant.lease.id):
            lease.serial = member.serial
    orders = Orders(
        epoch=term.epoch,
        to=member.record.incarnation,
        serial=member.serial,
        grants=grants,
        specs={grant.lease.token: draft.specs[grant.lease.token] for grant in grants},
        revoke=[*(lease.id for lease in member.leases.values() if lease.revoked), *member.strays],
        discard=[*(each.id for each in member.leases.values() if each.job.record.outcome), *member.strays],
        heard=member.news,
        start=draft.start,
        answers=draft.answers,
        renew=draft.renew,
        ended=draft.ended,
        resend_inventory=draft.resend_inventory,
    )
    term.emit(Publish(term.setting.subjects.member("lease", member.name), orders))
