"""Each rank has other data. After one step of DDP, all hold the mean of the gradients."""

import json
import os

import torch
from accelerate import PartialState

state = PartialState(cpu=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([1.0 + 2 * torch.distributed.get_rank()])).sum().backward()
print(json.dumps([model.module.weight.grad.item(), state.num_processes, os.environ["MESHD_PEERS"]]))
torch.distributed.destroy_process_group()
