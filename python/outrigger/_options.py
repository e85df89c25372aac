"""A client's options, from its arguments, the environment and the defaults."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from outrigger import _native, _values
from outrigger._errors import UsageError


class Options(TypedDict, total=False):
    """The keyword arguments of `Client` and `outrigger.torch.Optimizer`.

    Except for `rank` and `world_size`, each option means the same as the flag of `outrigger train`
    with its name. An option that is left out, or None, comes from `OUTRIGGER_<NAME>` or from
    Paddle's variable, if one is set.
    """

    rank: int | None
    """This process's number, from 0. By default it comes from PyTorch or from the launcher."""
    world_size: int | None
    """The number of ranks. Give both `rank` and `world_size`, or neither."""
    pservers: str | Sequence[str] | None
    """Each pserver's `HOST[:PORT]`, in the same order on every rank. With none, rank 0 runs one."""
    save_dir: str | os.PathLike[str] | None
    """The folder for this rank's files, and for the checkpoints of a pserver inside the process."""
    checkpoint_url: str | None
    """An `s3://BUCKET/PREFIX` that keeps the checkpoints too. Give every pserver the same."""
    init_model_path: str | os.PathLike[str] | None
    """An earlier job's folder or `s3://` URL. Its tables continue by name, on any shards."""
    seed: int | None
    """Decides a row's initial values, together with its table's name and its key. 0 by default."""
    saving_period_by_batches: int | None
    """Steps between checkpoints. By default 8 to 400, by the size of the tables' rows."""
    replay_memory: int | str | None
    """The bytes of past pushes to hold for a restarted pserver.

    By default `"1GiB"`, and at most a quarter of the memory of the host or the cgroup.
    """
    memory_limit: int | str | None
    """With a pserver inside the process, the job stops cleanly before the process uses more."""
    reconnect_timeout: float | None
    """The seconds that a peer may stay away. 600 by default."""
    rdma_tcp: Literal["tcp", "rdma", "shm"] | None
    """The transport. There is no fall-back from one to another."""
    encrypt: Literal["on", "off", "auto"] | bool | None
    """Whether TCP is encrypted. By default it is, beyond loopback."""
    rdma_devices: str | Sequence[str] | None
    """The RDMA ports over which connections are spread, each as `NAME[:PORT[:GID]]`."""
    rdma_tos: int | None
    """The traffic class on RoCE and iWARP."""
    rdma_service_level: int | None
    """The service level on InfiniBand."""
    rdma_ack_timeout: int | None
    """A card waits 4.096 µs times two to this power before it sends again. 17 by default."""
    rdma_strict_ordering: bool | None
    """Turns PCIe's relaxed ordering off."""
    io_threads: int | None
    """The threads that move large transfers. By default half of the cores, and at most 8."""
    token_file: str | os.PathLike[str] | None
    """A file with the job's token. By default `$OUTRIGGER_TOKEN`, or else this user's own token."""
    job_name: str | None
    """Peers that give another name are refused."""
    port: int | None
    """The first port of each pserver that is named without one. 7164 by default."""
    ports_num: int | None
    """The shards of each pserver, on consecutive ports. 1 by default."""
    ports_num_for_sparse: int | None
    """Further shards of each pserver, which then hold the sparse tables."""
    spin_us: int | None
    """The microseconds to poll for a quick answer before sleeping. 500 by default."""


