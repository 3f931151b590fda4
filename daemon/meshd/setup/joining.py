"""`meshd join`: trades an invitation for a login of this machine's own."""

import asyncio
import json
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshd.base.system_files import private_opener
from meshd.bus.link import BusError
from meshd.client.connection import Connection, Patience
from meshd.client.discovery import Address
from meshd.client.tokens import new_password
from meshd.config.daemon import Config, load_config
from meshd.setup import member_file
from meshd.setup.layout import STATE_DIR, state_dir
from meshd_protocol.answers import Welcome
from meshd_protocol.errors import MeshdError, forbidden, invalid
from meshd_protocol.membership import member_user
from meshd_protocol.models import validate


@dataclass(eq=False)
class Enrolment:
    """`draft` gives the machine's file while the token is still unused. `redeem` makes its login work."""

    _invitation: Address
    # The machine's settings, if it has some.
    _config: Config | None
    _name: str | None

    def __post_init__(self) -> None:
        self.name = self._name or (self._config.name if self._config else socket.gethostname())
        self._password, self._hash = new_password()

    def draft(self, text: str | None) -> str:
        """Puts the login into a file's text, or into a new file with the invitation's settings."""
        welcome, bus = self._ask(), self._invitation.bus
        servers = list(dict.fromkeys([*bus.servers, *welcome.servers]))
        login = {"servers": servers, "user": member_user(self.name), "password": self._password, "ca": bus.ca}
        text = member_file.from_settings(welcome.settings) if text is None else text
        return member_file.with_login(text, login, name=self.name, fleet=self._invitation.fleet)

    def redeem(self) -> None:
        self._ask(password_hash=self._hash)

    def _ask(self, **more: str) -> Welcome:
        try:
            return validate(Welcome, asyncio.run(self._call({"member": self.name, "id": self._id(), **more})))
        except BusError as error:
            if "authorization violation" in error.message.lower():
                raise forbidden("this token has expired; get another with `meshd invite`") from None
            raise

    async def _call(self, request: dict[str, Any]) -> dict[str, Any]:
        leader = Connection(self._invitation, Patience(), print)
        try:
            return await leader.call("join", request)
        finally:
            await leader.close()

    def _id(self) -> str | None:
        with suppress(OSError, ValueError, KeyError):
            folder = state_dir(self._config) if self._config else STATE_DIR
            return str(json.loads((folder / "member.json").read_text())["id"])
        return None


def write_joined(enrolment: Enrolment, text: str, path: Path) -> None:
    """Writes the file for a daemon that is started by hand. The token is used only once that has worked."""
    if os.path.lexists(path):
        raise invalid(f"{path} exists, and join never overwrites; name another file")
    with open(path, "x", encoding="utf-8", opener=private_opener) as file:
        file.write(text)
    try:
        load_config(path)
        enrolment.redeem()
    except MeshdError:
        path.unlink()
        raise
