"""A language model to serve, and the ways to place it on members and devices."""

import re
from collections.abc import Iterable
from posixpath import basename
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from meshd_protocol.models import Count, InputModel, WireModel
from meshd_protocol.units import Size

LAYERS = 1024
DEFAULT_CONTEXT = 8192
DEFAULT_UTILIZATION = 0.9

Engine = Literal["llama.cpp", "vllm"]

# By engine, the figures that placement cannot do without.
_REQUIRED_FIELDS = {"llama.cpp": ("layers", "layer_bytes"), "vllm": ("weight_bytes",)}
_ENGINE_FIELDS = {
    "llama.cpp": (
        *("layer_bytes", "kv_bytes_per_layer", "output_bytes"),
        *("device_overhead", "unified_overhead", "ram"),
    ),
    "vllm": ("weight_bytes", "cache_bytes", "heads", "kv_heads", "vocabulary", "split_units"),
}
# The flags that carry a claim or an address. A second copy would break the claim or open another port.
_RESERVED_FLAGS = {
    "llama.cpp": {
        *("--host", "--port", "--rpc", "-m", "--model", "-c", "--ctx-size", "-t", "--threads"),
        *("-ngl", "--gpu-layers", "--n-gpu-layers", "-ts", "--tensor-split", "-sm", "--split-mode"),
    },
    "vllm": {
        *("--host", "--port", "--model", "--max-model-len", "--gpu-memory-utilization"),
        *("-tp", "--tensor-parallel-size", "-pp", "--pipeline-parallel-size"),
        *("-n", "--nnodes", "-r", "--node-rank", "--master-addr", "--master-port", "--headless"),
    },
}


_HUB_PREFIX = "hf:"
_HUB_WORD = r"\w[\w.-]{0,95}"


class HubName(NamedTuple):
    """A model on the Hugging Face hub: `hf:ORG/REPO[@REVISION][/FILE]`."""

    repository: str
    revision: str | None
    # A file or a folder in it, or nothing.
    inside: str

    @classmethod
    def parse(cls, text: str) -> "HubName":
        form = rf"{_HUB_PREFIX}({_HUB_WORD}/{_HUB_WORD})(?:@({_HUB_WORD}))?((?:/\w[^/]*)*)/?"
        if not (match := re.fullmatch(form, text, re.ASCII)):
            raise ValueError(f"{text[:80]!r} is not of the form hf:ORG/REPO or hf:ORG/REPO/FILE")
        return cls(match[1], match[2], match[3].removeprefix("/"))


def _check_path(text: str) -> str:
    if "\0" in text:
        raise ValueError("cannot hold a NUL character")
    if text.startswith("-"):
        raise ValueError("cannot start with a dash")
    if text.startswith(_HUB_PREFIX):
        HubName.parse(text)
    return text


_Figure = Annotated[StrictInt, Field(ge=1, lt=2**31)]


