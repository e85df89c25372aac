"""One rank's part in a job, from joining to goodbye. The NumPy client and the optimizer share it."""

import atexit
import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrigger import _native, _state
from outrigger._arrays import as_keys, as_values
from outrigger._errors import FatalError, Restart, UsageError
from outrigger._options import Settings
from outrigger._tables import Dense, Init, OptimizerSpec, Sparse, Table

P = ParamSpec("P")
T = TypeVar("T")
Values: TypeAlias = ArrayLike | tuple[ArrayLike, ArrayLike]
"""An array for a dense table, or `(keys, rows)` for a sparse one."""
State: TypeAlias = Callable[[], bytes]
"""Gives the rank's state. It is called only for a step that may make a checkpoint."""
Writes: TypeAlias = Sequence[_native.Write]

# A checkpoint period that no job reaches.
_ENDLESS_PERIOD = 1 << 62
_PAGE_BYTES = 16 << 20
# A shard keeps three checkpoints, and may be writing a fourth.
_KEPT_CHECKPOINTS = 4
# The job's setting for whether it begins with a load. Checkpoints store it, so it never changes.
_HAS_LOAD = "whether first values are given"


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


def rows_in_page(width: int) -> int:
    """How many rows are read or written at a time."""
    return max(_PAGE_BYTES // (8 + 4 * width), 1)


class Session:
    """One rank's connection to a job, with its step count and state. Call `join` before the rest.

    Tables are named by their number. A push takes gradients that `gradient` has prepared.
    """

    def __init__(self, tables: Mapping[str, Table], settings: Settings) -> None:
        _native.start_logging()
        for name, table in tables.items():
            _check_table(name, table)
        self.names, self.tables = list(tables), list(tables.values())
        self.rank, self.world_size = settings.rank, settings.world_size
        self.state = b""
        # The pushes that the caller has made. The job's version also counts loads and filler steps.
        self.steps = 0
        # Changes whenever the weights on the pservers may have changed.
        self.version = 0
        # Whether this rank has run out of batches, and whether the whole job has ended.
        self.is_done = self.is_finished = False
        # Whether the tables hold nothing but the initial values that this process gave.
        self.is_new = False
        # With nowhere to resume from, checkpoints and states would be wasted work.
        self.is_resumable = bool(settings.pservers or settings.save_dir or self.world_size > 1)
        # Whether a signal has ended a wait, as it does when the pservers do not answer.
        self.was_interrupted = False
        self._final_stats: Stats | None = None
        # A forked child must not close its parent's session.
        self._owner_pid = os.getpid()
        self._folder: _native.RankFolder | None = None
        if settings.save_dir:
            self._folder = _native.RankFolder(settings.save_dir, settings.rank)
        if not self.is_resumable:
            settings = dataclasses.replace(settings, saving_period_by_batches=_ENDLESS_PERIOD)
        self._has_load = False
        self._initial_pages: Callable[[], Iterable[Writes]] | None = None
        self._initial_state = b""
        # The checkpoints since this rank last joined or resumed.
        self._checkpoints = 0
        self._on_resume: Callable[[], None] = lambda: None
        self.native = _native.Client(settings, list(tables.items()))
        atexit.register(self._exit)

    def join(
        self,
        initial_pages: Callable[[], Iterable[Writes]] | None,
        initial_state: bytes = b"",
        on_resume: Callable[[], None] = lambda: None,
        *,
        joins_any: bool = False,
    ) -> None:
        """Joins the job. Calls `on_resume` once `state` is set: now, and before each `Restart`.

        A new job begins by loading `initial_pages`. An earlier one must agree on whether it did so,
        unless `joins_any`.
        """
        self._initial_pages, self._initial_state = initial_pages, initial_state
        self._on_resume, self._has_load = on_resume, initial_pages is not None
        if joins_any and (_HAS_LOAD, "no") in (self.native.stored_settings() or []):
            self._has_load = False
        earlier_run = self._earlier_run()
        agreed = [(_HAS_LOAD, "yes" if self._has_load else "no")]
        self._resume_from(lambda: self.native.join(earlier_run, agreed))
        if self.is_finished:
            _native.info(f"this job has already finished, after {self.steps} steps")
        elif self.steps:
            _native.info(f"rank {self.rank} resumes at step {self.steps}")

    @property
    def is_closed(self) -> bool:
        return self._final_stats is not None

    @property
    def is_usable(self) -> bool:
        return not self.is_closed and self._owner_pid == os.getpid()

    @property
    def may_load_again(self) -> bool:
        """Whether a rollback could still make this rank load the initial values again."""
        return self.rank == 0 and self._initial_pages is not None

    def gradient(self, table: int, given: Values) -> _native.Gradient:
        keys, values = self._checked(table, given)
        return self.native.gradient(None if keys is None else self.native.route(keys), values)

    def first_values(self, table: int, given: Values) -> _native.Write:
        keys, values = self._checked(table, given)
        if keys is not None and len(np.unique(keys)) < len(keys):
            raise UsageError(f'the first values of table "{self.names[table]}" hold a key twice')
        if not np.isfinite(values).all():
            raise UsageError(f'the first values of table "{self.names[table]}" are not all finite')
        return self.native.write(table, keys, values)

    def pull(self, wanted: Sequence[tuple[int, _native.Keys | None]]) -> list[NDArray[np.float32]]:
        return self.call(self.native.pull, wanted)

    def rows(
        self, table: int, content: "_native.Content" = "weights"
    ) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
        declared, after = self.tables[table], None
        if not isinstance(declared, Sparse):
            raise UsageError(f'table "{self.names[table]}" is dense, and has no rows; pull it')
        limit, version = rows_in_page(declared.width), self.native.step()
        while True:
            if self.native.step() != version:
                raise UsageError("the job took a step while its rows were read; read them again")
            keys, values, _ = self.call(self.native.scan, table, after, limit, content)
            if not len(keys):
                return
            after = int(keys[-1])
            yield keys, values.reshape(len(keys), -1)

    def count_rows(self, table: int) -> int:
        return self.call(self.native.scan, table, None, 1)[2]

    def initializer(self, table: int) -> tuple[Init, int]:
        return self.call(self.native.initializer, table)

    def push(
        self,
        gradients: dict[int, _native.Gradient] | None,
        state: State,
        writes: Writes = (),
        optimizers: dict[int, OptimizerSpec] | None = None,
    ) -> None:
        """Takes a step. With `gradients` of None, this rank does not count in the step's mean."""
        self.check_not_done()
        packed = self._pack_if_needed(state, self.steps + 1, is_done=False)
        self._push(
            packed, writes, gradients=gradients, optimizers=optimizers, has_more=gradients is None
        )
        self.steps += 1

    def fill(
        self, state: State, writes: Writes = (), kind: Literal["update", "load"] = "update"
    ) -> None:
        """Takes a filler step, which has no gradients and does not count in `steps`."""
        packed = self._pack_if_needed(state, self.steps, is_done=False)
        self._push(packed, writes, kind=kind, has_more=True)

    def save(self, state: State, writes: Writes = ()) -> None:
        """Makes a checkpoint now, together with all other ranks, and waits until it is on disk."""
        packed = self._pack(state, self.steps, is_done=False)
        self._push(packed, writes, kind="save")
        self.call(self.native.wait_until_saved)

    def wait_for_all(self, state: State, writes: Writes = ()) -> None:
        """Takes empty steps until every rank has run out of batches."""
        while not self.is_finished:
            if self.is_done and self.call(self.native.last_step) == (0, False):
                break
            packed = self._pack_if_needed(state, self.steps, is_done=True)
            self._push(packed, writes)
            self.is_done, writes = True, ()

    def finish(self, state: State, writes: Writes = ()) -> None:
        self.wait_for_all(state, writes)
        packed = b"" if self.is_finished else self._pack(state, self.steps, is_done=True)
        self.call(self.native.finish, packed)
        self.is_finished = True

    def check_not_done(self) -> None:
        if self.is_done:
            raise UsageError(
                f"this rank has finished, after {self.steps} steps, and takes no more "
                "pushes; to train again, use a new save_dir, also for the pservers"
            )

    def stats(self) -> Stats:
        if self._final_stats:
            return self._final_stats
        counts, seconds_lost = self.native.stats()
        return Stats(**counts, seconds_lost=seconds_lost)

    def close(self, *, has_failed: bool, all_ranks_leave: bool = False) -> None:
        """Hangs up. The pservers wait for a restart, if `has_failed` or the job has not finished.

        `all_ranks_leave` says that the other ranks are about to hang up too.
        """
        if not self.is_usable:
            return
        is_over = not has_failed and self.is_finished
        try:
            if is_over:
                self.native.goodbye()
        finally:
            self._final_stats = self.stats()
            self._initial_pages = None
            self.native.close()
            atexit.unregister(self._exit)
            try:
                # The other ranks may still be testing the model.
                if is_over and self.world_size > 1:
                    self.native.wait_for_pserver()
                elif all_ranks_leave and self.world_size > 1:
                    self.native.wait_for_other_ranks()
            finally:
                self.native.stop_pserver()

    @contextlib.contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        """Closes the session on any exception, since a half-restored rank must not go on."""
        try:
            yield
        except BaseException:
            self.close(has_failed=True)
            raise

    def call(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Makes a call that waits. If the job has rolled back, resumes and raises `Restart`."""
        try:
            return call(*args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            self.was_interrupted = True
            raise
        except Restart:
            with self.closing_on_failure():
                self._resume_from(self.native.resume)
        raise Restart(
            f"the job went back to its checkpoint at step {self.steps}; "
            "enter the training loop again, or restart this rank"
        )

    def _checked(
        self, table: int, given: Values
    ) -> tuple[NDArray[np.uint64] | None, NDArray[np.float32]]:
        """The flat keys and values of a push."""
        name, declared = self.names[table], self.tables[table]
        if isinstance(declared, Dense):
            return None, as_values(given, declared.shape, name)  # type: ignore[arg-type]
        if not isinstance(given, tuple) or len(given) != 2:
            raise UsageError(f'table "{name}" is sparse, and needs a tuple of keys and rows')
        keys = as_keys(given[0])
        return keys.reshape(-1), as_values(given[1], (*keys.shape, declared.width), name)

    def _exit(self) -> None:
        # The interpreter sets this when an exception ends the script.
        self.close(has_failed=hasattr(sys, "last_value"))

    def _push(
        self,
        packed: bytes,
        writes: Writes,
        *,
        gradients: dict[int, _native.Gradient] | None = None,
        optimizers: dict[int, OptimizerSpec] | None = None,
        kind: Literal["update", "load", "save"] = "update",
        has_more: bool = False,
    ) -> None:
        # What the job started with is kept for a number of checkpoints, so none of those is skipped.
        holds_start = self._initial_pages is not None or bool(self._initial_state)
        self.call(
            self.native.push,
            gradients or {},
            int(gradients is not None),
            packed,
            kind=kind,
            writes=writes,
            optimizers=optimizers or {},
            has_more=has_more,
            insists_on_checkpoint=holds_start,
        )
        self.version += 1
        if packed:
            self._checkpoints += 1
        if self._checkpoints > _KEPT_CHECKPOINTS or not self.is_resumable:
            # No shard can go back to the start any more.
            self._initial_pages, self._initial_state = None, b""

    def _pack_if_needed(self, state: State, steps: int, *, is_done: bool) -> bytes:
        return self._pack(state, steps, is_done=is_done) if self.native.needs_state() else b""

    def _pack(self, state: State, steps: int, *, is_done: bool) -> bytes:
        if not self.is_resumable:
            return b""
        return _state.pack(_state.RankState(state(), steps, is_done))

    def _earlier_run(self) -> int | None:
        """The run that this rank was part of. If its record is damaged, any run will do."""
        if not self._folder:
            return None
        run = self._folder.read_run()
        if run is None and self._folder.has_joined() and self.native.stored_settings() is None:
            raise FatalError(
                f"{self._folder.path} was part of a job, but the pservers hold none; give the "
                "pservers their earlier save_dir, or this rank a new one to start afresh"
            )
        return run

    def _resume_from(self, resume: Callable[[], tuple[int, bytes, bool]]) -> None:
        """Restores this rank from the checkpoint that `resume` returns, despite any rollbacks."""
        self.version += 1
        while True:
            with contextlib.suppress(Restart):
                run, packed, self.is_finished = resume()
                if self._folder:
                    self._folder.write_run(run)
                first_step = self.native.warm_start()
                self.is_new = not packed and self.native.step() == first_step
                if self._initial_pages and not packed:
                    self._load(self._initial_pages(), self.native.step() - first_step)
                break
            resume = self.native.resume
        self._checkpoints = 0
        rank = _state.RankState(self._initial_state, steps=0, is_done=False)
        if packed:
            updates = self.native.step() - first_step - int(self._has_load)
            rank = _state.unpack(packed, self._folder, updates)
        self.state, self.steps, self.is_done = rank.state, rank.steps, rank.is_done
        # A `Restart` from the callback means that a newer resume has already called it again.
        with contextlib.suppress(Restart):
            self._on_resume()

    def _load(self, pages: Iterable[Writes], loaded: int) -> None:
        """Loads rank 0's pages, a step for each. The job has the first `loaded` already."""
        has_more = not loaded or self.native.last_step()[1]
        if self.rank != 0:
            while has_more:
                self.native.push({}, 0, b"", kind="load")
                has_more = self.native.last_step()[1]
        elif has_more:
            left = itertools.islice(pages, loaded, None)
            page: Writes | None = next(left, ())
            while page is not None:
                following = next(left, None)
                has_more = following is not None
                self.native.push({}, 0, b"", kind="load", writes=page, has_more=has_more)
                page = following


def _check_table(name: object, table: object) -> None:
    if not isinstance(name, str) or not isinstance(table, Sparse | Dense):
        raise UsageError(f"tables are Sparse or Dense, under a name, not {name!r}: {table!r}")
    if isinstance(table, Dense) and not (
        isinstance(table.shape, tuple)
        and all(isinstance(length, int | np.integer) and length > 0 for length in table.shape)
    ):
        raise UsageError(f'table "{name}": its shape must be a tuple of lengths, not {table.shape}')
