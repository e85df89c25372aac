"""Works with `torch.distributed`: its ranks, its restarts, and `DistributedDataParallel`."""

import datetime
import os
import secrets
import socket
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import distributed
from torch.nn import parallel

from outrigger import _native
from outrigger._errors import UsageError
from outrigger.torch import _gradient
from outrigger.torch._gradient import RowGradient, rows_of
from outrigger.torch._sparse_rows import SparseRows
from outrigger.torch._table import EmbeddingTable
from outrigger.torch._tensors import CPU, first_keys, key_tensor, keys_of
from outrigger.torch._weight import Weight

# The ranks have just ended their backward passes together, so they answer soon if they ever do.
_ANSWER_TIMEOUT = datetime.timedelta(seconds=60)
# For each process group, a Gloo group of the same ranks, so that our messages never mix with its own.
_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def init_process_group(backend: str | None = None, **options: Any) -> None:
    """`torch.distributed.init_process_group`, for a job that torchrun may restart.

    torchrun's store outlives a restart, with the addresses of ranks that have gone. This gives each
    attempt keys of its own.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    if attempt is not None and not options.keys() & {"store", "init_method"}:
        store, rank, world_size = next(distributed.rendezvous("env://"))
        store = distributed.PrefixStore(f"attempt {attempt}", store)
        options |= {"store": store, "rank": rank, "world_size": world_size}
    distributed.init_process_group(backend, **options)


class DistributedDataParallel(parallel.DistributedDataParallel):
    """PyTorch's DDP, with sums whose order does not change when the ranks are restarted.

    By default, DDP regroups its gradients after a process's first step. With three ranks or more,
    that changes the bits of a restarted job. Looking for unused parameters turns the regrouping off.
    """

    def __init__(self, module: torch.nn.Module, *args: Any, **options: Any) -> None:
        options["find_unused_parameters"] = True
        super().__init__(module, *args, **options)


def find_rank() -> tuple[int, int, str | None]:
    """The rank and the size of the default process group, and a name if it is all on one host."""
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    if world_size == 1:
        return 0, 1, None
    found: list[Any] = [None] * world_size
    own = socket.gethostname(), secrets.token_hex(8)
    distributed.all_gather_object(found, own, _side_group(distributed.group.WORLD))
    is_one_host = all(host == own[0] for host, _ in found)
    return rank, world_size, f"torch.distributed {found[0][1]}" if is_one_host else None


class GradientAverager:
    """Gives the tables of a module under DDP the mean gradient of all ranks, when it is looked at.

    The pservers average the ranks' rows, so usually they never travel between ranks. But clipping
    or a `GradScaler` must see what they would see under DDP, or the ranks' dense weights would
    part. A rank that looks at a gradient therefore asks for an exchange. The others answer when
    they look too, or at the latest when they step.
    """

    def __init__(
        self,
        ddp: parallel.DistributedDataParallel,
        ddp_module: torch.nn.Module,
        weights: Sequence[Weight],
    ) -> None:
        self._ddp, self._weights = weakref.ref(ddp), weights
        self._group = _side_group(ddp.process_group)
        self._is_due = False
        # The backward pass for whose end a callback has been queued.
        self._backward_id = -1
        for weight in weights:
            weight.averager = self
        # A rank whose batch has used no table must answer the others too.
        for parameter in ddp_module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._after_backward)

    def answer_others(self) -> None:
        """Takes part in the exchanges that other ranks ask for, until they have all come here."""
        while self._is_due and self._is_asked_by_any(is_asking=False):
            self._exchange()
        self._is_due = False
        for rows in self._all_rows():
            if rows.before_use:
                rows.before_use = _refuse_after_step

    def _after_backward(self, _: torch.Tensor) -> None:
        ddp, backward_id = self._ddp(), torch._C._current_graph_task_id()
        if ddp is not None and ddp.require_backward_grad_sync and backward_id != self._backward_id:
            self._backward_id = backward_id
            torch.autograd.Variable._execution_engine.queue_callback(self._mark_gradients)

    def _mark_gradients(self) -> None:
        self._is_due = True
        for weight in self._weights:
            gradient, table = weight.grad, weight.table
            if weight.requires_grad and not isinstance(gradient, RowGradient):
                rows = SparseRows(
                    table.length, first_keys(0), torch.empty(0, table.width, device=CPU)
                )
                rows = rows if gradient is None else rows_of(gradient, table.length)
                weight.grad = RowGradient(rows, *weight.placement)
        for rows in self._all_rows():
            rows.before_use, rows.own = self._ask, None

    def _all_rows(self) -> list[SparseRows]:
        return [it.grad.rows for it in self._weights if isinstance(it.grad, RowGradient)]

    def _ask(self) -> None:
        self._is_asked_by_any(is_asking=True)
        self._exchange()

    def _is_asked_by_any(self, *, is_asking: bool) -> bool:
        count = torch.tensor([int(is_asking)], device=CPU)
        work = distributed.all_reduce(count, group=self._group, async_op=True)
        if not is_asking:
            work.wait()
            return bool(count)
        try:
            work.wait(_ANSWER_TIMEOUT)
        except RuntimeError as cause:
            raise UsageError(
                "this rank looks at a table's gradient, and the others have neither done so nor "
                "stepped; put no collective call between backward() and step(), or look on every rank"
            ) from cause
        return True

    def _exchange(self) -> None:
        gradients = [it.grad for it in self._weights]
        _sum_over_ranks(
            [it.rows if isinstance(it, RowGradient) else None for it in gradients],
            self._group,
            is_mean=True,
        )


def _refuse_after_step() -> None:
    raise UsageError(
        "under DDP, a table's gradient is known only until the step; "
        "use it before optimizer.step(), and call zero_grad() before the next backward()"
    )


def _sum_over_ranks(gradients: Sequence[SparseRows | None], group: Any, *, is_mean: bool) -> None:
    """Replaces each gradient with the sum or the mean of all ranks', added in rank order."""
    pushed = [None if rows is None else rows.rows_to_push() for rows in gradients]
    own = [it and (key_tensor(it[0]), it[1].detach().to(CPU, torch.float32)) for it in pushed]
    by_rank: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(by_rank, own, group)
    for index, rows in enumerate(gradients):
        if rows is None:
            continue
        parts = [each[index] for each in by_rank if each[index]]
        pooling = _native.Pooling(keys_of(torch.cat([keys for keys, _ in parts])))
        values = torch.cat([values for _, values in parts])
        sums = torch.from_numpy(pooling.backward(values.numpy().reshape(-1), values.shape[1]))
        sums = sums.view(-1, values.shape[1]) / (len(by_rank) if is_mean else 1)
        # Pushing its own rows gives the same mean, so a rank that only looks changes no bits.
        rows.own = rows.own or rows.like(rows.values) if is_mean else None
        rows.keys, rows.is_sorted = pooling.distinct(), False
        rows.values = sums.to(rows.values.device)
        rows.used = rows.before_use = None


