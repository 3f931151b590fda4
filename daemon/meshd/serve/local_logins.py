"""Gives the people on this machine their own logins. The control socket says which Unix account is asking."""

import asyncio
import grp
import os
import pwd
from dataclasses import dataclass, field

from meshd.base.paths import SUBMIT_GROUP
from meshd.bus.link import BusError, Link
from meshd.config.bus import BusSettings
from meshd.member.owner.control import ControlReply
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden
from meshd_protocol.people import ROOT
from meshd_protocol.subjects import Subjects


@dataclass(eq=False)
class LocalLogins:
    _link: Link
    _subjects: Subjects
    bus: BusSettings
    # By person. It serves while nobody leads, so that a job can still be stored.
    _passwords: dict[str, str] = field(default_factory=dict)

    async def log_in(self, uid: int) -> ControlReply:
        """Answers with a `client.toml`, or with neither that nor an error if the bus has no logins."""
        if not self.bus.password:
            return ControlReply()
        try:
            name = await asyncio.to_thread(_person_of, uid)
            password = await self._password_of(name)
        except MeshdError as error:
            if error.code == ErrorCode.NO_LOGINS:
                return ControlReply()
            return ControlReply(error=error.message, code=error.code)
        bus = self.bus.for_client() | {"user": name, "password": password}
        return ControlReply(address={"fleet": self._subjects.fleet, "bus": bus})

    async def _password_of(self, name: str) -> str:
        try:
            answer = codec.unpack(
                await self._link.request(self._subjects.api("login"), codec.pack({"user": name}))
            )
        except BusError as error:
            if name in self._passwords:
                return self._passwords[name]
            why = "no daemon leads the fleet" if self._link.connected else error.message
            raise BusError(f"this machine's daemon cannot get your login: {why}") from None
        if failure := answer.get("error"):
            raise MeshdError(failure["code"], failure["message"])
        self._passwords[name] = str(answer["password"])
        return self._passwords[name]


def _person_of(uid: int) -> str:
    """The name of the account, if it may use the fleet. The group counts at once, with no new login."""
    if uid == 0:
        return ROOT
    name = str(uid)
    try:
        account = pwd.getpwuid(uid)
        name = account.pw_name
        if name != ROOT and grp.getgrnam(SUBMIT_GROUP).gr_gid in os.getgrouplist(name, account.pw_gid):
            return name
    except KeyError:
        pass
    fix = f"ask for `sudo usermod -aG {SUBMIT_GROUP} {name}`, or for a token to give to `meshd login`"
    raise forbidden(f"{name} has no login on this machine's fleet; {fix}")
