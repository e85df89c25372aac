"""A job with dropout on a device. It prints the step that it resumed at, and a digest of the model."""

import argparse
import hashlib
import os
import signal

import torch
from torch import nn

import outrigger.torch

parser = argparse.ArgumentParser()
parser.add_argument("--device", required=True)
parser.add_argument("--save_dir", required=True)
parser.add_argument("--kill", type=int, help="the step after which the process is killed")
flags = parser.parse_args()
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)

layers = [nn.Flatten(), nn.Linear(24, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1)]
model = nn.Sequential(outrigger.torch.Embedding(8), *layers).to(flags.device)
# The last layer stays in this process, and the others train on the pserver.
local = torch.optim.Adam(model[-1].parameters(), lr=0.01)
optimizer = outrigger.torch.Optimizer(
    model[:-1].parameters(),
    outrigger.Adagrad(lr=0.1),
    keep={"model": model, "adam": local},
    save_dir=flags.save_dir,
    saving_period_by_batches=4,
)
print("resumed at", optimizer.steps)

for keys in optimizer.lookahead(optimizer.remaining(torch.randint(-50, 50, (40, 64, 3)))):
    model.zero_grad()
    (model(keys) - keys.sum(1, keepdim=True).sign().to(flags.device)).square().mean().backward()
    local.step()
    optimizer.step()
    if optimizer.steps == flags.kill:
        os.kill(os.getpid(), signal.SIGKILL)
optimizer.finish()

digest = hashlib.sha256()
for tensor in model.state_dict().values():
    digest.update(tensor.cpu().numpy().tobytes())
print("model", digest.hexdigest())
