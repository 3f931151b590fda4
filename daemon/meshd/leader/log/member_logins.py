"""Applies the records that change members' logins."""

from meshd_protocol import journal
from meshd_protocol.membership import MemberLogins


def changed_logins(logins: MemberLogins, change: journal.Membership) -> MemberLogins:
    hashes, shared, invitations = dict(logins.hashes), logins.shared, dict(logins.invitations)
    match change:
        case journal.Restored():
            return change.logins
        case journal.Invited():
            invitations[change.invitation.id] = change.invitation
        case journal.InvitationExpired():
            del invitations[change.id]
        case journal.Enrolled():
            hashes[change.member] = change.password_hash
            used = invitations[change.invitation].model_copy(update={"used_by": change.member})
            invitations[change.invitation] = used
        case journal.Revoked():
            hashes |= {change.member: None} if change.member else {}
            shared &= not change.shared
        case journal.MemberForgotten():
            hashes.pop(change.member, None)
    return MemberLogins.model_construct(hashes=hashes, shared=shared, invitations=invitations)
