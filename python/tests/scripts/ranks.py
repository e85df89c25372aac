"""A job for torchrun. Each rank writes a digest of the model, and its recovery counts."""

import argparse
import dataclasses
import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import distributed, nn

import outrigger.torch

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--ddp", action="store_true")
parser.add_argument("--lookahead", action="store_true")
parser.add_argument("--pause", type=int, nargs="*", default=[], help="after these steps")
parser.add_argument("--barrier", type=int, help="the pause which the other ranks spend in one")
parser.add_argument("--kill", type=int, nargs="*", default=[], help="a step for each attempt")
flags = parser.parse_args()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if flags.ddp or flags.barrier:
    outrigger.torch.init_process_group("gloo")

torch.manual_seed(0)
layers = [nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 1)]
model = nn.Sequential(outrigger.torch.EmbeddingBag(8), *layers)
server_optimizer, local = outrigger.Adagrad(lr=0.1), None
if flags.ddp:
    trained = outrigger.torch.DistributedDataParallel(model)
    local = torch.optim.Adam(outrigger.torch.dense_parameters(model), lr=0.01)
    parameters, keep = outrigger.torch.sparse_parameters(model), {"model": model, "adam": local}
else:
    trained, parameters, keep = model, model.parameters(), None
optimizer = outrigger.torch.Optimizer(
    parameters, server_optimizer, keep=keep, saving_period_by_batches=10
)
resumed_at = optimizer.steps


def pause():
    if optimizer.rank == 0:
        print(f"paused at step {optimizer.steps}", flush=True)
        while not (flags.folder / f"go-{optimizer.steps}").exists():
            time.sleep(0.01)
        # A restarted pserver can answer only once every rank has replayed its pushes.
        with torch.no_grad():
            model[0](torch.arange(100)[None])
    if flags.barrier == optimizer.steps:
        print(f"rank {optimizer.rank} enters the barrier at step {optimizer.steps}", flush=True)
        distributed.barrier()


data = torch.Generator().manual_seed(optimizer.rank)
batches = torch.randint(-200, 200, (45, 32, 3), generator=data)
for keys in optimizer.remaining(optimizer.lookahead(batches) if flags.lookahead else batches):
    model.zero_grad()
    (trained(keys) - keys.sum(1, keepdim=True).sign()).square().mean().backward()
    if local:
        local.step()
    is_victim = optimizer.rank == (attempt + 1) % optimizer.world_size
    if is_victim and flags.kill[attempt : attempt + 1] == [optimizer.steps]:
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.step()
    if optimizer.steps in flags.pause:
        pause()
optimizer.finish()

digest = hashlib.sha256()
for tensor in [*model.state_dict().values(), *(it for page in model[0].rows() for it in page)]:
    digest.update(tensor.numpy().tobytes())
result = {"model": digest.hexdigest(), "attempt": attempt, "resumed_at": resumed_at}
result |= dataclasses.asdict(optimizer.stats())
(flags.folder / f"rank-{optimizer.rank}.json").write_text(json.dumps(result))
if distributed.is_initialized():
    distributed.destroy_process_group()
