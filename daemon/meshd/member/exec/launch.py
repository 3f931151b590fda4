"""Works out what a runner is told to run a lease on this machine: its arguments, directory and variables."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, Literal

from meshd.base.network import LOOPBACK_INTERFACE
from meshd.base.system_files import current_umask
from meshd.config.daemon import Config, ProgramSettings
from meshd.guard.account import Account
from meshd.member.core.events import Run
from meshd.member.devices import visibility
from meshd.member.devices.probes.base import ProbeHost
from meshd.member.devices.probes.nvidia import NvidiaProbe
from meshd.member.exec import workloads
from meshd.member.scratch.scratch import Scratch
from meshd.member.scratch.workspace import wants_scratch
from meshd.runner import template
from meshd.scheduling.capacity import claim_of
from meshd.serving import engines
from meshd_protocol import codec, limits
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobDocument
from meshd_protocol.resources import Claim

Kind = Literal["command", "engine", "function", "resident"]
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ", "TMPDIR")
# A runner sets these too late for its own interpreter, so a job that has any gets a runner started with them.
_READ_AT_START = ("LD_", "DYLD_", "PYTHON", "LANG", "LC_", "TZ", "MALLOC_")
_PYTHON = re.compile(r"(python|pypy)[0-9.]*")
# Left unset, these would follow `OMP_NUM_THREADS`.
_OPENMP_FOLLOWERS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"),
    *("POLARS_MAX_THREADS", "JULIA_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "LOKY_MAX_CPU_COUNT"),
)
_AD_HOC = ProgramSettings.model_construct()


@dataclass(frozen=True)
class Interpreter:
    """What a runner is started with, and cannot change afterwards."""

    path: str = sys.executable
    env: tuple[tuple[str, str], ...] = ()
    # None is the daemon's own.
    account: Account | None = None


@dataclass(frozen=True)
class Launch:
    """A lease's program as this machine runs it. `order` is the part that is sent to the runner."""

    job: int
    token: str
    program: str
    kind: Kind
    # A runner that has served a launch can serve others of its key and account. None serves one lease only.
    key: bytes | None
    # Whether the key can be that of another job's launch.
    shared: bool
    interpreter: Interpreter
    # The interpreter of the environment that its job names.
    python: str | None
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
    def __init__(self, config: Config, shared: Account | None = None) -> None:
        # What replicas and gangs' parts listen on.
        self.interface = LOOPBACK_INTERFACE
        self.environment = _clean_environment()
        self.shared = shared
        self._config = config
        self._umask = current_umask()
        self._directory = os.getcwd()
        # The shared account can write in its own home, so a person's programs must not look there.
        self._in_shared_home = shared is not None and os.path.realpath(shared.home) == self._directory
        self._folder = str(config.folder or "")
        self._python_path = [*map(os.path.abspath, _python_path(os.environ))]

    def launch(
        self,
        run: Run,
        account: Account | None = None,
        python: str | None = None,
        scratch: Scratch | None = None,
    ) -> Launch:
        job, lease, config = run.job, run.grant.lease, self._config
        claim = lease.claim or claim_of(job.needs)
        engine = workloads.engine_command(run, claim, self.interface.ip, config)
        program = self._program(run, engine, python)
        kind = _kind(program, engine)
        if job.batch and kind != "function":
            raise invalid(f"batch goes with a function, and {job.program} is a {kind}")
        if job.stdin and kind != "command":
            raise invalid(f"stdin goes with a command, and {job.program} is a {kind}")
        home, cwd = self._folders(run, program, account)
        homes = [home, self._folder or home]
        if scratch and scratch.folder and not program.cwd and self._may_run_among_sent(job, program, engine):
            cwd = scratch.folder
        argv = [*(program.command or program.resident or ())]
        given = job.env | program.env
        threads = _thread_variables(claim.millicpus, given)
        defaults = engine.env if engine else workloads.torch_variables(run) | threads
        added = workloads.socket_variables(run, self.interface) | defaults | given
        if python:
            path = added.get("PATH", self.environment.get("PATH", os.defpath))
            added |= {"PATH": f"{os.path.dirname(python)}{os.pathsep}{path}"}
        if (job.program or engine) and argv and _is_relative_path(argv[0]):
            argv[0] = os.path.join(home, argv[0])
        if job.program and argv and cwd != home:
            added |= import_variables(argv, homes, added)
            argv = resolve_paths(argv, homes)
        # A job with no items is taken as typed. A member's own command is a template all the same.
        templated = 0 if engine else None if job.has_items else len(argv) if job.program else 0
        argv += () if engine else job.args
        if job.append_input and job.has_items and kind == "command":
            argv = template.with_input(argv, job.shell)
        own_paths = homes if job.program else [cwd] if run.grant.without_cwd else [cwd, job.cwd or cwd]
        order = {
            "kind": kind,
            "argv": argv,
            "function": program.function,
            "import_paths": [*dict.fromkeys(own_paths), *_python_path(added), *self._python_path],
            "callable": job.callable,
            "modules": job.modules,
            "cloudpickle": _cloudpickle_folder() if job.pickled else None,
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
        visible = self._visibility(run, engine)
        key = _reuse_key(run, kind, [order, added, program.python], visible, claim)
        order |= _job_settings(run, kind, scratch) | {"templated": templated}
        own = {"MESHD_JOB": str(lease.job), "MESHD_MEMBER": config.name, **workloads.identity_variables(run)}
        # The caller's may name the same folder through a link.
        own["PWD"] = added.get("PWD", cwd) if cwd == job.cwd else cwd
        base = self.environment | (account.variables if account else {})
        env = {**base, **added, **visible, **own, **(scratch.env if scratch else {})}
        order["env"] = {name: value for name, value in env.items() if value is not None}
        changed = ((name, value) for name, value in added.items() if base.get(name) != value)
        early = (each for each in changed if each[0].startswith(_READ_AT_START) and each[0] != "PYTHONPATH")
        interpreter = Interpreter(program.python or sys.executable, tuple(early), account)
        return Launch(
            job=lease.job,
            token=lease.token,
            program=job.program_key,
            kind=kind,
            key=key,
            shared=_shared_between_jobs(job, kind),
            interpreter=interpreter if program.function else Interpreter(account=account),
            python=python,
            memory_limit=run.grant.memory or job.needs.memory,
            claim=claim,
            release_seconds=visibility.release_seconds(run.devices),
            order=order,
            arguments=[program.function, *argv] if program.function else argv,
        )

    def _visibility(self, run: Run, engine: engines.EngineCommand | None) -> visibility.Variables:
        config, rocm = self._config, any(each.backend == "rocm" for each in run.devices)
        indexes = config.devices.cuda_indexes or bool(engine and engine.cuda_indexes)
        nvidia = rocm and NvidiaProbe(ProbeHost(config.host_root, 0)).detect()
        return visibility.variables(run.devices, run.present, cuda_indexes=indexes, nvidia=nvidia)

    def _folders(self, run: Run, program: ProgramSettings, account: Account | None) -> tuple[str, str]:
        """The member's own folder for the program, and where it runs if not among sent files."""
        job, personal = run.job, account.home if account and run.job.person else None
        directory = personal if personal and self._in_shared_home else self._directory
        # Never the job's folder: a submitter must not choose which `./solver` a name means.
        if program.cwd:
            return (own := os.path.join(self._folder or directory, program.cwd)), own
        if job.cwd and not run.grant.without_cwd:
            return directory, job.cwd
        return directory, directory if job.program else personal or directory

    def _may_run_among_sent(
        self, job: JobDocument, program: ProgramSettings, engine: engines.EngineCommand | None
    ) -> bool:
        """A program may read a Makefile or load libraries from its folder, which amounts to ad-hoc work."""
        if engine:
            return bool(job.args)
        if job.program:
            return self._config.allows_adhoc if program.in_scratch is None else program.in_scratch
        return True

    def _umask_for(self, job: JobDocument) -> int:
        """The items' umask. A submitter can make a member's own program more private, and no less."""
        if job.umask is None:
            return self._umask
        return job.umask | self._umask if job.program else job.umask

    def _program(self, run: Run, engine: engines.EngineCommand | None, python: str | None) -> ProgramSettings:
        job = run.job
        if job.program:
            return self._config.programs[job.program]
        argv = engine.argv if engine else job.command
        if job.shell:
            argv = template.shell_command(" ".join(job.command or ()))
        return _AD_HOC.model_copy(
            update={"command": argv, "function": job.function, "python": job.python or python}
        )


@cache
def _cloudpickle_folder() -> str:
    """For a runner whose environment lacks it. The daemon itself never imports it."""
    spec = find_spec("cloudpickle")
    assert spec is not None
    return os.path.dirname(spec.origin or "")


def _job_settings(run: Run, kind: Kind, scratch: Scratch | None) -> dict[str, Any]:
    """The part of an order that may differ between the jobs of one runner."""
    job = run.job
    # A replica's output has no end, and the daemon takes the latest part of it.
    kept = not run.rules.endless and job.results != "none"
    return {
        "code": [each.model_dump() for each in job.code],
        "grace": job.grace,
        "shell": job.shell,
        "terminal": job.terminal and (job.terminal.rows, job.terminal.columns),
        "output_limit": run.grant.quota if kept else 0,
        "whole_output": kept and job.results == "all",
        "stdin": scratch and scratch.stdin,
        "scratch": scratch and scratch.folder,
        "outbox": scratch and scratch.outbox(command=kind == "command"),
    }


def _kind(program: ProgramSettings, engine: engines.EngineCommand | None) -> Kind:
    if engine:
        return "engine"
    return "command" if program.command else "function" if program.function else "resident"


def _reuse_key(
    run: Run, kind: Kind, program: object, visible: visibility.Variables, claim: Claim
) -> bytes | None:
    if claim.port is not None or run.job.terminal:
        return None
    job, token = run.job, run.grant.lease.token
    if kind == "command":
        return b"" if _shared_between_jobs(job, kind) else token.encode()
    devices = [(each.key, each.millis, each.memory) for each in claim.devices]
    identity = [job.program, job.runner_key, program] if _shared_between_jobs(job, kind) else token
    return codec.pack([identity, visible, devices])


def _shared_between_jobs(job: JobDocument, kind: Kind) -> bool:
    """Whether the runner may go on to serve another job."""
    # An ad-hoc function's state is its caller's, and a resident was told its job at start.
    if wants_scratch(job):
        return False
    return kind == "command" or (kind == "function" and bool(job.program or job.runner_key))


def _is_relative_path(executable: str) -> bool:
    return "/" in executable and not executable.startswith("{")


def _clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")}


def _python_path(env: Mapping[str, str]) -> list[str]:
    return [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]


def resolve_paths(argv: Sequence[str], homes: Sequence[str]) -> list[str]:
    """Makes each argument absolute that names a file in one of the member's `homes`.

    A named program may run in a folder that the submitter chose or filled. In `["python", "render.py"]`
    the member means its own script, even if the job sends one of that name.
    """
    return [argv[0], *(_resolve_path(argument, homes) for argument in argv[1:])]


def import_variables(argv: Sequence[str], homes: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Variables that make `python -m` or `-c` import from `homes`, and not from the working directory."""
    if not _imports_from_cwd(argv):
        return {}
    path = dict.fromkeys(filter(None, (*homes, env.get("PYTHONPATH"))))
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(path)}


def _resolve_path(argument: str, homes: Sequence[str]) -> str:
    option, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
    if not value or "{" in value or value in (".", "./"):
        return argument
    for path in (os.path.join(home, value) for home in homes):
        # A bare word is more likely a subcommand, as in `cargo build`, than the folder of that name.
        if os.path.isfile(path) or ("/" in value and os.path.isdir(path)):
            return option + equals + path
    return argument


def _imports_from_cwd(argv: Sequence[str]) -> bool:
    pythons = (at for at, each in enumerate(argv) if _PYTHON.fullmatch(os.path.basename(each)))
    python = next(pythons, len(argv))
    for earlier, argument in pairwise(argv[python:]):
        if re.match(r"-[bBdEiIOPqsSuvx]*[mc]", argument):
            return True
        if not argument.startswith("-") and earlier not in ("-W", "-X"):
            # A script. The options after it are its own.
            break
    return False


def _thread_variables(millicpus: int, given: Mapping[str, str]) -> dict[str, str]:
    """Defaults that keep numerical libraries to the claimed CPUs. The `given` variables override them."""
    claimed = str(math.ceil(millicpus / 1000))
    openmp = given.get("OMP_NUM_THREADS", "").partition(",")[0] or claimed
    return dict.fromkeys(_THREAD_VARIABLES, claimed) | dict.fromkeys(_OPENMP_FOLLOWERS, openmp)