def _all_reduce(
    tensor: RowGradient, op: Any = None, group: Any = None, async_op: bool = False
) -> Any:
    """`torch.distributed.all_reduce` for a table's gradient."""
    if op not in (None, distributed.ReduceOp.SUM, distributed.ReduceOp.AVG):
        raise UsageError("a table's gradient can be reduced over ranks only with SUM or AVG")
    rows, group = tensor.ready(), _side_group(group or distributed.group.WORLD)
    _sum_over_ranks([rows], group, is_mean=op == distributed.ReduceOp.AVG)
    return distributed.barrier(group, async_op=True) if async_op else None


def _side_group(group: Any) -> Any:
    if group not in _side_groups:
        is_part = group is not distributed.group.WORLD
        ranks = distributed.get_process_group_ranks(group)
        _side_groups[group] = distributed.new_group(
            ranks, backend="gloo", use_local_synchronization=is_part
        )
    return _side_groups[group]


def _leave_tables_out_of_ddp(parent: torch.nn.Module, name: str, child: object) -> None:
    """Runs whenever a module gets a submodule. DDP gets its model before it broadcasts it."""
    if not isinstance(parent, parallel.DistributedDataParallel) or name != "module":
        return
    assert isinstance(child, torch.nn.Module)
    named = child.named_parameters(remove_duplicate=False)
    weights = {path: it for path, it in named if isinstance(it, Weight)}
    if not weights:
        return
    # DDP names a parameter of the model itself in two ways.
    parent.parameters_to_ignore |= {*weights, *(f".{path}" for path in weights)}
    if not any(it.requires_grad and not isinstance(it, Weight) for it in child.parameters()):
        raise UsageError("this model has only tables, which the pservers share; leave DDP out")
    if distributed.get_world_size(parent.process_group) > 1:
        distinct = list({id(it): it for it in weights.values()}.values())
        _broadcast_rows([it.table for it in distinct], parent.process_group)
        GradientAverager(parent, child, distinct)
        parent.join_hook = _refuse_join  # type: ignore[method-assign]


def _broadcast_rows(tables: Sequence[EmbeddingTable], group: Any) -> None:
    """Gives every rank the first one's rows, of the tables that are in its memory."""
    first = distributed.get_process_group_ranks(group)[0]
    for table in tables:
        table.apply_state_dict_edits()
        is_in_memory = table.local is not None and not table.local.file and not table.link
        is_sent = is_in_memory and distributed.get_rank() == first
        found: list[Any] = [(table.local, table.edits, table.init, table.seed) if is_sent else None]
        distributed.broadcast_object_list(found, first, _side_group(group))
        if found[0] and not is_sent and not table.link:
            table.restore(*found[0])


def _refuse_join(**_: object) -> NoReturn:
    raise UsageError(
        "the pservers would wait for a rank that has joined; give every rank as many batches, or "
        "leave DDP out and give all parameters to outrigger's optimizer"
    )


if distributed.is_available():
    torch.nn.modules.module.register_module_module_registration_hook(_leave_tables_out_of_ddp)
    _gradient.FUNCTIONS[distributed.all_reduce] = _all_reduce
