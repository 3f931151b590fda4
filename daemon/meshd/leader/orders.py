"""Turns the drafts that an event left behind into messages."""

from meshd.effects import Publish
from meshd.leader.term import Draft, Member, Term
from meshd_protocol import limits
from meshd_protocol.journal import Hosting, Pulse
from meshd_protocol.messages import Grant, Orders


def renew_exclusive_leases(term: Term) -> None:
    """Answers the holders of `no_overlap` leases, once an append has shown that this leader still leads."""
    renewed = False
    for member in term.listening.values():
        if member.reconciled is not None:
            held = member.leases.values()
            if ids := [lease.id for lease in held if lease.job.document.no_overlap and not lease.revoked]:
                draft = term.draft(member)
                draft.answers, draft.renew = member.reconciled, ids
                renewed = True
    if renewed:
        term.record(Pulse())


def send_orders(term: Term) -> None:
    if term.hosting_grew:
        term.hosting_grew = False
        me = term.members[term.setting.me.name]
        held = [lease.holding.model_copy(update={"items": lease.items}) for lease in me.leases.values()]
        term.record(Hosting(member=me.name, leases=held))
    for name, draft in term.drafts.items():
        if name in term.listening:
            for grants in _fitted(draft):
                _send(term, term.members[name], draft, grants)
    term.drafts.clear()


def _fitted(draft: Draft) -> list[list[Grant]]:
    """The grants in groups whose job documents fit one message together."""
    groups: list[list[Grant]] = [[]]
    sizes: dict[str, int] = {}
    for grant in draft.grants:
        token = grant.lease.token
        if token not in sizes and sum(sizes.values()) > limits.SPEC_BYTES:
            groups.append([])
            sizes = {}
        sizes[token] = len(draft.specs[token])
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
        answers=draft.answers,
        renew=draft.renew,
        resend_inventory=draft.resend_inventory,
    )
    term.emit(Publish(term.setting.subjects.member("lease", member.name), orders))
