"""Each engine's arguments, from real placements."""

from itertools import pairwise

import pytest
from pydantic import TypeAdapter, ValidationError

from meshd.config.member import EngineSettings, offered, serves_rpc
from meshd.serving.engines import EngineCommand, EngineParams, build_command
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import MemberView
from meshd_protocol.limits import GIB
from meshd_protocol.placement import ModelSpec
from meshd_protocol.resources import Peer
from tests.unit.serving.placement.fleets import Json, gpu, llama, member, place, vllm

ENGINES = {"llama.cpp": ["llama-server"], "llama.cpp-rpc": ["rpc-server"], "vllm": ["vllm"]}


def commands(model: Json, *members: MemberView, engines: Json = ENGINES) -> list[list[str]]:
    """By rank. Rank n is at 127.0.0.(n + 1), port 20000 + n."""
    model = model | {"path": "/models/m"}
    best = place(model, *members)[0]
    peers = [
        Peer(member=part.member, address=f"127.0.0.{n + 1}", port=20000 + n)
        for n, part in enumerate(best.parts)
    ]
    gang = peers if best.subordinates else []
    return [
        build_command(
            EngineParams(ModelSpec(**model), best, rank, gang, me.port, me.address, ["--seed", "1"], 1.5),
            engines,
        ).argv
        for rank, me in enumerate(peers)
    ]


def flags(argv: list[str]) -> dict[str, str]:
    return {flag: value for flag, value in pairwise(argv) if flag.startswith("--")}


def test_llama_on_one_device_gets_every_layer_and_listens_on_the_members_address() -> None:
    (argv,) = commands(llama(10, context=2048), member("a", 24))
    assert " ".join(argv) == (
        "llama-server --model /models/m --host 127.0.0.1 --port 20000 --threads 2 --ctx-size 2048 "
        "--n-gpu-layers 11 --device CUDA0 --seed 1"
    )


def test_llama_is_split_in_whole_layers_as_they_were_claimed() -> None:
    given = flags(commands(llama(30), member("a", 12, 24))[0])
    assert (given["--n-gpu-layers"], given["--tensor-split"], given.get("--device")) == (
        "31",
        "10,21",
        "CUDA0,CUDA1",
    )


