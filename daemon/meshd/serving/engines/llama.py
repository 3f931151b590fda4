"""Arguments for llama.cpp's llama-server, and for the RPC server of a subordinate."""

import math
import sys
from pathlib import Path

from meshd.config.member import RPC, Commands
from meshd.serving.engines.command import EngineCommand, EngineParams, local_paths
from meshd_protocol.errors import invalid
from meshd_protocol.hosts import LOOPBACK
from meshd_protocol.placement import DEFAULT_CONTEXT

_DEVICE_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "npu": "CANN", "musa": "MUSA", "mps": "MTL"}
# Variables, because a build that is older than these options would refuse them as flags. The prompt cache
# would grow to 8 GiB of RAM that nobody has claimed, and fitting would change what was placed.
_ENV = {"LLAMA_ARG_CACHE_RAM": "0", "LLAMA_ARG_FIT": "off"}


def command(params: EngineParams, engines: Commands) -> EngineCommand:
    common = ["--host", params.address, "--port", str(params.port), "--threads", str(math.ceil(params.cpus))]
    # A Vulkan build heeds no vendor's mask.
    visible = {"GGML_VK_VISIBLE_DEVICES": ",".join(map(str, params.vulkan))}
    if params.rank:
        if ":" in params.address:
            raise invalid("llama.cpp's RPC server listens only on IPv4; give this member such an `address`")
        return EngineCommand([*engines[RPC], *common], visible, [])
    model = params.model
    argv = [*engines["llama.cpp"], *(["--model", model.path] if model.path else []), *common]
    argv += ["--ctx-size", str(model.context or DEFAULT_CONTEXT)]
    if servers := [f"{peer.address or LOOPBACK}:{peer.port}" for peer in params.peers[1:]]:
        # llama-server connects while it reads its arguments, and gives up if one is not listening yet.
        waiter = [sys.executable, "-I", "-S", str(Path(__file__).with_name("after_peers.py"))]
        argv = [*waiter, ",".join(servers), *argv, "--rpc", ",".join(servers)]
    env = _ENV | visible | {"LLAMA_ARG_ALIAS": params.name}
    return EngineCommand([*argv, *_offload_flags(params), *params.args], env, local_paths(model))


def _offload_flags(params: EngineParams) -> list[str]:
    main = params.placement
    flags = ["--n-gpu-layers", str(main.offload_layers or 0)]
    if not main.gpu_indexes:
        # Even with no layers, a device that it can see would get a compute buffer.
        return [*flags, "--device", "none"]
    # Its own order: the subordinates' devices, then those that the claim makes visible here.
    held = [
        (part.layers[index], index == part.output_index)
        for part in (*main.subordinates, main)
        for index in part.gpu_indexes
    ]
    remote, local = range(len(held) - len(main.gpu_indexes)), range(len(main.gpu_indexes))
    prefix = "Vulkan" if params.vulkan else _DEVICE_NAMES[main.backend]
    names = [*(f"RPC{n}" for n in remote), *(f"{prefix}{n}" for n in local)]
    # The output goes to the last device.
    sequence = sorted(range(len(held)), key=lambda at: held[at][1])
    # With no names, a build for another backend would take every card, or none. A Mac has one device, whose
    # name depends on the build.
    if main.backend != "mps" or sequence != sorted(sequence):
        flags += ["--device", ",".join(names[at] for at in sequence)]
    if len(held) > 1:
        flags += ["--split-mode", "layer", "--tensor-split", ",".join(str(held[at][0]) for at in sequence)]
    if not any(output for _, output in held):
        # Newer builds offload the output first. A tied output is a second copy of the embedding.
        flags += ["--override-tensor", r"^(output|token_embd)\.weight$=CPU"]
        # Otherwise it copies weights from RAM into the device's compute buffer, for each long prompt.
        flags.append("--no-op-offload")
    return flags
