"""The programs that the tests' members offer."""

import sys
from pathlib import Path

from tests.fleet.harness import Json, wait_until

WORKLOADS = str(Path(__file__).with_name("workloads"))

_GATED = (
    'echo $$ > "$0/new"$$; mv "$0/new"$$ "$0/${MESHD_INDEX:-$$}.pid"; '
    'until [ -e "$0/open" ]; do sleep 0.05; done'
)

PROGRAMS = {
    "greet": {"command": ["echo", "hello", "{}"]},
    "say": {"command": ["echo"]},
    "square": {"function": "calls:square", "cwd": WORKLOADS},
    "scale": {"function": "scaled:scale", "cwd": WORKLOADS},
    "add": {"resident": [sys.executable, "resident.py"], "cwd": WORKLOADS},
    "gated": {"command": ["sh", "-c", _GATED + "; echo $MESHD_INDEX"]},
}


def function(name: str) -> Json:
    """The fields of an ad-hoc job that calls `module:callable` from the workloads folder."""
    return {"function": name, "cwd": WORKLOADS}


def shell(script: str, *args: object) -> Json:
    return {"command": ["sh", "-c", script, *map(str, args)]}


class Gate:
    """Holds items until the test opens it, so that a test never races the work that it watches."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.job = {"program": "gated", "args": [str(folder)]}
        self.command = [*PROGRAMS["gated"]["command"], str(folder)]

    def started(self) -> dict[int, int]:
        """The process id of each item that has reached the gate, by index."""
        return {int(path.stem): int(path.read_text()) for path in self._folder.glob("*.pid")}

    def wait_for(self, count: int = 1) -> list[int]:
        wait_until(lambda: len(self.started()) >= count, f"{count} items to start")
        return list(self.started().values())

    def open(self) -> None:
        (self._folder / "open").touch()