class ModelSpec(InputModel):
    engine: Engine
    path: Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_check_path)] | None = None
    context: Annotated[StrictInt, Field(ge=1, lt=2**31)] | None = None
    cpu_offload: StrictBool = False
    distributed: StrictBool = False
    utilization: float = Field(DEFAULT_UTILIZATION, gt=0, le=1, strict=True)

    # The number of transformer blocks. The output is one layer more.
    layers: Annotated[StrictInt, Field(ge=1, le=LAYERS)] | None = None
    layer_bytes: Size | None = None
    kv_bytes_per_layer: Size | None = None
    # Where blocks differ, each one's weights and KV cache. The two figures above are then their means.
    block_bytes: Annotated[list[Size], Field(max_length=LAYERS)] | None = None
    output_bytes: Size | None = None
    device_overhead: Size | None = None
    unified_overhead: Size | None = None
    # What the engine takes of RAM when every layer is on a device.
    ram: Size | None = None

    weight_bytes: Size | None = None
    # The KV cache of one request of `context` tokens.
    cache_bytes: Size | None = None
    heads: _Figure | None = None
    kv_heads: _Figure | None = None
    vocabulary: _Figure | None = None
    # The most equal parts that each layer's weights can be cut into. Quantised, they are whole blocks.
    split_units: _Figure | None = None

    # Of a model on the hub: the commit that was sized, and the size of the files that its engine needs.
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None = None
    download_bytes: Size | None = None

    @model_validator(mode="after")
    def _check_figures(self) -> Self:
        other = "vllm" if self.engine == "llama.cpp" else "llama.cpp"
        foreign = [name for name in _ENGINE_FIELDS[other] if getattr(self, name) is not None]
        if self.engine == "llama.cpp" and self.utilization != DEFAULT_UTILIZATION:
            foreign.append("utilization")
        if self.engine == "vllm" and self.cpu_offload:
            foreign.append("cpu_offload")
        if foreign:
            raise ValueError(f"{foreign[0]} goes with the engine {other}, not {self.engine}")
        required = _REQUIRED_FIELDS[self.engine]
        missing = [name for name in required if getattr(self, name) is None]
        if missing and len(missing) < len(required):
            raise ValueError(f"{' and '.join(required)} go together, and {missing[0]} is missing")
        if missing and self.path is None:
            raise ValueError(f"needs a path, or the figures in its place: at least {' and '.join(missing)}")
        if self.block_bytes is not None and len(self.block_bytes) != self.layers:
            raise ValueError("block_bytes needs one size for each of the layers")
        if 0 in (self.layer_bytes, self.weight_bytes):
            raise ValueError(f"{required[-1]} should be more than 0")
        return self

    @property
    def sized(self) -> bool:
        return (self.weight_bytes if self.engine == "vllm" else self.layer_bytes) is not None

    @property
    def hub(self) -> HubName | None:
        return HubName.parse(self.path) if self.path and self.path.startswith(_HUB_PREFIX) else None

    @property
    def short_name(self) -> str:
        """`ORG/REPO` for a whole repository, and otherwise the name of its file or folder."""
        if (hub := self.hub) and not hub.inside:
            return hub.repository
        return re.sub(r"(?i)(-00001-of-[0-9]{5})?\.gguf$", "", basename((self.path or "").rstrip("/")))

    def check_arguments(self, arguments: Iterable[str]) -> None:
        for argument in arguments:
            # Both engines read an underscore in a flag as a dash.
            if (flag := argument.partition("=")[0].replace("_", "-")) in _RESERVED_FLAGS[self.engine]:
                raise ValueError(f"args: meshd sets {flag} itself, from the model, needs and the placement")


class Candidate(WireModel):
    """One way to place a model. `vram` and `ram` are what this member alone would claim."""

    member: str
    address: str | None = None
    backend: str
    gpu_indexes: list[int] = Field(default_factory=list)
    gpu_addresses: list[str] = Field(default_factory=list)
    # How many devices the member has.
    total_gpus: Count = 0
    vram: dict[int, Count] = Field(default_factory=dict)
    # It includes `vram` where memory is unified.
    ram: Count = 0
    # Set on the main member: the layers on all devices, its subordinates' too.
    offload_layers: Count | None = None
    # Each device's allocatable bytes, when llama.cpp uses several. `layers` is that split in whole layers.
    tensor_split: list[Count] = Field(default_factory=list)
    layers: dict[int, Count] = Field(default_factory=dict)
    # The device whose layers include the output.
    output_index: int | None = None
    # Set on the main member: vLLM's stages. The devices of a stage are tensor parallel.
    pipeline_parallel: Annotated[int, Field(ge=1)] = 1
    unified: bool = False
    score: float = 0
    subordinates: list["Candidate"] = Field(default_factory=list)

    @property
    def parts(self) -> list["Candidate"]:
        """The main member and its subordinates, by rank."""
        return [self, *self.subordinates]
