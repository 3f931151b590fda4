"""What a probe is built from: its interface, its access to the machine, and parsers for tools' output."""

import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from meshd.member.devices.probes.reading import MIB, ProbeReading

_MAX_OUTPUT_BYTES = MIB
# The kernel gives the machine's own PID namespace this number.
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


class ProbeError(Exception):
    """The probe could read nothing, and the message says why."""


@dataclass(frozen=True)
class ProbeHost:
    """All that a probe may touch: files under the host's root, the vendor's tools, and the environment."""

    root: Path
    timeout: float
    tpu_metadata_url: str | None = None
    env: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def exists(self, path: str) -> bool:
        return os.path.exists(self.root / path)

    def listdir(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.root / folder))
        except OSError:
            return []

    def list_numbers(self, folder: str) -> list[int]:
        return sorted(number for name in self.listdir(folder) if (number := whole_number(name)) is not None)

    def read_text(self, path: str) -> str | None:
        try:
            with open(self.root / path, encoding="utf-8", errors="replace") as file:
                return file.read(_MAX_OUTPUT_BYTES)
        except OSError:
            return None

    def read_value(self, path: str) -> str:
        return (self.read_text(path) or "").strip()[:200]

    def read_number(self, path: str) -> int | None:
        return whole_number(self.read_text(path))

    def total_memory(self) -> int:
        if match := re.search(r"^MemTotal: +([0-9]{1,12}) kB$", self.read_text("proc/meminfo") or "", re.M):
            return int(match[1]) * 1024
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def in_container(self) -> bool:
        try:
            return os.readlink(self.root / "proc/self/ns/pid") != _FIRST_PID_NAMESPACE
        except OSError:
            return False

    def find(self, tool: str, *also_in: str) -> str | None:
        """The path of a tool that is on PATH, or in one of the folders `also_in` under the root."""
        folders = [self.env.get("PATH", os.defpath), *(str(self.root / folder) for folder in also_in)]
        return shutil.which(tool, path=os.pathsep.join(folders))

    def run(self, tool: str, *arguments: str) -> str:
        """Run a tool and return its output. There is no time limit: a hung probe is killed with its tools."""
        command = " ".join((os.path.basename(tool), *arguments))
        try:
            with subprocess.Popen(
                [tool, *arguments],
                env={**self.env, "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as process:
                assert process.stdout
                output = process.stdout.read(_MAX_OUTPUT_BYTES + 1)
                if len(output) > _MAX_OUTPUT_BYTES:
                    process.kill()
                    raise ProbeError(f"`{command}` printed more than 1 MiB")
        except OSError as error:
            raise ProbeError(f"`{command}` cannot be run: {error.strerror}") from None
        text = output.decode(errors="replace")
        if process.returncode:
            raise ProbeError(f"`{command}` failed with code {process.returncode} and printed {excerpt(text)}")
        return text


class Probe(ABC):
    """Finds and reads one vendor's devices."""

    # The library, tool or driver that it asks, as messages name it.
    source: ClassVar[str]
    # The first of these variables that the daemon itself has limits the devices that it offers.
    mask_variables: ClassVar[tuple[str, ...]] = ()

    def __init__(self, host: ProbeHost) -> None:
        self._host = host

    @abstractmethod
    def detect(self) -> bool:
        """Whether the hardware may be here. It runs in the daemon: start no process, and load no library."""

    @abstractmethod
    def read(self) -> ProbeReading:
        """Read every device, or raise `ProbeError`. It may hang or crash, so it runs in a child process."""

    def let_go_of(self, identities: Collection[str]) -> None:  # noqa: B027
        """Close these devices until the next reading. One that any process holds open cannot be reset."""


def whole_number(text: str | None) -> int | None:
    """Parse plain digits. `int` would also take a sign, underscores and other scripts' digits."""
    text = (text or "").strip()
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 20 else None


def fraction(percent: int | None) -> float | None:
    return percent / 100 if percent is not None and 0 <= percent <= 100 else None


def excerpt(text: str) -> str:
    """Shorten a tool's output to one line that a message can quote."""
    return " ".join(text[:1000].split())[:160] or "nothing"
