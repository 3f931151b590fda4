"""The process behind `LocalFleet`. It prints how to reach its bus, and lives until its input ends."""

import json
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from meshd.base import tuning
from meshd_protocol.errors import MeshdError

if TYPE_CHECKING:
    from meshd.config.bus import BusSettings


def _announce(bus: "BusSettings") -> None:
    password = bus.password.get_secret_value() if bus.password else None
    print(json.dumps({"servers": bus.servers, "user": bus.user, "password": password}), flush=True)


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    tuning.as_command()
    tuning.as_daemon()
    from meshd.config.daemon import Config
    from meshd.config.owner import OwnerSettings
    from meshd.serve.daemon import serve

    with tempfile.TemporaryDirectory(prefix="meshd-") as folder:
        # Not validated, so that `MESHD_CONFIG_*` variables meant for a real daemon do not apply.
        owner = OwnerSettings(policy="off")
        config = Config.model_construct(state_dir=Path(folder), owner=owner, log_level="error")
        try:
            if not serve(config, _announce):
                print(json.dumps({"cut_short": True}), flush=True)
        except MeshdError as error:
            print(json.dumps({"error": error.message}), flush=True)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


if __name__ == "__main__":
    _main()
