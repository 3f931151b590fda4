"""Arguments for `vllm serve`: tensor parallel inside a member, and a pipeline across members."""

from pathlib import PurePath

from meshd.config.member import Commands
from meshd.serving.engines.command import LOOPBACK, EngineCommand, EngineParams, local_paths

_RENDEZVOUS_OFFSET = 10_000
_FIRST_UNPRIVILEGED_PORT = 1024


def command(params: EngineParams, engines: Commands) -> EngineCommand:
    model, parts = params.model, params.placement.parts
    argv = list(engines["vllm"])
    if PurePath(argv[-1]).name == "vllm":
        argv.append("serve")
    if model.path:
        # `serve` takes the model as its first argument, ahead of any flags that the member adds.
        argv.insert(argv.index("serve") + 1 if "serve" in argv else len(argv), model.path)
    argv += ["--headless"] if params.rank else ["--host", params.address, "--port", str(params.port)]
    argv += ["--gpu-memory-utilization", str(model.utilization)]
    argv += ["--tensor-parallel-size", str(len(parts[0].gpu_indexes))]
    if model.context:
        argv += ["--max-model-len", str(model.context)]
    if len(parts) > 1:
        main = params.peers[0]
        argv += ["--pipeline-parallel-size", str(len(parts)), "--distributed-executor-backend", "mp"]
        argv += ["--nnodes", str(len(parts)), "--node-rank", str(params.rank)]
        argv += ["--master-addr", main.address or LOOPBACK, "--master-port", str(_rendezvous_port(main.port))]
    return EngineCommand([*argv, *params.args], {"VLLM_HOST_IP": params.address}, local_paths(model))


def _rendezvous_port(port: int) -> int:
    """The port where the parts meet. It follows from the main's one claimed port, outside the range."""
    below = port - _RENDEZVOUS_OFFSET
    return below if below >= _FIRST_UNPRIVILEGED_PORT else port + _RENDEZVOUS_OFFSET
