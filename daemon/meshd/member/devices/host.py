"""All that a probe may touch: files under the host's root, the vendor's tools, and the environment."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from meshd.member.devices.reading import MIB, ProbeError, excerpt, whole_number

_OUTPUT_BYTES = MIB
# The kernel gives the machine's own PID namespace this number.
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


@dataclass(frozen=True)
class Host:
    root: Path
    timeout: float
    tpu_metadata_url: str | None = None
    env: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def exists(self, path: str) -> bool:
        return os.path.exists(self.root / path)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.root / folder))
        except OSError:
            return []

    def numbered(self, folder: str) -> list[int]:
        return sorted(number for name in self.names(folder) if (number := whole_number(name)) is not None)

    def text(self, path: str) -> str | None:
        try:
            with open(self.root / path, encoding="utf-8", errors="replace") as file:
                return file.read(_OUTPUT_BYTES)
        except OSError:
            return None

    def word(self, path: str) -> str:
        return (self.text(path) or "").strip()[:200]

    def number(self, path: str) -> int | None:
        return whole_number(self.text(path))

    def memory(self) -> int:
        if match := re.search(r"^MemTotal: +([0-9]{1,12}) kB$", self.text("proc/meminfo") or "", re.M):
            return int(match[1]) * 1024
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def in_container(self) -> bool:
        try:
            return os.readlink(self.root / "proc/self/ns/pid") != _FIRST_PID_NAMESPACE
        except OSError:
            return False

    def find(self, tool: str, *also_in: str) -> str | None:
        """On PATH, or in a folder under the root where the vendor puts it."""
        folders = [self.env.get("PATH", os.defpath), *(str(self.root / folder) for folder in also_in)]
        return shutil.which(tool, path=os.pathsep.join(folders))

    def run(self, tool: str, *arguments: str) -> str:
        """What it printed. It has no time limit of its own: a probe that hangs is killed with its tools."""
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
                output = process.stdout.read(_OUTPUT_BYTES + 1)
                if len(output) > _OUTPUT_BYTES:
                    process.kill()
                    raise ProbeError(f"`{command}` printed more than 1 MiB")
        except OSError as error:
            raise ProbeError(f"`{command}` cannot be run: {error.strerror}") from None
        text = output.decode(errors="replace")
        if process.returncode:
            raise ProbeError(f"`{command}` failed with code {process.returncode} and printed {excerpt(text)}")
        return text
