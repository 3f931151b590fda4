"""Keeps the bus's servers told of the logins that the journal has.

Each server's supervisor reports the digest of those that it holds, and gets them all again when that differs.
A login is handed out only once the servers accept it.
"""

from meshd.base.effects import Publish
from meshd.leader.handlers.procedures import Procedure, Until
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.messages import LOGINS_REPORT_SECONDS, Logins, LoginsHeld
from meshd_protocol.people import SHARED

# A server that has missed two reports is taken to be down.
_SERVER_SILENCE = 2.5 * LOGINS_REPORT_SECONDS
# A client repeats its request soon after this.
_PATIENCE_SECONDS = 1.5
_NO_LOGINS = (
    "this bus cannot be given logins, since meshd does not run it; "
    "use the bus of `meshd serve`, or one from `meshd init` and `meshd install`"
)


class LoginKeeper:
    def __init__(self, state: LeaderState) -> None:
        self._state = state
        # By server, its last report and when that came.
        self._servers: dict[str, tuple[LoginsHeld, float]] = {}
        # The users whose logins the servers may not all hold yet. A new leader knows of none for sure.
        self._unconfirmed: set[str] = set()
        self._ever_agreed = False
        self._elected_at = state.now
        self._logins = self._current_logins()

    @property
    def has_shared_login(self) -> bool:
        return any(report.shared for report, _ in self._servers.values())

    @property
    def urls(self) -> list[str]:
        return next((report.urls for report, _ in self._servers.values()), [])

    def on_logins_held(self, report: LoginsHeld) -> None:
        self._servers = self._live_servers() | {report.server: (report, self._state.now)}
        if report.digest != self._logins.digest:
            self._publish()
        elif self._servers_agree():
            self._unconfirmed.clear()
            self._ever_agreed = True

    def on_changed(self, user: str | None = None) -> None:
        """Call it after a record that may have changed the logins. `user` may have got one."""
        if (logins := self._current_logins()).digest != self._logins.digest:
            self._logins = logins
            self._unconfirmed.update(filter(None, [user]))
            self._publish()

    def await_servers(self) -> Procedure[None]:
        """Raises if no server reports. A new leader gives them a moment, and so does a fleet with logins."""
        if self._servers:
            return
        had_some = bool(self._logins.passwords or self._logins.members)

        def expected() -> bool:
            return self._state.now < self._elected_at + _SERVER_SILENCE or had_some

        if expected():
            self._publish()
            yield Until(lambda: self._servers, _PATIENCE_SECONDS)
        if not self._servers and not had_some:
            raise MeshdError(ErrorCode.UNAVAILABLE if expected() else ErrorCode.NO_LOGINS, _NO_LOGINS)

    def await_accepted(self, user: str) -> Procedure[None]:
        def confirmed() -> bool:
            return self._ever_agreed and user not in self._unconfirmed

        yield Until(confirmed, _PATIENCE_SECONDS)
        # One server that is stuck must not keep everyone out of the others.
        if not confirmed() and self._logins.digest not in self._digests_held():
            why = "the bus has not taken the login yet; see `journalctl -u meshd-bus`"
            raise MeshdError(ErrorCode.UNAVAILABLE, why)

    def await_agreement(self) -> Procedure[bool]:
        """Gives the servers a moment to take the latest logins, and returns whether they all have."""
        yield Until(self._servers_agree, _PATIENCE_SECONDS)
        return self._servers_agree()

    def _current_logins(self) -> Logins:
        people, members = self._state.ledger.people, self._state.ledger.member_logins
        shared = self._state.people.find(SHARED)
        return Logins(
            passwords={name: each.password for name, each in sorted(people.items()) if each.password},
            members={name: hashed for name, hashed in sorted(members.hashes.items()) if hashed},
            invitations={name: each.password_hash for name, each in sorted(members.invitations.items())},
            shared=bool(shared and not shared.password),
            shared_by_members=members.shared,
        )

    def _publish(self) -> None:
        # A deposed leader could bring back a login that its successor has removed.
        self._state.journal.writer.confirm()
        self._state.journal.emit(Publish(self._state.settings.subjects.logins, self._logins))

    def _live_servers(self) -> dict[str, tuple[LoginsHeld, float]]:
        since = self._state.now - _SERVER_SILENCE
        return {name: (report, heard) for name, (report, heard) in self._servers.items() if heard > since}

    def _digests_held(self) -> set[str]:
        return {report.digest for report, _ in self._live_servers().values()}

    def _servers_agree(self) -> bool:
        return self._digests_held() == {self._logins.digest}
