"""Arguments for `vllm serve`: devices of one member are tensor parallel, and each such group is a stage."""

import os
from pathlib import Path, PurePath

from meshd.config.member import Commands
from meshd.serving.engines.command import EngineCommand, EngineParams, local_paths
from meshd_protocol.hosts import LOOPBACK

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
    stages = params.placement.pipeline_parallel
    claims = [part.vram[index] for part in parts for index in part.gpu_indexes]
    argv += ["--tensor-parallel-size", str(len(claims) // stages)]
    # Without it, one request of the model's full length has to fit. -1 takes the most that does.
    argv += ["--max-model-len", str(model.context or -1)]
    if stages > 1:
        argv += ["--pipeline-parallel-size", str(stages), "--distributed-executor-backend", "mp"]
    if len(parts) > 1:
        main = params.peers[0]
        argv += ["--nnodes", str(len(parts)), "--node-rank", str(params.rank)]
        argv += ["--master-addr", main.address or LOOPBACK, "--master-port", str(_rendezvous_port(main.port))]
    if not params.rank:
        argv += ["--served-model-name", *dict.fromkeys(filter(None, (params.name, model.path)))]
        argv += ["--middleware", "meshd_key_guard.KeyGuard"]
    env = {"VLLM_HOST_IP": params.address, "PYTHONPATH": str(Path(__file__).with_name("inside_vllm"))}
    if os.path.isabs(argv[0]):
        # It compiles kernels with the ninja of its own environment.
        env["PATH"] = os.pathsep.join((os.path.dirname(argv[0]), os.environ.get("PATH", os.defpath)))
    if model.layers and stages > 1 and len(set(claims)) > 1:
        env["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, _stage_layers(model.layers, claims, stages)))
    return EngineCommand([*argv, *params.args], env, local_paths(model), cuda_indexes=True)


def _stage_layers(layers: int, claims: list[int], stages: int) -> list[int]:
    """Shares the layers out by each stage's smallest claim. vLLM itself would give each as many."""
    width, counts = len(claims) // stages, [1] * stages
    room = [min(claims[at : at + width]) or 1 for at in range(0, len(claims), width)]
    for _ in range(layers - stages):
        counts[min(range(stages), key=lambda at: (counts[at] + 1) / room[at])] += 1
    return counts


def _rendezvous_port(port: int) -> int:
    """The port where the parts meet. It follows from the main's one claimed port, outside the range."""
    below = port - _RENDEZVOUS_OFFSET
    return below if below >= _FIRST_UNPRIVILEGED_PORT else port + _RENDEZVOUS_OFFSET
