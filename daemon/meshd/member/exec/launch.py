"""What a runner has to be told to run a lease on this machine."""

import os
import pwd
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from meshd.base.kernel_files import current_umask
from meshd.config.daemon import Config, ProgramSettings
from meshd.member.core.events import Run
from meshd.member.devices import visibility
from meshd.member.exec import anchoring, gang_variables
from meshd.member.exec.threads import thread_variables
from meshd.member.scratch.scratch import Scratch
from meshd.member.scratch.workspace import wants_scratch
from meshd.runner import template
from meshd.scheduling.capacity import claim_of
from meshd.serving import engines
from meshd_protocol import codec, limits
from meshd_protocol.claims import Claim
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobDocument

Kind = Literal["command", "engine", "function", "resident"]

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ", "TMPDIR")
# A runner sets these too late for its own interpreter, so a job that has any gets a runner started with them.
_READ_AT_START = ("LD_", "DYLD_", "PYTHON", "LANG", "LC_", "TZ", "MALLOC_")


@dataclass(frozen=True)
class Interpreter:
    path: str = sys.executable
    env: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Launch:
    job: int
    token: str
    program: str
    kind: Kind
    # A runner that has served a launch can serve any other with the same key. None serves one lease only.
    key: bytes | None
    # Whether the key can be that of another job's launch.
    shared: bool
    interpreter: Interpreter
    memory_limit: int
    claim: Claim
    # How long its devices stay busy after its processes are killed.
    release_seconds: float
    order: dict[str, Any]
    # For `meshd status JOB INDEX`. A command's still have their placeholders.
    arguments: list[str]

    @property
    def loaded(self) -> bool:
        """Whether the program stays in memory, a device's too, between items."""
        return self.kind in ("function", "resident")

    @property
    def grace(self) -> float:
        return float(self.order["grace"])

    @property
    def devices(self) -> list[str]:
        return [each.key for each in self.claim.devices]


class Launcher:
    def __init__(self, config: Config) -> None:
        self.address = config.address
        self.environment = _clean_environment(config.run.user)
        self._config = config
        self._umask = current_umask()
        self._directory = os.getcwd()
        self._folder = str(config.folder or "")
        self._python_path = [*map(os.path.abspath, _python_path(os.environ))]

    def launch(self, run: Run, scratch: Scratch | None = None) -> Launch:
        job, lease, config = run.job, run.grant.lease, self._config
        claim = lease.claim or claim_of(job.needs)
        engine = self._engine(run, claim)
        program = self._program(run, engine)
        kind = _kind(program, engine)
        if job.batch and kind != "function":
            raise invalid(f"batch goes with a function, and {job.program} is a {kind}")
        if job.stdin and kind != "command":
            raise invalid(f"stdin goes with a command, and {job.program} is a {kind}")
        # The member's own folder, never the job's: a submitter must not choose which `./solver` a name means.
        home = os.path.join(self._folder or self._directory, program.cwd) if program.cwd else self._directory
        homes = [home, self._folder or home]
        # An engine loads libraries from its folder. Only ad-hoc arguments could name a sent file anyway.
        sent = scratch.folder if scratch and (job.args or not engine) else None
        cwd = home if program.cwd else sent or job.cwd or home
        argv = [*(program.command or program.resident or ())]
        given = job.env | program.env
        defaults = (
            engine.env if engine else gang_variables.defaults(run) | thread_variables(claim.millicpus, given)
        )
        added = defaults | given
        if (job.program or engine) and argv and _relative(argv[0]):
            argv[0] = os.path.join(home, argv[0])
        if job.program and argv and cwd != home:
            added |= anchoring.import_variables(argv, homes, added)
            argv = anchoring.anchored(argv, homes)
        # A job with no items is taken as typed. A member's own command is a template all the same.
        templated = 0 if engine else None if job.has_items else len(argv) if job.program else 0
        argv += () if engine else job.args
        if job.append_input and job.has_items and kind == "command":
            argv = template.with_input(argv)
        own_paths = homes if job.program else [cwd, job.cwd or cwd]
        order = {
            "kind": kind,
            "argv": argv,
            "function": program.function,
            "import_paths": [*dict.fromkeys(own_paths), *_python_path(added), *self._python_path],
            "setup": job.setup,
            "batch": job.batch,
            "cwd": cwd,
            "umask": self._umask_for(job),
            "paths": [
                *((path, "needs.paths") for path in job.needs.paths),
                *((path, "model.path") for path in (engine.paths if engine else ())),
            ],
            "timed": job.timeout is not None,
            "value_limit": limits.VALUE_BYTES,
        }
        # These win over the job's `env`, which could otherwise widen its claim.
        visible = visibility.variables(run.devices, run.present, config.devices)
        key = _key(run, kind, [order, added, program.python], visible, claim)
        order |= _job_settings(run, kind, scratch) | {"templated": templated}
        own = {"MESHD_JOB": str(lease.job), "MESHD_MEMBER": config.name, **gang_variables.fixed(run)}
        # The caller's may name the same folder through a link.
        own["PWD"] = added.get("PWD", cwd) if cwd == job.cwd else cwd
        env = {**self.environment, **added, **visible, **own, **(scratch.env if scratch else {})}
        order["env"] = {name: value for name, value in env.items() if value is not None}
        early = tuple(
            (name, value)
            for name, value in added.items()
            if name.startswith(_READ_AT_START)
            and name != "PYTHONPATH"
            and self.environment.get(name) != value
        )
        return Launch(
            job=lease.job,
            token=lease.token,
            program=job.program_key,
            kind=kind,
            key=key,
            shared=_shared(job, kind),
            interpreter=Interpreter(program.python or sys.executable, early)
            if program.function
            else Interpreter(),
            memory_limit=job.needs.memory,
            claim=claim,
            release_seconds=visibility.release_seconds(run.devices),
            order=order,
            arguments=[program.function, *argv] if program.function else argv,
        )

    def _umask_for(self, job: JobDocument) -> int:
        """A submitter can make a member's own program more private, and no less."""
        if job.umask is None:
            return self._umask
        return job.umask | self._umask if job.program else job.umask

    def _program(self, run: Run, engine: engines.Command | None) -> ProgramSettings:
        job = run.job
        if job.program:
            return self._config.programs[job.program]
        command = engine.argv if engine else job.command
        return ProgramSettings.model_construct(
            command=command, function=job.function, python=job.python, env={}
        )

    def _engine(self, run: Run, claim: Claim) -> engines.Command | None:
        grant, part = run.grant, run.grant.lease.part
        if run.job.model is None:
            return None
        if grant.model is None or grant.placement is None or claim.port is None:
            raise invalid("the leader gave the model no placement; upgrade the leader")
        return engines.launch(
            grant.model,
            grant.placement,
            part.rank if part else 0,
            grant.peers,
            claim.port,
            self.address,
            run.job.args,
            self._config.engines,
            claim.millicpus / 1000,
        )


