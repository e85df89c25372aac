"""The optimizer, which is also a rank's connection to its job."""

import collections
import copy
import dataclasses
import functools
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, Unpack

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from outrigger._errors import UsageError
from outrigger._options import Options, Settings, resolve
from outrigger._rank import RankBase
from outrigger._tables import OptimizerSpec, Schedule
from outrigger.torch import _groups, _loops
from outrigger.torch._checkpoints import Resume
from outrigger.torch._job import Job
from outrigger.torch._lookahead import Batches
from outrigger.torch._parameter_set import ParameterSet
from outrigger.torch._parameters import DenseParameter, Parameter, TableParameter
from outrigger.torch._script_state import Kept
from outrigger.torch._weight import Weight
from outrigger.torch._wrappers import F, uncompiled

T = TypeVar("T")


def _with_hooks_if_any(step: F) -> F:
    """Puts PyTorch's wrapper around `step` only while there is a hook or a profiler for it to serve.

    The wrapper opens a profiler range, which takes as long as the rest of a small step.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_needed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        return (hooked if is_needed else step)(self, *args, **kwargs)

    # This keeps PyTorch from wrapping the method again.
    choose.hooked = True  # type: ignore[attr-defined]
    return typing.cast(F, choose)


class Optimizer(torch.optim.Optimizer, RankBase):
    """Puts parameters on the pservers, and trains them there. The constructor joins the job.

    Parameters begin as rank 0's. Those that are not given stay in this process, for DDP and another
    optimizer. Tables that had an optimizer before continue with their rows, and that one is closed.

    If the job has a checkpoint, the weights, `steps`, `param_groups`, this optimizer's schedulers,
    the global random generators and what is in `keep` come back from it.

    Args:
        params: Parameters, named ones, or groups of either. A parameter's name becomes its
            table's name. A group may have an `"optimizer"` of its own, or change a field
            such as `"lr"`.
        optimizer: What the pservers run, such as `outrigger.Adagrad(lr=0.05)`.
        keep: What else changes in this process, to save with each checkpoint and restore in place:
            dicts, random generators, and objects with a `state_dict`, such as a model with buffers
            or under DDP, and its own optimizer. The job's tables are left out of a kept model, and
            a kept optimizer passes over them.
        resume: `"exact"` refuses a restarted script that does not get the batches it had before,
            and `"any_batches"` lets it go on. With `"never"`, the job starts from the script's
            weights, as suits a script that loads checkpoints of its own.
        options: See `outrigger.Options`.
    """

    # A GradScaler then calls `step` even after an overflow, which keeps the ranks in step.
    _step_supports_amp_scaling = True

    _job: Job

    def __init__(
        self,
        params: ParamsT,
        optimizer: OptimizerSpec,
        *,
        keep: Kept | None = None,
        resume: Resume = "exact",
        **options: Unpack[Options],
    ) -> None:
        if resume not in typing.get_args(Resume):
            raise UsageError(f"resume must be one of {typing.get_args(Resume)}, not {resume!r}")
        super().__init__(params, {"optimizer": optimizer})
        self._groups = [_groups.Group(group) for group in self.param_groups]
        self.defaults |= _groups.defaults_of(self._groups[0].spec)
        earlier = self._close_earlier_optimizers()
        settings = resolve(options)
        if resume == "never" and settings.init_model_path:
            raise UsageError(
                "resume='never' starts from the script's weights; drop init_model_path"
            )
        parameters = self._declare()
        settings, stage = _next_stage(earlier, parameters, settings)
        settings = dataclasses.replace(settings, has_filler_steps=True)
        self._job = Job(ParameterSet(parameters), self, keep or {}, settings, resume, stage)
        self._session, self._exception_at_start = self._job.session, sys.exception()
        self._show_state()

    @property
    def steps(self) -> int:
        """The number of steps that this rank has taken. After a restart, go on from this step."""
        return self._job.steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        # A scheduler is made after its optimizer, so it cannot be in `keep`. PyTorch does not tell
        # an optimizer of its schedulers, but each one reads this attribute in its constructor.
        caller = sys._getframe(1)
        if caller.f_code.co_name == "__init__" and hasattr(self, "_job"):
            maker = caller.f_locals.get("self")
            if isinstance(maker, LRScheduler):
                self._job.checkpoints.script.add_scheduler(maker)
        return self.__dict__["param_groups"]  # type: ignore[no-any-return]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.__dict__["param_groups"] = groups

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, without the epochs that this rank had finished before its checkpoint."""
        return self._job.loops.run(range(count), is_epochs=True)

    def remaining(self, batches: Iterable[T]) -> Iterator[T]:
        """`batches`, without those that this rank had finished before its checkpoint.

        The batches that it skips are still loaded. Loops over `epochs` and `remaining` may nest,
        follow each other, and end with `break`.
        """
        return self._job.loops.run(batches)

    def lookahead(
        self, batches: Iterable[T], keys: Callable[[T], object] | None = None
    ) -> Iterable[T]:
        """`batches`, with each one's rows pulled while the batch before it is computed.

        The result keeps its bits. The first iterations show which parts of a batch the tables are
        called with, and a lookup with other keys than were guessed just pulls its own rows. This may
        stand inside or around `remaining`.

        The loader runs one batch ahead, so it must not depend on what the loop's body does.

        Args:
            keys: For a script that computes its keys, a function from a batch to those keys: a
                tensor, a `KeyedJaggedTensor`, or a tuple or dict of them. It must change nothing.
        """
        if not (keys is None or callable(keys)):
            raise UsageError(
                "keys must be a function from a batch to its keys, as in "
                f'keys=lambda batch: batch["user"] % 1000, not a {type(keys).__name__}'
            )
        if (inner := _loops.batches_of(batches)) is not None:
            return self.remaining(self.lookahead(inner, keys))
        return Batches(self._job.lookahead, batches, keys)

    @_with_hooks_if_any
    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes this rank's gradients, whose mean over the ranks the pservers apply.

        With dense parameters it then waits for the other ranks, and pulls. A gradient that is not
        finite ends the job, unless a `GradScaler` has found it.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        has_overflow = bool(getattr(self, "found_inf", False))
        if (scale := getattr(self, "grad_scale", None)) is not None and not has_overflow:
            for parameter in self._job.parameters:
                if (gradient := parameter.tensor.grad) is not None:
                    gradient.detach().mul_(
                        scale.double().reciprocal().to(gradient.device, torch.float32)
                    )
        for averager in dict.fromkeys(
            getattr(it.tensor, "averager", None) for it in self._job.parameters
        ):
            if averager:
                averager.answer_others()
        self._take_state_edits()
        self._job.step(self._current_specs, is_skipped=has_overflow)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        # This is several times as fast as PyTorch's loop, in which a table answers every access.
        with torch._C.DisableTorchFunctionSubclass():
            for parameter in _groups.parameters_of(self):
                parameter.grad = None

    def finish(self) -> None:
        """Waits until every rank has called it, and the last weights are on every pserver's disk.

        Ranks may have taken different numbers of steps. The model can still be tested afterwards.
        """
        self._job.finish()

    def close(self) -> None:
        """Hangs up, and brings the tables' rows into this process. So does a `with` block's end.

        If the job has not finished, this first waits for all ranks and saves every step, so that a
        later run can go on. The pservers of a finished job exit once every rank has hung up.
        """
        # In a `finally` block, an exception may have cut a step short.
        self._leave(None if sys.exception() is self._exception_at_start else sys.exception())

    def state_dict(self) -> dict[str, Any]:
        """A copy of the groups and of the optimizer's state, which is fetched from the pservers."""
        self._take_state_edits()
        self._job.check_open()
        self.state = collections.defaultdict(
            dict, {it.tensor: it.state() for it in self._job.parameters}
        )
        try:
            saved = super().state_dict()
        finally:
            self._show_state()
        for group in saved["param_groups"]:
            del group["optimizer"], group["schedule"]
        return saved | {"steps": self._session.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict`, or that of PyTorch's optimizer of the same name, has returned."""
        groups, job = state_dict["param_groups"], self._job
        job.check_open()
        if [len(it["params"]) for it in groups] != [len(it["params"]) for it in self.param_groups]:
            raise UsageError("this state has other groups or parameters than the optimizer has")
        indices = [index for group in groups for index in group["params"]]
        tensors = _groups.parameters_of(self)
        states = {
            id(it): state_dict["state"].get(n, {}) for n, it in zip(indices, tensors, strict=True)
        }
        for parameter in job.parameters:
            parameter.check_state(states[id(parameter.tensor)])
        steps = state_dict.get("steps", self._session.steps)
        if steps != self._session.steps and any(
            it.spec.schedule != Schedule() for it in self._groups
        ):
            raise UsageError(
                "an outrigger.Schedule follows the job's steps, and cannot go back to those of this "
                "state; use a scheduler of torch.optim.lr_scheduler"
            )
        job.note_loaded_state(steps)
        merged = [
            _groups.editable(own) | saved | {name: own[name] for name in ("optimizer", "schedule")}
            for own, saved in zip(self.param_groups, groups, strict=True)
        ]
        super().load_state_dict({"state": {}, "param_groups": merged})
        for group, declared in zip(self.param_groups, self._groups, strict=True):
            group["optimizer"] = declared.spec
        for parameter in job.parameters:
            parameter.pending_state = copy.deepcopy(states[id(parameter.tensor)])
        self._show_state()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Always raises after the constructor, since a job's tables are fixed."""
        if hasattr(self, "_job"):
            raise _groups.fixed_parameters()
        super().add_param_group(param_group)

    def __getstate__(self) -> NoReturn:
        raise UsageError("this optimizer is a connection to a job; copy or save its state_dict()")

    def _leave(self, exception: BaseException | None) -> None:
        self._job.leave(exception)

    def _current_specs(self) -> list[OptimizerSpec]:
        """What each parameter's group asks for now."""
        groups = self.param_groups
        if len(groups) != len(self._groups):
            raise _groups.fixed_parameters()
        specs = [own.current(group) for own, group in zip(self._groups, groups, strict=True)]
        return [specs[index] for index in self._group_indices]

    def _close_earlier_optimizers(self) -> list[Job]:
        tensors = _groups.parameters_of(self)
        owners = (it.table.last_owner for it in tensors if isinstance(it, Weight))
        earlier: list[Job] = list(dict.fromkeys(filter(None, owners)))
        for job in earlier:
            job.leave(None)
        return earlier

    def _declare(self) -> list[Parameter]:
        parameters: dict[str, Parameter] = {}
        self._group_indices: list[int] = []
        for index, group in enumerate(self.param_groups):
            names = group.get("param_names") or [None] * len(group["params"])
            for name, tensor in zip(names, group["params"], strict=True):
                number, spec = len(parameters), group["optimizer"]
                name = name or f"parameter {number}"
                if name in parameters:
                    raise UsageError(f"two parameters are named {name!r}; give each its own name")
                if isinstance(tensor, Weight):
                    parameters[name] = TableParameter(tensor, name, number, spec)
                elif tensor.numel():
                    parameters[name] = DenseParameter(tensor, name, number, spec)
                else:
                    continue
                self._group_indices.append(index)
        owners = [id(getattr(it, "table", it.tensor)) for it in parameters.values()]
        if len(set(owners)) < len(owners):
            raise UsageError("a parameter or a table is given twice; give each one once")
        return list(parameters.values())

    def _show_state(self) -> None:
        placeholders: dict[Any, Any] = {it.tensor: _ON_PSERVERS for it in self._job.parameters}
        self.state = collections.defaultdict(dict, placeholders)

    def _take_state_edits(self) -> None:
        """Resets the state of parameters whose entry in `state` the script has removed or emptied."""
        for parameter in self._job.parameters:
            entry: object = self.state.get(parameter.tensor)
            if entry is not _ON_PSERVERS:
                if entry:
                    _ON_PSERVERS.refuse()
                parameter.check_state({})
                parameter.pending_state, self.state[parameter.tensor] = {}, _ON_PSERVERS


class _StateOnPservers:
    """Stands in `Optimizer.state` for a parameter's state."""

    def refuse(self, *_: object) -> NoReturn:
        raise UsageError(
            "an optimizer's state is on the pservers; read it with state_dict(), change it with "
            "load_state_dict(), or reset it with state.clear()"
        )

    __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = refuse
    get = keys = values = items = clear = pop = update = refuse

    def __bool__(self) -> bool:
        return True


_ON_PSERVERS = _StateOnPservers()


def _next_stage(
    earlier: Sequence[Job], parameters: Sequence[Parameter], settings: Settings
) -> tuple[Settings, int]:
    """Finds a place for the job of tables that have had an optimizer, and counts those optimizers."""
    if not earlier:
        return settings, 0
    last = max(earlier, key=lambda job: job.stage)
    # After a failure, the same optimizer is made again, and resumes.
    stage = last.stage + (not last.has_failed)
    if not stage:
        return settings, 0
    if not settings.pservers:
        # A pserver inside rank 0 serves one job, so each gets its own folder, prefix and ports.
        save_dir = settings.save_dir and settings.save_dir / f"optimizer-{stage + 1}"
        port = settings.port + stage * (settings.ports_num + settings.ports_num_for_sparse)
        url = settings.checkpoint_url and f"{settings.checkpoint_url}/optimizer-{stage + 1}"
        return dataclasses.replace(
            settings, save_dir=save_dir, checkpoint_url=url, port=port, init_model_path=None
        ), stage
    if (settings.pservers, settings.port) != (last.settings.pservers, last.settings.port):
        save_dir = settings.save_dir and settings.save_dir / f"optimizer-{stage + 1}"
        return dataclasses.replace(settings, save_dir=save_dir, init_model_path=None), stage

    kinds = [[(it.name, type(it.spec)) for it in each] for each in (parameters, last.parameters)]
    if last.session.is_finished or kinds[0] != kinds[1]:
        raise UsageError(
            "pservers serve one job, so a second optimizer on them needs the same parameters and "
            "kinds of optimizer, and no finish() before it; otherwise give it other pservers"
        )
    for parameter, before in zip(parameters, last.parameters, strict=True):
        parameter.declare_as(before)
    return last.settings, stage
