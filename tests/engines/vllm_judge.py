"""Runs under vLLM's own interpreter, with no GPU. It reads command lines, and prints vLLM's verdict on each.

The arguments go through vLLM's parser and configuration. Then rank 0's part of the model is built without
memory, which is where the checks of heads, vocabulary and quantisation blocks are.
"""

import json
import sys
import traceback
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

# That would fit the configuration to kernels for CPUs, which the usual wheel lacks.
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
vllm.platforms.current_platform = CpuPlatform()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.engine.arg_utils import AsyncEngineArgs  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.model_executor.layers.quantization import fp8  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())


def group(size):
    return mock.Mock(
        device_group=mock.Mock(size=lambda: size, rank=lambda: 0),
        world_size=size,
        rank_in_group=0,
        rank=0,
        is_first_rank=True,
        is_last_rank=size == 1,
    )


def no_kernel(**_):
    return mock.MagicMock(), mock.MagicMock()


def judge(argv):
    arguments = parser.parse_args(argv)
    ServeSubcommand().validate(arguments)
    arguments.model, arguments.skip_tokenizer_init = arguments.model_tag, True
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(headless=arguments.headless)
    width, stages = config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size
    sizes = {"_TP": width, "_EP": width, "_PP": stages, "_DP": 1, "_DCP": 1, "_PCP": 1}
    with (
        mock.patch.multiple(parallel_state, **{name: group(size) for name, size in sizes.items()}),
        mock.patch.multiple(fp8, init_fp8_linear_kernel=mock.MagicMock(), select_fp8_moe_backend=no_kernel),
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
    ):
        initialize_model(config)
    return {"dtype": str(config.model_config.dtype)}


def verdict(argv):
    try:
        return judge(argv)
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    print(json.dumps(list(map(verdict, json.load(sys.stdin)))))
