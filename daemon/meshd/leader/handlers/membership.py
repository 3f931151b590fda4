"""Invites machines, gives each a login of its own, and ends it. Every request is safe to repeat."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from meshd.leader.handlers.logins import LoginKeeper
from meshd.leader.handlers.procedures import Procedure
from meshd.leader.state.agenda import Timer
from meshd.leader.state.entities import Member
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import answers, api, journal
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden, invalid, over_limit
from meshd_protocol.membership import INVITATION_PREFIX, Invitation, MemberLogins, member_user

MAX_INVITATIONS = 200
_MAX_NAMED = 5
Request = api.InviteRequest | api.RevokeRequest | api.ForgetMemberRequest | api.BusRequest


@dataclass(eq=False)
class MembershipHandler:
    _state: LeaderState
    _logins: LoginKeeper

    def __post_init__(self) -> None:
        for invitation in self._known.invitations.values():
            self._expire_later(invitation)

    @property
    def _known(self) -> MemberLogins:
        return self._state.ledger.member_logins

    def answer(self, request: Request, caller: str | None) -> Procedure[dict[str, Any]]:
        if isinstance(request, api.ForgetMemberRequest):
            self._forget(request.member, caller)
            return answers.LoginEnded(member=request.member).model_dump()
        yield from self._logins.await_servers()
        if isinstance(request, api.RevokeRequest):
            yield from self._revoke(request.member, caller)
            return answers.LoginEnded(member=request.member).model_dump()
        if isinstance(request, api.InviteRequest):
            yield from self._invite(request, caller)
        return answers.BusServers(servers=self._logins.urls).model_dump()

    def join(self, request: api.JoinRequest, caller: str | None) -> Procedure[dict[str, Any]]:
        if not (caller or "").startswith(INVITATION_PREFIX):
            raise forbidden("join is for a machine that has a token from `meshd invite`")
        yield from self._logins.await_servers()
        name, hashed = request.member, request.password_hash
        invitation = self._known.invitations.get((caller or "").removeprefix(INVITATION_PREFIX))
        if not invitation:
            raise forbidden("this token has expired; get another with `meshd invite`")
        repeated = hashed and invitation.used_by == name and self._known.hashes.get(name) == hashed
        if not repeated:
            if invitation.used_by:
                raise forbidden(f"{invitation.used_by} has used this token; get another with `meshd invite`")
            self._check_name(request)
            if hashed:
                enrolled = journal.Enrolled(member=name, password_hash=hashed, invitation=invitation.id)
                self._record(enrolled, member_user(name))
                self._state.journal.log("info", "member enrolled", member=name, invitation=invitation.id)
        if hashed:
            yield from self._logins.await_accepted(member_user(name))
        return answers.Welcome(servers=self._logins.urls, settings=invitation.settings).model_dump()

    def _check_name(self, request: api.JoinRequest) -> None:
        """A name is taken while its member is up or has a login, except for that very machine."""
        name, record = request.member, self._state.ledger.members.get(request.member)
        taken = self._known.hashes.get(name) or (record and record.up)
        if taken and not (record and record.incarnation.id == request.id):
            fix = "choose another with --name, or free it with `meshd member forget`"
            raise invalid(f"another member is named {name!r}; {fix}")

    def _invite(self, request: api.InviteRequest, caller: str | None) -> Procedure[None]:
        if request.id not in self._known.invitations:
            self._make_room()
            expires = self._state.journal.clock + request.expires
            invitation = Invitation(**request.model_dump() | {"expires": expires})
            self._record(journal.Invited(invitation=invitation), INVITATION_PREFIX + request.id)
            self._state.journal.log("info", "machine invited", invitation=request.id, user=caller)
            self._expire_later(invitation)
        yield from self._logins.await_accepted(INVITATION_PREFIX + request.id)

    def _make_room(self) -> None:
        """A used invitation stays only so that a second use is told why it fails."""
        if len(invitations := self._known.invitations) >= MAX_INVITATIONS:
            if not (used := next((each for each in invitations.values() if each.used_by), None)):
                raise over_limit(f"{MAX_INVITATIONS} tokens are unused; use some, or let them expire")
            self._expire(used.id)

    def _expire_later(self, invitation: Invitation) -> None:
        due = self._state.journal.local_time(invitation.expires)
        self._state.timers.set(due, partial(self._expire, invitation.id), Timer.INVITATION, invitation.id)

    def _expire(self, invitation: str) -> None:
        self._state.timers.cancel(Timer.INVITATION, invitation)
        self._record(journal.InvitationExpired(id=invitation))

    def _revoke(self, name: str | None, caller: str | None) -> Procedure[None]:
        state, known = self._state, self._known
        if known.shared if name is None else known.hashes.get(name, "") is not None:
            member = self._find(name) if name else None
            shared = name is None or bool(member and self._uses_shared_login(member))
            self._check_others(name, shared=shared)
            self._record(journal.Revoked(member=name, shared=shared))
            state.journal.log("info", "member revoked", member=name, shared_login=shared, user=caller)
        if not (yield from self._logins.await_agreement()):
            why = "a bus server has not ended the login yet; see `journalctl -u meshd-bus`"
            raise MeshdError(ErrorCode.UNAVAILABLE, why)

    def _check_others(self, name: str | None, *, shared: bool) -> None:
        """Raises if a revocation would cut off another member, or leave nobody to lead."""
        others = [each for each in self._state.members.values() if each.name != name]
        if shared and (names := sorted(each.name for each in others if self._uses_shared_login(each))):
            named = ", ".join(names[:_MAX_NAMED]) + (" and others" if len(names) > _MAX_NAMED else "")
            fix = "give each its own with `meshd invite` and `sudo meshd join`, or `meshd member forget` it"
            raise invalid(f"that would also cut off {named}, on the login that members share; {fix}")
        if not any(each.record.up and each.inventory and each.inventory.offer.electable for each in others):
            raise invalid("no other member could lead the fleet; join or start one first")

    def _uses_shared_login(self, member: Member) -> bool:
        # One that has just been enrolled keeps the shared login until its daemon restarts.
        if member.record.up and member.inventory and not member.inventory.offer.own_login:
            return self._known.shared and self._known.hashes.get(member.name, "") is not None
        return self._known.shared and member.name not in self._known.hashes

    def _forget(self, name: str, caller: str | None) -> None:
        state = self._state
        if member := self._find(name):
            if member.record.up:
                raise invalid(f"{name} is up; stop it first, or cut it off with `meshd member revoke`")
            state.eligibility.forget(member)
        state.members.forget(name)
        state.journal.log("info", "member forgotten", member=name, user=caller)
        self._logins.on_changed()

    def _find(self, name: str) -> Member | None:
        """None for a machine that has a login, and has never come."""
        if name not in self._state.members and name not in self._known.hashes:
            raise MeshdError(ErrorCode.UNKNOWN_MEMBER, f"the fleet has no member named {name!r}")
        return self._state.members.get(name)

    def _record(self, change: journal.Membership, user: str | None = None) -> None:
        self._state.journal.record(change)
        self._logins.on_changed(user)
