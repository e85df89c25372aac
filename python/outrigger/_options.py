"""A client's options, from its arguments, the environment and the defaults."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from outrigger import _native, _values
from outrigger._errors import UsageError
from outrigger._launcher import MOST_RANKS, Place, find_place, variable

_TOKEN_VARIABLE = "OUTRIGGER_TOKEN"
_MOST_TOKEN_BYTES = 4096
# What Paddle's MPI wrapper exported. Other variables with its prefix are not meant for us.
_PADDLE_WRAPPER = ("pservers", "port", "ports_num", "ports_num_for_sparse")


class Options(TypedDict, total=False):
    """The keyword arguments of `Client` and `outrigger.torch.Optimizer`.

    But for the first two, each means what the flag of `outrigger train` with its name does. One
    that is left out, or None, comes from `OUTRIGGER_<NAME>` or from Paddle's variable, if set.
    """

    rank: int | None
    """From 0. By default it comes from torchrun, Paddle's variables, MPI or Slurm."""
    world_size: int | None
    """The number of ranks. Give both or neither."""
    pservers: str | Sequence[str] | None
    """`HOST[:PORT]` of each, in the same order on every rank. With none, rank 0 runs one."""
    save_dir: str | os.PathLike[str] | None
    """For this rank's files, and for the checkpoints of a pserver inside the process."""
    init_model_path: str | os.PathLike[str] | None
    """An earlier job's checkpoints. Its tables go on under the same names, on any shards."""
    seed: int | None
    """With a table's name and a key, it decides a row's first values. 0 by default."""
    saving_period_by_batches: int | None
    """Steps between checkpoints. By default 8 to 400, by the size of the tables' rows."""
    replay_memory: int | str | None
    """The bytes of past pushes to hold for a restarted pserver. `"1GiB"` by default."""
    memory_limit: int | str | None
    """With a pserver inside the process, the job stops cleanly before the process uses more."""
    reconnect_timeout: float | None
    """The seconds that a peer may stay away. 600 by default."""
    rdma_tcp: Literal["tcp", "rdma"] | None
    """The transport. There is no fall-back from one to the other."""
    token_file: str | os.PathLike[str] | None
    """A file with the job's token. By default the token is `$OUTRIGGER_TOKEN`, if set."""
    job_name: str | None
    """Peers that give another name are refused."""
    port: int | None
    """The first port of each pserver that is named without one. 7164 by default."""
    ports_num: int | None
    """The shards of each pserver, on consecutive ports. 1 by default."""
    ports_num_for_sparse: int | None
    """Further shards of each pserver, which then hold the sparse tables."""
    spin_us: int | None
    """How long to look for a quick answer before sleeping. 500 by default."""


READERS: dict[str, Callable[[Any], Any]] = {
    "rank": _values.whole(0, MOST_RANKS - 1),
    "world_size": _values.whole(1, MOST_RANKS),
    "pservers": _values.addresses,
    "save_dir": _values.path,
    "init_model_path": _values.path,
    "seed": _values.whole(0, (1 << 64) - 1),
    "saving_period_by_batches": _values.whole(1, 1 << 62),
    "replay_memory": _values.byte_count,
    "memory_limit": _values.byte_count,
    "reconnect_timeout": _values.seconds,
    "rdma_tcp": _values.text,
    "token_file": _values.path,
    "job_name": _values.text,
    "port": _values.whole(0, 65535),
    "ports_num": _values.whole(1, 65535),
    "ports_num_for_sparse": _values.whole(0, 65535),
    "spin_us": _values.whole(0, 65535),
}


@dataclass(frozen=True)
class Settings:
    """`Options`, complete and checked."""

    rank: int = 0
    world_size: int = 1
    local_job: str | None = None
    pservers: Sequence[str] = ()
    save_dir: Path | None = None
    init_model_path: Path | None = None
    seed: int = 0
    saving_period_by_batches: int | None = None
    replay_memory: int = 1 << 30
    memory_limit: int | None = None
    reconnect_timeout: float = 600.0
    rdma_tcp: str = "tcp"
    token_file: Path | None = None
    job_name: str = ""
    port: int = 7164
    ports_num: int = 1
    ports_num_for_sparse: int = 0
    spin_us: int = 500

    @property
    def shards_per_pserver(self) -> int:
        return self.ports_num + self.ports_num_for_sparse

    def network(self, *, insecure: bool = False) -> _native.Network:
        """Opens the transport and reads the token."""
        terms = {
            "--ports_num": str(self.ports_num),
            "--ports_num_for_sparse": str(self.ports_num_for_sparse),
        }
        return _native.Network(
            self.rdma_tcp,
            self.reconnect_timeout,
            self.spin_us,
            self.job_name,
            _find_token(self.token_file),
            # Ports that the system picks need not be consecutive, so trainers name each one.
            terms if self.port else {},
            insecure,
        )


def resolve(options: Options) -> Settings:
    if unknown := sorted(options.keys() - READERS.keys()):
        raise TypeError(f"there is no option {unknown[0]!r}; there are {', '.join(READERS)}")
    found = {}
    for name, read in READERS.items():
        source, value = name, options.get(name)
        if value is None:
            source, value = _from_environment(name)
        try:
            if value is not None:
                found[name] = read(value)
        except (TypeError, ValueError) as problem:
            raise UsageError(f"cannot use {source}={value!r}: {problem}") from None
    if ("rank" in found) != ("world_size" in found):
        raise UsageError("rank and world_size go together; give both, or neither")
    place = Place() if "rank" in found else find_place()
    settings = Settings(**(vars(place) | found))
    if settings.rank >= settings.world_size:
        raise UsageError(
            f"there is no rank {settings.rank} in a world_size of {settings.world_size}"
        )
    return settings


def _from_environment(option: str) -> tuple[str, str | None]:
    prefixes = ["OUTRIGGER_", "PADDLE_INIT_", *(["PADDLE_"] if option in _PADDLE_WRAPPER else [])]
    names = (prefix + option.upper() for prefix in prefixes)
    return next(((name, variable(name)) for name in names if variable(name)), (option, None))


def _find_token(file: Path | None) -> bytes | None:
    token = os.environb.get(_TOKEN_VARIABLE.encode())
    if file:
        try:
            with file.open("rb") as stream:
                token = stream.read(_MOST_TOKEN_BYTES + 1)
        except OSError as cause:
            raise UsageError(f"cannot read {file}: {cause.strerror}; check --token_file") from None
    if token is None:
        return None
    if len(token) > _MOST_TOKEN_BYTES or not token.strip():
        problem = f"is longer than {_MOST_TOKEN_BYTES} bytes" if token.strip() else "is empty"
        raise UsageError(
            f"the token in {file or _TOKEN_VARIABLE} {problem}; make one with `outrigger token`"
        )
    return token.strip()
