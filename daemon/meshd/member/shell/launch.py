"""What a runner has to be told to run a job on this machine."""

import os
import pwd
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshd.config import Config, ProgramSettings
from meshd_protocol import codec, limits
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Holding

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ", "TMPDIR")
# A runner sets these too late for its own interpreter, so a job that has any gets a runner started with them.
_READ_AT_START = ("LD_", "DYLD_", "PYTHON", "LANG", "LC_", "TZ", "MALLOC_")


@dataclass(frozen=True)
class Interpreter:
    path: str = sys.executable
    env: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Launch:
    token: str
    program: str
    # A runner that has served a launch can serve any other with the same key.
    key: bytes
    interpreter: Interpreter
    memory: int
    order: dict[str, Any]


def clean_environment(user: str | None) -> dict[str, str]:
    account = {"HOME": pwd.getpwnam(user).pw_dir, "USER": user, "LOGNAME": user} if user else {}
    inherited = {
        name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")
    }
    return inherited | account


def launch_of(job: JobDocument, lease: Holding, config: Config) -> Launch:
    if job.program:
        program = config.programs[job.program]
    else:
        program = ProgramSettings(command=job.command, function=job.function, python=job.python)
    # The member's own folder, never the job's: a submitter must not choose which `./solver` a name means.
    home = os.path.join(config.folder or os.getcwd(), program.cwd) if program.cwd else os.getcwd()
    cwd = home if program.cwd else job.cwd or home
    added = job.env | program.env
    argv = [*(program.command or program.resident or ()), *job.args]
    if job.program and not program.function and "/" in argv[0] and not argv[0].startswith("{"):
        argv[0] = os.path.join(home, argv[0])
    own_paths = [home, str(config.folder or home)] if job.program else [cwd]
    order = {
        "kind": "command" if program.command else "function" if program.function else "resident",
        "argv": argv,
        "function": program.function,
        "import_paths": [*own_paths, *_python_path(added), *map(os.path.abspath, _python_path(os.environ))],
        "setup": job.setup,
        "cwd": cwd,
        "paths": job.needs.paths,
        "timed": job.timeout is not None,
        "output_limit": limits.OUTPUT_BYTES,
    }
    # An ad-hoc function may have been edited since the last job, and a resident was told its job at start.
    shared = (
        codec.pack([job.program, order, added]) if job.program and program.function else lease.token.encode()
    )
    order["env"] = (
        clean_environment(config.run.user)
        | added
        | {"MESHD_JOB": str(lease.job), "MESHD_MEMBER": config.name}
    )
    early = tuple((k, v) for k, v in added.items() if k.startswith(_READ_AT_START) and k != "PYTHONPATH")
    interpreter = Interpreter(program.python or sys.executable, early) if program.function else Interpreter()
    return Launch(
        lease.token, job.program_key, b"" if program.command else shared, interpreter, job.needs.memory, order
    )


def _python_path(env: Mapping[str, str]) -> list[str]:
    return [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
