"""One rank's part in a job, from joining to goodbye. The NumPy client and the optimizer share it."""

import atexit
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrigger import _native, _state
from outrigger._arrays import as_keys, as_values
from outrigger._cluster import Cluster
from outrigger._errors import Restart, UsageError
from outrigger._folder import KEPT_CHECKPOINTS, Folder
from outrigger._options import Settings
from outrigger._tables import Dense, Sparse, Table

P = ParamSpec("P")
T = TypeVar("T")
Values: TypeAlias = ArrayLike | tuple[ArrayLike, ArrayLike]
"""An array for a dense table, or `(keys, rows)` for a sparse one."""

_NEVER = 1 << 62
_PAGE_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """What this process has been through. All are zero in an undisturbed run."""

    reconnects: int
    shard_restarts: int
    damaged_frames: int
    replayed_steps: int
    restarts: int
    """The times that it went back to a checkpoint."""
    seconds_lost: float
    """From each lost connection until a pull got as far again."""


class Session:
    """Make it, and then `join`. Tables go by their number, and gradients are made beforehand."""

    def __init__(self, tables: Mapping[str, Table], settings: Settings, has_first: bool) -> None:
        _native.start_logging()
        for name, table in tables.items():
            _check_table(name, table)
        self.names, self.tables = list(tables), list(tables.values())
        self.rank, self.world_size = settings.rank, settings.world_size
        self.state = b""
        self.is_finished = False
        # The steps and the stats at the end.
        self._closed_with: tuple[int, Stats] | None = None
        self._owner = os.getpid()
        self._folder = Folder(settings.save_dir, settings.rank) if settings.save_dir else None
        self._is_throwaway = not (settings.pservers or settings.save_dir or self.world_size > 1)
        if self._is_throwaway:
            settings = dataclasses.replace(settings, saving_period_by_batches=_NEVER)
        self._has_first = has_first
        # The job's first steps carry an earlier job and first values. The caller does not count them.
        self._load_steps = 0
        self._ran_out_at: int | None = None
        self._first_values: dict[int, _native.Gradient] = {}
        self._first_state = b""
        self._checkpoints = 0
        self._on_resume: Callable[[], None] = lambda: None

        self._cluster = cluster = Cluster(settings)
        agreed = [("whether first values are given", "yes" if has_first else "no")]
        try:
            self.native = _native.Client(
                cluster.network,
                cluster.shards,
                cluster.pserver,
                settings,
                list(tables.items()),
                agreed,
            )
        except BaseException:
            cluster.close()
            raise
        atexit.register(self._close_at_exit)

    def join(
        self,
        first_values: Mapping[int, Values],
        first_state: bytes = b"",
        on_resume: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_resume` is called now and before each `Restart`, once `state` is in place."""
        with self._closing_on_failure():
            if not self._is_throwaway:
                _state.check_room(first_state, self._folder)
            self._first_state, self._on_resume = first_state, on_resume
            for table, values in first_values.items():
                if self.rank == 0 and not self.native.continues(table):
                    self._first_values[table] = self.gradient(table, values, is_first=True)
            earlier_run = self._folder.earlier_run() if self._folder else None
            self._take_up(lambda: self.native.join(earlier_run))
        if self.is_finished:
            _native.info(f"this job has already finished, after {self.steps} steps")
        elif self.steps:
            _native.info(f"rank {self.rank} resumes at step {self.steps}")

    @property
    def is_closed(self) -> bool:
        return self._closed_with is not None

    @property
    def steps(self) -> int:
        """The caller's pushes so far."""
        if self._closed_with:
            return self._closed_with[0]
        if self._ran_out_at is not None:
            return self._ran_out_at
        return self.native.step() - self._load_steps

    def gradient(self, table: int, given: Values, *, is_first: bool = False) -> _native.Gradient:
        name, declared = self.names[table], self.tables[table]
        if isinstance(declared, Dense):
            values = as_values(given, declared.shape, name)  # type: ignore[arg-type]
            routed = None
        elif isinstance(given, tuple) and len(given) == 2:
            keys = as_keys(given[0])
            values = as_values(given[1], (*keys.shape, declared.width), name)
            routed = self.native.route(keys.reshape(-1))
        else:
            raise UsageError(f'table "{name}" is sparse, and needs a tuple of keys and rows')
        if is_first and routed and routed.has_repeats():
            raise UsageError(f'the first values of table "{name}" hold a key twice')
        if is_first and not np.isfinite(values).all():
            raise UsageError(f'the first values of table "{name}" are not all finite')
        return self.native.gradient(routed, values)

    def pull(self, wanted: Sequence[tuple[int, _native.Keys | None]]) -> list[NDArray[np.float32]]:
        return self._following(self.native.pull, wanted)

    def rows(self, table: int) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
        declared, after = self.tables[table], None
        if not isinstance(declared, Sparse):
            raise UsageError(f'table "{self.names[table]}" is dense, and has no rows; pull it')
        limit, step = max(_PAGE_BYTES // (8 + 4 * declared.width), 1), self.steps
        while True:
            if self.steps != step:
                raise UsageError("the job took a step while its rows were read; read them again")
            keys, values = self._following(self.native.scan, table, after, limit)
            if not len(keys):
                return
            after = int(keys[-1])
            yield keys, values.reshape(-1, declared.width)

    def push(self, gradients: dict[int, _native.Gradient], state: Callable[[], bytes]) -> None:
        if self._ran_out_at is not None:
            raise UsageError(
                f"this rank has finished, after {self._ran_out_at} steps, and takes no more "
                "pushes; to train again, use a new save_dir, also for the pservers"
            )
        self._push(gradients, state, ran_out_at=None)

    def finish(self, state: Callable[[], bytes]) -> None:
        # Empty pushes let ranks with more batches go on. A step of only those shows that all are done.
        while not self.is_finished and (
            self._ran_out_at is None or self._following(self.native.last_weight)
        ):
            self._push({}, state, ran_out_at=self.steps)
        packed = b"" if self.is_finished else self._pack(state, self._ran_out_at)
        self._following(self.native.finish, packed)
        self.is_finished = True

    def stats(self) -> Stats:
        if self._closed_with:
            return self._closed_with[1]
        counts, seconds_lost = self.native.stats()
        return Stats(**counts, seconds_lost=seconds_lost)

    def close(self, *, is_done: bool) -> None:
        """Unless this rank is done with a finished job, its pservers stay for a restart."""
        if self.is_closed or self._owner != os.getpid():
            return
        is_over = is_done and self.is_finished
        try:
            if is_over:
                self.native.goodbye()
        finally:
            self._closed_with = (self.steps, self.stats())
            self.native.close()
            atexit.unregister(self._close_at_exit)
            try:
                # The other ranks may still be testing the model.
                if is_over and self._cluster.pserver and self.world_size > 1:
                    self._cluster.pserver.wait()
            finally:
                self._cluster.close()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """A rank that has only half taken up a checkpoint must not go on."""
        try:
            yield
        except BaseException:
            self.close(is_done=False)
            raise

    def _close_at_exit(self) -> None:
        # The interpreter sets this when an exception ends the script.
        self.close(is_done=not hasattr(sys, "last_value"))

    def _push(
        self,
        gradients: dict[int, _native.Gradient],
        state: Callable[[], bytes],
        ran_out_at: int | None,
    ) -> None:
        packed = self._pack(state, ran_out_at) if self.native.needs_state() else b""
        self._following(self.native.push, gradients, int(ran_out_at is None), packed)
        self._ran_out_at = ran_out_at
        self._checkpoints += bool(packed)
        if self._checkpoints > KEPT_CHECKPOINTS:
            # No shard can go back to the start any more.
            self._first_values, self._first_state = {}, b""

    def _pack(self, state: Callable[[], bytes], ran_out_at: int | None) -> bytes:
        if self._is_throwaway:
            return b""
        return _state.pack(state(), ran_out_at, self.native.step() + 1, self._folder)

    def _following(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Makes a call that waits. If the job has gone back, so does this rank, before it says so."""
        try:
            return call(*args, **kwargs)
        except Restart:
            with self._closing_on_failure():
                self._take_up(self.native.resume)
        raise Restart(
            f"the job went back to its checkpoint at step {self.steps}; "
            "enter the training loop again, or restart this rank"
        )

    def _take_up(self, resume: Callable[[], tuple[int, bytes, bool]]) -> None:
        while True:
            with contextlib.suppress(Restart):
                run, packed, self.is_finished = resume()
                if self._folder:
                    self._folder.note_run(run)
                self._load_steps = self.native.warm_start() + self._has_first
                if self.native.step() < self._load_steps:
                    self.native.load(self._first_values)
                break
            resume = self.native.resume
        self._checkpoints = 0
        self.state, self._ran_out_at = (
            _state.unpack(packed, self._folder) if packed else (self._first_state, None)
        )
        # If it meets a restart, that has called it again.
        with contextlib.suppress(Restart):
            self._on_resume()


def _check_table(name: object, table: object) -> None:
    if not isinstance(name, str) or not isinstance(table, Sparse | Dense):
        raise UsageError(f"tables are Sparse or Dense, under a name, not {name!r}: {table!r}")
    if isinstance(table, Dense) and not (
        isinstance(table.shape, tuple)
        and all(isinstance(length, int | np.integer) and length > 0 for length in table.shape)
    ):
        raise UsageError(f'table "{name}": its shape must be a tuple of lengths, not {table.shape}')
