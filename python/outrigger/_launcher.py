"""Finds a process's rank in the variables of whatever started it."""

import os
from dataclasses import dataclass

from outrigger import _values
from outrigger._errors import UsageError

MOST_RANKS = 1 << 16
# The step of the shell that `salloc` opens on a node.
_INTERACTIVE_STEP = "4294967290"


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world_size: int = 1
    # If all ranks are known to share this host, what tells their job from others there.
    local_job: str | None = None


def find_place() -> Place:
    """The innermost launcher decides: torchrun may run under srun, and mpirun in an allocation."""
    launchers = [
        ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"),
        ("PADDLE_INIT_TRAINER_ID", "PADDLE_INIT_NUM_GRADIENT_SERVERS", "", ""),
        ("PADDLE_TRAINER_ID", "PADDLE_NUM_GRADIENT_SERVERS", "", ""),
        (
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
            "PMIX_NAMESPACE",
        ),
    ]
    # srun --mpi=pmi2 sets these too, and Slurm's own variables say more.
    pmi = (variable("PMI_RANK"), variable("PMI_SIZE"))
    if pmi != (variable("SLURM_PROCID"), variable("SLURM_STEP_NUM_TASKS")):
        launchers.append(("PMI_RANK", "PMI_SIZE", "", ""))
    if _is_under_srun():
        size = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        launchers.append(
            ("SLURM_PROCID", size, "SLURM_STEP_TASKS_PER_NODE", "SLURM_SRUN_COMM_PORT")
        )
    for rank, size, local_size, job in launchers:
        if variable(rank):
            if not variable(size):
                raise _wrong(rank, f"{size} is not set beside it")
            world_size = _number(size, 1, MOST_RANKS)
            is_local = variable(local_size) == str(world_size) and variable(job)
            local_job = f"{job}={variable(job)}" if is_local else None
            return Place(_number(rank, 0, world_size - 1), world_size, local_job)
    return Place()


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_under_srun() -> bool:
    """A batch script and an interactive shell have a `SLURM_PROCID` too, but are alone."""
    if step := variable("SLURM_STEP_ID"):
        # The tasks of an srun in that shell inherit its variable, but not its terminal.
        is_in_shell = (
            variable("SLURM_PTY_PORT")
            and _has_terminal()
            and variable("SLURM_TASK_PID") != str(os.getpid())
        )
        return step != _INTERACTIVE_STEP and not is_in_shell
    return variable("ENVIRONMENT") != "BATCH"


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _number(name: str, least: int, most: int) -> int:
    try:
        return _values.whole(least, most)(variable(name))
    except ValueError:
        raise _wrong(name, f"it is not a whole number from {least} to {most}") from None


def _wrong(name: str, reason: str) -> UsageError:
    return UsageError(
        f'cannot use {name}="{variable(name)[:60]}": {reason}; '
        "leave it as the scheduler sets it, or unset it"
    )
