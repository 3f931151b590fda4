"""The installed bus: `python -m meshd.bus NATS_SERVER CONFIGURATION STORE RUN_FOLDER`."""

import asyncio
import contextlib
import re
import signal
import ssl
import sys
import threading
from pathlib import Path

from pydantic import SecretStr

from meshd.base.started import record_start
from meshd.bus import accounts
from meshd.bus.link import BusError, Link
from meshd.bus.logins import keep_logins
from meshd.bus.server import Server
from meshd.config.bus import BusSettings
from meshd_protocol.errors import MeshdError

_RETRY_SECONDS = 0.25
# journald takes a line's priority from its prefix.
_PRIORITIES = {"FTL": 2, "ERR": 3, "WRN": 4}


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _complain(text: str) -> None:
    _say(f"<{_PRIORITIES['ERR']}>{text}")


def _pass_on(line: str) -> None:
    level = re.search(r"\[(FTL|ERR|WRN)\]", line)
    _say(f"<{_PRIORITIES[level[1]]}>{line}" if level else line)


def _own_link(configuration: str, password: str) -> Link | None:
    listen = re.search(r'(?m)^listen: "(.+)"', configuration)
    if not (accounts.members_login(configuration) and listen):
        return None
    address = re.sub(r"^0\.0\.0\.0:", "127.0.0.1:", listen[1].replace("[::]", "[::1]"))
    tls = None
    if certificate := re.search(r'(?m)^ *cert_file: "(.+)"', configuration):
        # The certificate names the host as others reach it. Only this fleet's bus has one from the authority.
        tls = ssl.create_default_context(cafile=Path(certificate[1]).with_name("ca.pem"))
        tls.check_hostname = False
    return Link(
        BusSettings(servers=[address], user=accounts.SUPERVISOR, password=SecretStr(password)), tls=tls
    )


async def _follow_leader(link: Link, server: Server) -> None:
    while not link.opened:
        await asyncio.sleep(_RETRY_SECONDS)
        with contextlib.suppress(BusError):
            await link.open()
    await keep_logins(link, server.subjects, server)


def _main(binary: str, configuration: str, store: str, run_folder: str) -> int:
    beside = sorted(Path(configuration).parent.glob("*.pem"))
    record_start(Path(run_folder), "meshd-bus", [Path(binary), Path(configuration), *beside])
    text = Path(configuration).read_text(encoding="utf-8")
    server = Server(
        Path(store), Path(run_folder, "bus.conf"), lambda: text, _pass_on, _complain, binary=binary
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())
    if link := _own_link(text, server.supervisor_password):
        threading.Thread(target=asyncio.run, args=(_follow_leader(link, server),), daemon=True).start()
    else:
        _say(f"people cannot be added: {configuration} does not have the accounts that `meshd init` writes")
    try:
        return server.run()
    except MeshdError as error:
        _complain(error.message)
        return 2


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
