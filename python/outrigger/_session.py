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
from outrigger._errors import Restart, UsageError
from outrigger._options import Settings
from outrigger._tables import Dense, Sparse, Table

P = ParamSpec("P")
T = TypeVar("T")
Values: TypeAlias = ArrayLike | tuple[ArrayLike, ArrayLike]
"""An array for a dense table, or `(keys, rows)` for a sparse one."""

# A checkpoint period that no job reaches.
_ENDLESS_PERIOD = 1 << 62
# The most bytes of keys and rows that `rows` yields at a time.
_PAGE_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts of the faults that this process has recovered from. All are zero in a quiet run."""

    reconnects: int
    shard_restarts: int
    damaged_frames: int
    replayed_steps: int
    restarts: int
    """The times that this rank went back to a checkpoint."""
    seconds_lost: float
    """The time from each lost connection until a pull got as far again."""


class Session:
    """One rank's connection to a job, with its step count and state. Call `join` before the rest.

    Tables are named by their number. A push takes gradients that `gradient` has prepared.
    """

    def __init__(self, tables: Mapping[str, Table], settings: Settings, has_initial: bool) -> None:
        _native.start_logging()
        for name, table in tables.items():
            _check_table(name, table)
        self.names, self.tables = list(tables), list(tables.values())
        self.rank, self.world_size = settings.rank, settings.world_size
        self.state = b""
        self.is_finished = False
        # The step count and the stats at the time of `close`.
        self._final_counts: tuple[int, Stats] | None = None
        # A forked child must not close its parent's session.
        self._owner_pid = os.getpid()
        self._folder: _native.RankFolder | None = None
        if settings.save_dir:
            self._folder = _native.RankFolder(settings.save_dir, settings.rank)
        # With nowhere to resume from, checkpoints and states would be wasted work.
        self._skips_checkpoints = not (
            settings.pservers or settings.save_dir or self.world_size > 1
        )
        if self._skips_checkpoints:
            settings = dataclasses.replace(settings, saving_period_by_batches=_ENDLESS_PERIOD)
        self._has_initial = has_initial
        # The job's first steps load an earlier job and initial values. `steps` leaves them out.
        self._load_steps = 0
        # The step count at which this rank called `finish`.
        self._finished_at: int | None = None
        self._initial_values: list[_native.Write] = []
        self._initial_state = b""
        # The checkpoints since this rank last joined or resumed.
        self._checkpoints = 0
        self._on_resume: Callable[[], None] = lambda: None

        self.native = _native.Client(settings, list(tables.items()))
        atexit.register(self._close_at_exit)

    def join(
        self,
        initial_values: Mapping[int, Values],
        initial_state: bytes = b"",
        on_resume: Callable[[], None] = lambda: None,
    ) -> None:
        """Joins the job. Calls `on_resume` once `state` is set: now, and before each `Restart`."""
        with self._closing_on_failure():
            if not self._skips_checkpoints:
                _state.check_size(initial_state, self._folder)
            self._initial_state, self._on_resume = initial_state, on_resume
            for table, values in initial_values.items():
                if self.rank == 0 and not self.native.continues(table):
                    self._initial_values.append(self._initial_write(table, values))
            earlier_run = self._folder.read_run() if self._folder else None
            # Checkpoints store this key, so it never changes.
            agreed = [("whether first values are given", "yes" if self._has_initial else "no")]
            self._resume_from(lambda: self.native.join(earlier_run, agreed))
        if self.is_finished:
            _native.info(f"this job has already finished, after {self.steps} steps")
        elif self.steps:
            _native.info(f"rank {self.rank} resumes at step {self.steps}")

    @property
    def is_closed(self) -> bool:
        return self._final_counts is not None

    @property
    def steps(self) -> int:
        """The number of steps that the caller has pushed."""
        if self._final_counts:
            return self._final_counts[0]
        if self._finished_at is not None:
            return self._finished_at
        return self.native.step() - self._load_steps

    def gradient(self, table: int, given: Values) -> _native.Gradient:
        keys, values = self._flatten(table, given)
        return self.native.gradient(None if keys is None else self.native.route(keys), values)

    def _initial_write(self, table: int, given: Values) -> _native.Write:
        name, (keys, values) = self.names[table], self._flatten(table, given)
        if keys is not None and self.native.route(keys).has_repeats():
            raise UsageError(f'the first values of table "{name}" hold a key twice')
        if not np.isfinite(values).all():
            raise UsageError(f'the first values of table "{name}" are not all finite')
        return self.native.write(table, keys, values)

    def _flatten(
        self, table: int, given: Values
    ) -> tuple[NDArray[np.uint64] | None, NDArray[np.float32]]:
        name, declared = self.names[table], self.tables[table]
        if isinstance(declared, Dense):
            return None, as_values(given, declared.shape, name)  # type: ignore[arg-type]
        if isinstance(given, tuple) and len(given) == 2:
            keys = as_keys(given[0])
            return keys.reshape(-1), as_values(given[1], (*keys.shape, declared.width), name)
        raise UsageError(f'table "{name}" is sparse, and needs a tuple of keys and rows')

    def pull(self, wanted: Sequence[tuple[int, _native.Keys | None]]) -> list[NDArray[np.float32]]:
        return self._call(self.native.pull, wanted)

    def rows(self, table: int) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
        declared, after = self.tables[table], None
        if not isinstance(declared, Sparse):
            raise UsageError(f'table "{self.names[table]}" is dense, and has no rows; pull it')
        limit, step = max(_PAGE_BYTES // (8 + 4 * declared.width), 1), self.steps
        while True:
            if self.steps != step:
                raise UsageError("the job took a step while its rows were read; read them again")
            keys, values, _ = self._call(self.native.scan, table, after, limit)
            if not len(keys):
                return
            after = int(keys[-1])
            yield keys, values.reshape(-1, declared.width)

    def push(self, gradients: dict[int, _native.Gradient], state: Callable[[], bytes]) -> None:
        if self._finished_at is not None:
            raise UsageError(
                f"this rank has finished, after {self._finished_at} steps, and takes no more "
                "pushes; to train again, use a new save_dir, also for the pservers"
            )
        self._push(gradients, state, finished_at=None)

    def finish(self, state: Callable[[], bytes]) -> None:
        # Empty pushes let ranks with more batches go on. A step with no samples shows that all
        # ranks are done.
        while not self.is_finished:
            if self._finished_at is not None and self._call(self.native.last_step)[0] == 0:
                break
            self._push({}, state, finished_at=self.steps)
        packed = b"" if self.is_finished else self._pack(state, self._finished_at)
        self._call(self.native.finish, packed)
        self.is_finished = True

    def stats(self) -> Stats:
        if self._final_counts:
            return self._final_counts[1]
        counts, seconds_lost = self.native.stats()
        return Stats(**counts, seconds_lost=seconds_lost)

    def close(self, *, is_done: bool) -> None:
        """Hangs up. The pservers wait for a restart, unless `is_done` and the job has finished."""
        if self.is_closed or self._owner_pid != os.getpid():
            return
        is_over = is_done and self.is_finished
        try:
            if is_over:
                self.native.goodbye()
        finally:
            self._final_counts = (self.steps, self.stats())
            self.native.close()
            atexit.unregister(self._close_at_exit)
            try:
                # The other ranks may still be testing the model.
                if is_over and self.world_size > 1:
                    self.native.wait_for_pserver()
            finally:
                self.native.stop_pserver()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Closes the session on any exception, since a half-restored rank must not go on."""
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
        finished_at: int | None,
    ) -> None:
        packed = self._pack(state, finished_at) if self.native.needs_state() else b""
        sample_count = 1 if finished_at is None else 0
        self._call(self.native.push, gradients, sample_count, packed)
        self._finished_at = finished_at
        if packed:
            self._checkpoints += 1
        if self._checkpoints > _native.KEPT_STATES:
            # No shard can go back to the start any more.
            self._initial_values, self._initial_state = [], b""

    def _pack(self, state: Callable[[], bytes], finished_at: int | None) -> bytes:
        if self._skips_checkpoints:
            return b""
        return _state.pack(state(), finished_at, self.native.step() + 1, self._folder)

    def _call(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Makes a call that waits. If the job has rolled back, resumes and raises `Restart`."""
        try:
            return call(*args, **kwargs)
        except Restart:
            with self._closing_on_failure():
                self._resume_from(self.native.resume)
        raise Restart(
            f"the job went back to its checkpoint at step {self.steps}; "
            "enter the training loop again, or restart this rank"
        )

    def _resume_from(self, resume: Callable[[], tuple[int, bytes, bool]]) -> None:
        """Restores this rank from the checkpoint that `resume` returns, despite any rollbacks."""
        while True:
            with contextlib.suppress(Restart):
                run, packed, self.is_finished = resume()
                if self._folder:
                    self._folder.write_run(run)
                self._load_steps = self.native.warm_start() + int(self._has_initial)
                if self.native.step() < self._load_steps:
                    self.native.push({}, 0, b"", kind="load", writes=self._initial_values)
                break
            resume = self.native.resume
        self._checkpoints = 0
        if packed:
            self.state, self._finished_at = _state.unpack(packed, self._folder)
        else:
            self.state, self._finished_at = self._initial_state, None
        # A `Restart` from the callback means that a newer resume has already called it again.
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