def test_the_device_that_holds_the_output_goes_last() -> None:
    given = flags(commands(llama(10, output_bytes=GIB // 2), member("a", 2, 6.5, 6))[0])
    assert (given["--device"], given["--tensor-split"]) == ("CUDA1,CUDA0", "5,6")


def test_a_partial_offload_keeps_the_output_in_ram() -> None:
    (argv,) = commands(llama(30, cpu_offload=True), member("a", 11))
    assert flags(argv)["--n-gpu-layers"] == "10"
    assert flags(argv)["--override-tensor"].endswith("=CPU")


def test_llama_on_cpus_is_kept_from_every_device() -> None:
    given = flags(commands(llama(10, cpu_offload=True), member("a"))[0])
    assert (given["--n-gpu-layers"], given["--device"]) == ("0", "none")


def test_subordinates_serve_rpc_and_their_devices_come_first_in_the_split() -> None:
    main, *rest = commands(llama(40, distributed=True), member("a", 23), member("b", 9, 7), member("c", 6))
    assert (flags(main)["--rpc"], flags(main)["--tensor-split"]) == (
        "127.0.0.2:20001,127.0.0.3:20002",
        "8,6,5,22",
    )
    assert flags(main)["--device"] == "RPC0,RPC1,RPC2,CUDA0"
    assert " ".join(rest[1]) == "rpc-server --host 127.0.0.3 --port 20002 --threads 2"


def command(
    model: Json, *members: MemberView, engines: Json = ENGINES, rank: int = 0, **params
) -> EngineCommand:
    given = {"port": 20000, "address": "10.0.0.1", "args": [], "cpus": 1, "peers": []} | params
    return build_command(EngineParams(ModelSpec(**model), place(model, *members)[0], rank, **given), engines)


def test_a_vulkan_build_sees_the_devices_that_the_member_has_numbered_for_it_and_else_none() -> None:
    assert command(llama(10), member("a", 24)).env["GGML_VK_VISIBLE_DEVICES"] == ""
    numbered = command(llama(30), member("a", 12, 24), vulkan=[2, 0])
    assert (numbered.env["GGML_VK_VISIBLE_DEVICES"], flags(numbered.argv)["--device"]) == (
        "2,0",
        "Vulkan0,Vulkan1",
    )
    assert "--device" not in command(llama(10), member("a", gpu(24, backend="mps"))).argv


def test_a_subordinate_says_that_it_needs_an_ipv4_address() -> None:
    with pytest.raises(MeshdError, match="only on IPv4"):
        command(llama(30, distributed=True), member("a", 24), member("b", 16), rank=1, address="fd00::1")


def test_vllm_gets_its_own_bin_numbers_for_devices_and_a_context_that_fits() -> None:
    built = command(vllm(10), member("a", 24), engines={"vllm": ["/opt/v/bin/vllm"]})
    assert (built.env["PATH"].split(":")[0], built.cuda_indexes) == ("/opt/v/bin", True)
    assert flags(built.argv)["--max-model-len"] == "-1"


def test_a_pipeline_on_one_member_gives_a_larger_device_more_layers() -> None:
    built = command(vllm(60, heads=25, layers=30), member("a", 24, 48))
    assert (
        flags(built.argv).items() >= {"--tensor-parallel-size": "1", "--pipeline-parallel-size": "2"}.items()
    )
    assert (built.env["VLLM_PP_LAYER_PARTITION"], "--nnodes" in built.argv) == ("10,20", False)


def test_a_member_that_has_not_opted_in_refuses_to_be_a_subordinate() -> None:
    with pytest.raises(MeshdError, match=r"no \"llama\.cpp-rpc\""):
        commands(llama(30, distributed=True), member("a", 24), member("b", 16), engines={"llama.cpp": ["x"]})


def test_vllm_on_one_member_is_tensor_parallel() -> None:
    (argv,) = commands(vllm(30, utilization=0.8, context=4096), member("a", 24, 24))
    assert " ".join(argv) == (
        "vllm serve /models/m --host 127.0.0.1 --port 20000 --gpu-memory-utilization 0.8 "
        "--tensor-parallel-size 2 --max-model-len 4096 --served-model-name model /models/m "
        "--middleware meshd_key_guard.KeyGuard --seed 1"
    )


@pytest.mark.parametrize("configured", [["/v/bin/vllm"], ["/v/bin/vllm", "serve", "--enforce-eager"]])
def test_vllm_gets_the_model_straight_after_serve(configured: list[str]) -> None:
    (argv,) = commands(vllm(10), member("a", 24), engines={"vllm": configured})
    assert argv[:3] == ["/v/bin/vllm", "serve", "/models/m"]


def test_vllm_over_members_is_a_pipeline_that_only_the_main_serves() -> None:
    main, other = commands(vllm(60, distributed=True), member("a", 24, 24), member("b", 24, 24))
    common = {
        "--tensor-parallel-size": "2",
        "--pipeline-parallel-size": "2",
        "--nnodes": "2",
        "--master-addr": "127.0.0.1",
        "--master-port": "10000",
    }
    assert flags(main).items() >= (common | {"--node-rank": "0", "--port": "20000"}).items()
    assert flags(other).items() >= (common | {"--node-rank": "1"}).items()
    assert ("--headless" in main, "--headless" in other, "--port" in other) == (False, True, False)


def test_the_engines_table_says_what_is_offered_and_refuses_a_misspelling() -> None:
    table = TypeAdapter(EngineSettings)
    assert (offered(table.validate_python(ENGINES)), serves_rpc(ENGINES)) == (["llama.cpp", "vllm"], True)
    assert not serves_rpc({"llama.cpp": ["llama-server"]})
    with pytest.raises(ValidationError, match=r"did you mean 'llama\.cpp'"):
        table.validate_python({"llamacpp": ["llama-server"]})