def _job_settings(run: Run, kind: Kind, scratch: Scratch | None) -> dict[str, Any]:
    """The part of an order that may differ between the jobs of one runner."""
    job = run.job
    # A replica's output has no end, and the daemon takes the latest part of it.
    kept = not job.service and job.results != "none"
    return {
        "code": [each.model_dump() for each in job.code],
        "grace": job.grace,
        "output_limit": run.grant.quota if kept else 0,
        "whole_output": kept and job.results == "all",
        "stdin": scratch and scratch.stdin,
        "scratch": scratch and scratch.folder,
        "outbox": scratch and scratch.outbox(command=kind == "command"),
    }


def _kind(program: ProgramSettings, engine: engines.Command | None) -> Kind:
    if engine:
        return "engine"
    return "command" if program.command else "function" if program.function else "resident"


def _key(run: Run, kind: Kind, program: object, visible: visibility.Variables, claim: Claim) -> bytes | None:
    if claim.port is not None:
        return None
    job, token = run.job, run.grant.lease.token
    if kind == "command":
        return b"" if _shared(job, kind) else token.encode()
    devices = [(each.key, each.millis, each.memory) for each in claim.devices]
    return codec.pack(
        [[job.program, job.runner_key, program] if _shared(job, kind) else token, visible, devices]
    )


def _shared(job: JobDocument, kind: Kind) -> bool:
    """An ad-hoc function's state is its caller's, and a resident was told its job at start."""
    if wants_scratch(job):
        return False
    return kind == "command" or (kind == "function" and bool(job.program or job.runner_key))


def _relative(executable: str) -> bool:
    return "/" in executable and not executable.startswith("{")


def _clean_environment(user: str | None) -> dict[str, str]:
    account = {"HOME": pwd.getpwnam(user).pw_dir, "USER": user, "LOGNAME": user} if user else {}
    inherited = {
        name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")
    }
    return inherited | account


def _python_path(env: Mapping[str, str]) -> list[str]:
    return [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
