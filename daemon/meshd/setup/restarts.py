"""Lets a member finish the items that stopping it would set back."""

import contextlib
import time
from collections.abc import Callable, Iterator

from meshd.base.paths import service_socket
from meshd.client.blocking import Client
from meshd.config.daemon import Config
from meshd.member.owner.control import ControlRequest, send_request
from meshd.setup.access import address_of
from meshd_protocol.errors import MeshdError

Say = Callable[[str], None]
# The member takes work again this long after the last request, so an interrupted wait leaves nothing behind.
_HOLD_SECONDS = 5
_POLL_SECONDS = 0.25
_IMPATIENT = "Ctrl-C leaves the daemon as it is, and --now does not wait"


@contextlib.contextmanager
def items_finished(config: Config, say: Say) -> Iterator[None]:
    """Waits for the items that cannot checkpoint. Stop or restart the daemon inside the block."""
    said: set[int] = set()
    while True:
        try:
            answer = send_request(service_socket(), ControlRequest(verb="finish", seconds=_HOLD_SECONDS))
        except (FileNotFoundError, ConnectionError):
            break
        if answer.error:
            with _drained(config, say):
                yield
            return
        if not answer.unfinished:
            break
        for job in sorted(answer.unfinished.keys() - said):
            user, count = answer.unfinished[job]
            whose = f"job {job}" + (f" of {user}" if user else "")
            items = f"{count} item{'s' if count > 1 else ''} of {whose}, which cannot checkpoint"
            say(f"waiting for {items}; {_IMPATIENT}" if count else f"waiting to store the results of {whose}")
            said.add(job)
        time.sleep(_POLL_SECONDS)
    yield


@contextlib.contextmanager
def _drained(config: Config, say: Say) -> Iterator[None]:
    """The daemon of an earlier release cannot say what it runs, so the leader empties it."""
    with contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(Client(address_of(config)))
            me = next((each for each in client.members() if each.name == config.name and each.up), None)
        except MeshdError as error:
            raise MeshdError(error.code, f"cannot tell what runs here: {error}; --now does not ask") from None
        if me:
            if not me.cordoned:
                stack.callback(client.uncordon, me.name)
            if me.slots:
                say(f"waiting for the items in {me.slots} of its slots; {_IMPATIENT}")
            client.drain(me.name)
        yield
