"""The daemon's configuration: a TOML file, overridden by `MESHD_CONFIG_*` variables."""

import os
import re
import socket
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import AfterValidator, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from meshd.base.system_files import read_limited
from meshd.config.bus import BusSettings
from meshd.config.fleet import Quotas, Timings
from meshd.config.member import (
    DeviceSettings,
    EngineSettings,
    FileSettings,
    MetricsSettings,
    ModelSettings,
    PythonSettings,
)
from meshd.config.owner import OwnerSettings
from meshd_protocol.errors import invalid
from meshd_protocol.membership import MEMBER_PREFIX, member_user
from meshd_protocol.models import (
    Argv,
    Environment,
    FunctionName,
    InputModel,
    Name,
    OsText,
    explained,
    refuse_unknown,
)
from meshd_protocol.resources import Port
from meshd_protocol.subjects import DEFAULT_FLEET, FleetName
from meshd_protocol.units import Size, check_memory_size

_PREFIX = "MESHD_CONFIG_"
# For people's private accounts. Neither Debian nor systemd gives these out, and containers have them too.
PRIVATE_UIDS = range(60_706, 61_184)
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def private_name(uid: int) -> str:
    return f"meshd-{uid}"


def _host(text: str) -> str:
    """Check a host name or an IP address. It goes into URLs and comma-separated lists."""
    if not re.fullmatch(r"[\w.-]{1,253}|[0-9A-Fa-f.]*(:[0-9A-Fa-f.]*){2,7}(%[\w.-]+)?", text, re.ASCII):
        raise ValueError(f"{text[:40]!r} is not a host name or an IP address; give no port or scheme")
    if text in ("0.0.0.0", "::"):
        raise ValueError(f"other machines cannot connect to {text}; give one address of this machine")
    return text


def _port_range(ports: list[int]) -> list[int]:
    if len(ports) != 2 or ports[0] > ports[1]:
        raise ValueError("should be the first and the last port, such as [20000, 29999]")
    return ports


class ProgramSettings(InputModel):
    command: Argv | None = None
    function: FunctionName | None = None
    resident: Argv | None = None
    python: OsText | None = None
    cwd: OsText | None = None
    # Whether, with no `cwd`, it runs among the files that a job sends. Unset, it follows `allow_adhoc`.
    in_scratch: bool | None = None
    env: Environment = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(kind is not None for kind in (self.command, self.function, self.resident)) != 1:
            raise ValueError("a program is exactly one of command, function and resident")
        if self.python and not self.function:
            raise ValueError("python goes with function")
        return self


class ElectionSettings(InputModel):
    eligible: bool = True


class RunSettings(InputModel):
    user: Name | None = None
    as_submitter: bool = False
    homes: Path = Path("/var/lib/meshd-homes")
    # False keeps to signals and polling, even where the daemon could make cgroups.
    cgroups: bool = True
    # Read by `meshd install`, which opens these paths in the service's read-only file system.
    writable: list[Path] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_user(self) -> Self:
        if self.as_submitter and not self.user:
            raise ValueError(
                'as_submitter needs a user for the jobs of no person, such as user = "meshd-job"'
            )
        return self


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_nested_delimiter="__", frozen=True)

    name: Name = Field(default_factory=socket.gethostname)
    fleet: FleetName = DEFAULT_FLEET
    address: Annotated[str, AfterValidator(_host)] | None = None
    ports: Annotated[list[Port], AfterValidator(_port_range)] = [20000, 29999]
    state_dir: UserPath = Field(default_factory=lambda: platformdirs.user_state_path("meshd"))
    cpus: float = Field(default_factory=usable_cpus, ge=0, le=100_000)
    memory: Annotated[Size, AfterValidator(check_memory_size)] | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    # Unset, it is true only on the embedded bus, which nobody but this user can reach.
    allow_adhoc: bool | None = None
    host_root: Path = Path("/")
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    bus: BusSettings = Field(default_factory=BusSettings)
    run: RunSettings = Field(default_factory=RunSettings)
    election: ElectionSettings = Field(default_factory=ElectionSettings)
    owner: OwnerSettings = Field(default_factory=OwnerSettings)
    devices: DeviceSettings = Field(default_factory=DeviceSettings)
    files: FileSettings = Field(default_factory=FileSettings)
    models: ModelSettings = Field(default_factory=ModelSettings)
    python: PythonSettings = Field(default_factory=PythonSettings)
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)
    timings: Timings = Field(default_factory=Timings)
    limits: Quotas = Field(default_factory=Quotas)
    engines: EngineSettings = Field(default_factory=dict)
    programs: dict[Name, ProgramSettings] = Field(default_factory=dict)

    # The folder of the file that was read. Named functions are imported from it too.
    _folder: Path | None = None

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if (user := self.bus.user or "").startswith(MEMBER_PREFIX) and user != member_user(self.name):
            fix = "to rename it, use a new token with `meshd join --name`"
            raise ValueError(f"the login {user} cannot be used under the name {self.name!r}; {fix}")
        return self

    @property
    def folder(self) -> Path | None:
        return self._folder

    @property
    def allows_adhoc(self) -> bool:
        return not self.bus.servers if self.allow_adhoc is None else self.allow_adhoc

    def located_in(self, folder: Path | None) -> Self:
        """Record the folder of the configuration file, and return a copy with `[bus]` paths resolved."""
        self._folder = folder
        return self.model_copy(update={"bus": self.bus.located_in(folder or Path())})

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[PydanticBaseSettingsSource, ...]:
        return sources["env_settings"], sources["init_settings"]


def load_config(path: Path | None) -> Config:
    where = path or "the configuration"
    try:
        variables = (name.removeprefix(_PREFIX) for name in os.environ if name.startswith(_PREFIX))
        refuse_unknown((name.partition("__")[0].lower() for name in variables), Config.model_fields)
    except ValueError as error:
        raise invalid(f"{_PREFIX}* variables: {error}") from None
    try:
        data: dict[str, Any] = {}
        if path:
            with path.open(encoding="utf-8-sig") as file:
                data = tomllib.loads(read_limited(file, path))
        refuse_unknown(data, Config.model_fields)
        config = Config(**data)
    except ValidationError as error:
        raise invalid(f"{where}: {explained(error)}") from None
    except OSError as error:
        raise invalid(f"{where}: {error.strerror}") from None
    except SettingsError:
        raise invalid(f'a list or table in a {_PREFIX}* variable is JSON, such as ["nats://bus1"]') from None
    except ValueError as error:
        raise invalid(f"{where}: {error}") from None
    return config.located_in(path.resolve().parent if path else None)
