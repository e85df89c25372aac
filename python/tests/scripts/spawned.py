"""Two spawned ranks train each case with PyTorch's tables and with ours, and compare the results."""

import os
import sys

import torch
from torch import distributed, nn

import outrigger.torch as ot
from outrigger import SGD, Client

ROWS = 20


def plainly(model, optimizers, loss):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


def with_clipping(model, optimizers, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    for optimizer in optimizers:
        optimizer.step()


def with_a_log_on_rank_1(model, optimizers, loss):
    loss.backward()
    norm = model[0].weight.grad.norm() if distributed.get_rank() == 1 else None
    for optimizer in optimizers:
        optimizer.step()
    return norm


def with_an_overflow_in_the_rows_of_rank_1(model, optimizers, loss):
    factor = float("inf") if distributed.get_rank() == 1 and loss.is_odd else 1.0
    hook = model[0].weight.register_hook(lambda gradient: factor * gradient)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss).backward()
    hook.remove()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def with_no_table_on_rank_1(model, optimizers, loss):
    with_clipping(model, optimizers, loss)


class SkippingTheTable(nn.Sequential):
    def forward(self, keys):
        is_skipped = distributed.get_rank() == 1 and self.training
        return self[1](torch.ones(1, 3) if is_skipped else self[0](keys))


def with_all_reduce_in_place_of_ddp(model, optimizers, loss):
    loss.backward()
    for parameter in model.parameters():
        distributed.all_reduce(parameter.grad)
        parameter.grad /= 2
    for optimizer in optimizers:
        optimizer.step()


def train(is_ours, take_step, has_length=True, rates=(0.5,)):
    # As under DDP, rank 0's initial values count.
    torch.manual_seed(distributed.get_rank() * (take_step is not with_all_reduce_in_place_of_ddp))
    rows, keys = (
        torch.randn(ROWS, 3),
        {} if has_length or not is_ours else {"keys": torch.arange(ROWS)},
    )
    table = (ot if is_ours else nn).Embedding.from_pretrained(rows, False, **keys)
    kind = SkippingTheTable if take_step is with_no_table_on_rank_1 else nn.Sequential
    model = trained = kind(table, nn.Linear(3, 1))
    if take_step is not with_all_reduce_in_place_of_ddp:
        trained = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    data = torch.Generator().manual_seed(distributed.get_rank())
    results = [table(torch.arange(ROWS)).detach()]
    for rate in rates:
        ours = ot.Optimizer(table.parameters(), SGD(rate)) if is_ours else None
        optimizers = [torch.optim.SGD(model[1].parameters(), rate)]
        optimizers.append(ours or torch.optim.SGD(table.parameters(), rate))
        for count, batch in enumerate(torch.randint(ROWS, (4, 5), generator=data)):
            model.zero_grad()
            loss = trained(batch).sin().mean()
            loss.is_odd = count % 2
            results.append(take_step(model, optimizers, loss))
    if ours:
        ours.close()
    return results, model.eval()(torch.arange(ROWS))


def main(rank, folder):
    ot.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for case in [
        (plainly,),
        (plainly, False, (0.5, 0.1)),
        (with_clipping,),
        (with_clipping, False),
        (with_no_table_on_rank_1, False),
        (with_a_log_on_rank_1, False),
        (with_an_overflow_in_the_rows_of_rank_1, False),
        (with_all_reduce_in_place_of_ddp, False),
    ]:
        torch.testing.assert_close(
            train(True, *case), train(False, *case), msg=lambda it, case=case: f"{case}: {it}"
        )
        print("agrees with PyTorch", flush=True)
    with Client({}, port=int(os.environ["OUTRIGGER_PORT"]) + 2) as client:
        assert (client.rank, client.world_size) == (rank, 2)
        client.finish()
    distributed.barrier()
    # Gloo's teardown can hang.
    os._exit(0)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, sys.argv[1:], nprocs=2)
