"""A member's settings: `[devices]`, `[engines]`, `[files]`, `[models]`, `[python]` and `[metrics]`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, Field, TypeAdapter, field_validator

from meshd_protocol.limits import GIB
from meshd_protocol.models import Argv, Count, InputModel, Name, refuse_unknown
from meshd_protocol.placement import Engine
from meshd_protocol.resources import BACKENDS, Backend, Port, device_key
from meshd_protocol.units import Duration, Size

_ALL_DEVICES = "*"


def _accelerator(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{name} is no accelerator; choose from {', '.join(BACKENDS)}")
    return name


def _device_selector(text: str) -> str:
    if text == _ALL_DEVICES:
        return text
    match = re.fullmatch(r"([^:]+)(?::([0-9]{1,9}))?", text)
    if not match:
        raise ValueError(f"{text[:40]!r} is neither a backend nor a device such as cuda:0")
    backend = _accelerator(TypeAdapter(Backend).validate_python(match[1]))
    return device_key(backend, int(match[2])) if match[2] else backend


def _one_device(text: str) -> str:
    if ":" not in (key := _device_selector(text)):
        raise ValueError(f"{text[:40]!r} is not a device such as rocm:0")
    return key


def adapter_name(name: str) -> str:
    if not re.fullmatch(r"[^/\s\0]{1,128}", name) or name in (".", ".."):
        raise ValueError(f"{name[:40]!r} is not the name of a network adapter")
    return name


def _web_address(url: str) -> str:
    if not re.fullmatch(r"https?://[^/\s?#]+[^\s?#]*", url):
        raise ValueError("should be an http:// or https:// URL with no query")
    return url


class DeviceSettings(InputModel):
    backends: list[Annotated[Backend, AfterValidator(_accelerator)]] = list(BACKENDS)
    # One size for every device, or a table by backend or by device.
    reserve: dict[Annotated[str, AfterValidator(_device_selector)], Size] = {}
    # A processor's built-in graphics to offer.
    include: list[Annotated[str, AfterValidator(_one_device)]] = []
    # For a Vulkan build of llama.cpp: each device's number there.
    vulkan: dict[Annotated[str, AfterValidator(_one_device)], Count] = {}
    # For programs that parse only integers in CUDA_VISIBLE_DEVICES.
    cuda_indexes: bool = False
    # By NPU index. When it is empty, the vendor's file is read.
    adapters: dict[Count, list[Annotated[str, AfterValidator(adapter_name)]]] = {}
    tpu_metadata_url: Annotated[str, AfterValidator(_web_address)] | None = None

    period: Duration = Field(default=1, ge=0.05)
    timeout: Duration = Field(default=10, ge=0.1)
    stable_after: Duration = 10
    # How long a device stays in the pool while its probe cannot say how it is.
    lost_after: Duration = 60

    @field_validator("reserve", mode="before")
    @classmethod
    def _for_every_device(cls, reserve: Any) -> Any:
        return reserve if isinstance(reserve, dict) else {_ALL_DEVICES: reserve}

    def reserved(self, backend: str, index: int) -> int:
        names = (device_key(backend, index), backend, _ALL_DEVICES)
        return next((self.reserve[name] for name in names if name in self.reserve), 0)


# llama.cpp's RPC has no authentication, so naming its server is how a member opts in.
RPC = "llama.cpp-rpc"

Commands = Mapping[str, Sequence[str]]


def _check_engines(engines: dict[str, list[str]]) -> dict[str, list[str]]:
    refuse_unknown(engines, (*get_args(Engine), RPC))
    return engines


EngineSettings = Annotated[dict[str, Argv], AfterValidator(_check_engines)]


def offered(engines: Commands) -> list[str]:
    return sorted(engines.keys() - {RPC})


def serves_rpc(engines: Commands) -> bool:
    return RPC in engines


class FileSettings(InputModel):
    # Where scratch folders are made. The items' account has to be able to write there.
    scratch: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    cache_bytes: Size = 10 * GIB
    # Unset, a checkpoint may be as large as its job's quota.
    checkpoint_bytes: Size | None = None


class PythonSettings(InputModel):
    # The package index that environments are built from. Unset, it is uv's default.
    index: str | None = None
    # Folders with more interpreters than the daemon's own and those on its path.
    search: list[Annotated[Path, AfterValidator(Path.expanduser)]] = []
    # For each account's environments.
    cache_bytes: Size = 20 * GIB


class ModelSettings(InputModel):
    # Unset, it is the daemon's HF_ENDPOINT, or the Hugging Face hub.
    hub: Annotated[str, AfterValidator(_web_address)] | None = None
    # Where public models are kept.
    folder: Annotated[Path, AfterValidator(Path.expanduser), AfterValidator(Path.absolute)] | None = None
    # For that folder, and for each person's private models.
    cache_bytes: Size = 200 * GIB


class MetricsSettings(InputModel):
    # Without a port there is no endpoint.
    port: Port | None = None
    # The endpoint has no authentication, and names the members.
    address: Name = "127.0.0.1"