# The function that checks and converts each option.
READERS: dict[str, Callable[[Any], Any]] = {
    "rank": _values.whole(0, _native.MAX_RANKS - 1),
    "world_size": _values.whole(1, _native.MAX_RANKS),
    "pservers": _values.names("HOST or HOST:PORT"),
    "save_dir": _values.path,
    "checkpoint_url": _values.checkpoint_url,
    "init_model_path": _values.path_or_url,
    "seed": _values.whole(0, (1 << 64) - 1),
    "saving_period_by_batches": _values.whole(1, 1 << 62),
    "replay_memory": _values.byte_count,
    "memory_limit": _values.byte_count,
    "reconnect_timeout": _values.seconds,
    "rdma_tcp": _values.text,
    "encrypt": _values.switch,
    "rdma_devices": _values.names("NAME[:PORT[:GID]]"),
    "rdma_tos": _values.whole(0, 255),
    "rdma_service_level": _values.whole(0, 15),
    "rdma_ack_timeout": _values.whole(1, 31),
    "rdma_strict_ordering": _values.truth,
    "io_threads": _values.whole(1, 1024),
    "token_file": _values.path,
    "job_name": _values.text,
    "port": _values.whole(0, 65535),
    "ports_num": _values.whole(1, 65535),
    "ports_num_for_sparse": _values.whole(0, 65535),
    "spin_us": _values.whole(0, 65535),
}


@dataclass(frozen=True)
class Settings:
    """`Options` with every value checked and filled in. `src/config.rs` reads these fields."""

    rank: int = 0
    world_size: int = 1
    single_host_job: str | None = None
    """If all ranks are known to share this host, a name that tells their job from others there."""
    pservers: Sequence[str] = ()
    save_dir: Path | None = None
    checkpoint_url: str | None = None
    init_model_path: Path | str | None = None
    seed: int = 0
    saving_period_by_batches: int | None = None
    has_filler_steps: bool = False
    """Whether an empty step ends each checkpoint period, which is then one step longer."""
    replay_memory: int = field(default_factory=lambda: _native.default_replay_memory(1))
    memory_limit: int | None = None
    reconnect_timeout: float = _native.DEFAULT_RECONNECT_SECONDS
    rdma_tcp: str = "tcp"
    encrypt: str = "auto"
    rdma_devices: Sequence[str] = ()
    rdma_tos: int | None = None
    rdma_service_level: int | None = None
    rdma_ack_timeout: int | None = None
    rdma_strict_ordering: bool = False
    io_threads: int | None = None
    token_file: Path | None = None
    job_name: str = ""
    port: int = _native.DEFAULT_PORT
    ports_num: int = 1
    ports_num_for_sparse: int = 0
    spin_us: int = _native.DEFAULT_SPIN_US


def resolve(options: Options) -> Settings:
    """Checks `options`, and fills in the missing ones from the environment and the defaults."""
    if unknown := sorted(options.keys() - READERS.keys()):
        raise TypeError(f"there is no option {unknown[0]!r}; there are {', '.join(READERS)}")
    found = {}
    for name, read in READERS.items():
        source, value = name, options.get(name)
        if value is None and (variable := _native.option_variable(name)):
            source, value = variable
        if value is None:
            continue
        try:
            found[name] = read(value)
        except (TypeError, ValueError) as problem:
            raise UsageError(f"cannot use {source}={value!r}: {problem}") from None
    if ("rank" in found) != ("world_size" in found):
        raise UsageError("rank and world_size go together; give both, or neither")
    if "rank" not in found:
        found["rank"], found["world_size"], found["single_host_job"] = _find_rank()
        if found["single_host_job"] is not None:
            # The ranks share this host's memory.
            found.setdefault("replay_memory", _native.default_replay_memory(found["world_size"]))
    return Settings(**found)


def _find_rank() -> tuple[int, int, str | None]:
    """This process's rank, the number of ranks, and `Settings.single_host_job`."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        from outrigger.torch._distributed import find_rank

        return find_rank()
    return _native.launched_rank()


def copy_limit() -> int:
    """The most bytes of one table that the package copies into this process without being asked to
    stream them. The variable `OUTRIGGER_COPY_LIMIT` sets it."""
    text = os.environ.get("OUTRIGGER_COPY_LIMIT")
    try:
        return _values.byte_count(text) if text else 1 << 30
    except ValueError as problem:
        raise UsageError(f"cannot use OUTRIGGER_COPY_LIMIT={text!r}: {problem}") from None
