"""The client for NumPy."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrigger import _native
from outrigger._arrays import as_keys
from outrigger._errors import UsageError
from outrigger._options import Options, resolve
from outrigger._rank import RankBase
from outrigger._session import Session, Values
from outrigger._tables import Dense, Sparse, Table

_Shapes: TypeAlias = dict[str, tuple[int, ...]]


class Client(RankBase):
    """One rank's connection to a job's tables. The constructor waits until the job is joined.

    >>> tables = {"items": outrigger.Sparse(2, outrigger.SGD(lr=0.5), init=1.0)}
    >>> with outrigger.Client(tables) as client:
    ...     for step in range(client.steps, 2):
    ...         rows = client.pull("items", [7, -1])
    ...         client.push({"items": ([7, -1], rows)})
    ...     client.finish()
    ...     client.pull("items", [7, 8]).tolist()
    [[0.25, 0.25], [1.0, 1.0]]

    Ranks step together: a pull gives the weights after every rank's earlier pushes. If a pserver
    restarts, the client replays its pushes in the background. Any call that waits can be
    interrupted, and may raise `Restart`.
    Use a client from one thread at a time, and not in a forked child.

    Args:
        tables: The tables by name, the same on every rank.
        first_values: Initial values in place of those of `init`, in the form that `push` takes.
            Only rank 0's are used, but give them on every rank or on none.
        options: See `Options`.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        *,
        first_values: Mapping[str, Values] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._numbers = {name: number for number, name in enumerate(tables)}
        initial = {self._number(name): values for name, values in (first_values or {}).items()}
        self._session = session = Session(tables, resolve(options))
        with session.closing_on_failure():
            writes = [
                session.first_values(number, values)
                for number, values in initial.items()
                if session.rank == 0 and not session.native.continues(number)
            ]
            session.join(None if first_values is None else lambda: [writes])

    @property
    def state(self) -> bytes:
        """The state that this rank saved with the checkpoint it resumed from, or else empty."""
        return self._session.state

    def pull(self, table: str, keys: ArrayLike | None = None) -> NDArray[np.float32]:
        """A dense table, or a sparse one's rows in the shape `(*keys.shape, width)`.

        Keys are integers of up to 64 bits, and may repeat; -1 and 2**64 - 1 are the same. A pull
        changes nothing, and the array is the caller's own.
        """
        return self.pull_many({table: keys})[table]

    def pull_many(self, wanted: Mapping[str, ArrayLike | None]) -> dict[str, NDArray[np.float32]]:
        """Pulls several tables in one round trip. Give each one's keys, or None if dense."""
        requests, shapes = self._route(wanted)
        return _named(self._session.pull(requests), shapes)

    def start_pull(
        self, wanted: Mapping[str, ArrayLike | None], *, next_step: bool = False
    ) -> "PendingPull":
        """Starts a `pull_many`, and returns at once. The keys' arrays may be reused at once.

        With `next_step`, the result is the one that a pull will have after this rank's next `push`.
        The rows travel while the ranks compute, and only those that the step changes are sent again.
        Up to 32 pulls may be unanswered and not dropped.
        """
        (requests, shapes), session = self._route(wanted), self._session
        pull = session.call(session.native.start_pull, requests, next_step)
        return PendingPull(session, pull, shapes)

    def push(
        self, gradients: Mapping[str, Values], *, state: bytes | Callable[[], bytes] = b""
    ) -> None:
        """Ends this rank's step. The pservers apply the mean of all ranks' gradients.

        Args:
            gradients: An array for a dense table, and `(keys, rows)` for a sparse one, in the
                shapes of a pull. A repeated key's rows are added. Tables may be left out, and the
                arrays reused at once. A value that is not finite ends the job.
            state: Whatever this rank needs to take the next step, for `state` after a restart. A
                function is called only if the step may make a checkpoint.
        """
        numbered = ((self._number(name), values) for name, values in gradients.items())
        prepared = {number: self._session.gradient(number, values) for number, values in numbered}
        self._session.push(prepared, _as_function(state))

    def rows(self, table: str) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float32]]]:
        """A sparse table's stored keys and rows, in rising order of keys, up to 16 MiB at a time."""
        return self._session.rows(self._number(table))

    def finish(self, *, state: bytes | Callable[[], bytes] = b"") -> None:
        """Waits until every rank has called it, and the last weights are on every pserver's disk.

        Ranks may have taken different numbers of steps. The tables can still be read afterwards.
        """
        self._session.finish(_as_function(state))

    def _route(
        self, wanted: Mapping[str, ArrayLike | None]
    ) -> tuple[list[tuple[int, _native.Keys | None]], _Shapes]:
        """What to pull, and the shape of each result."""
        if not isinstance(wanted, Mapping):
            raise UsageError(
                "give a dict from each table's name to its keys, or to None if it is dense, as in "
                f'{{"items": keys, "bias": None}}, not a {type(wanted).__name__}'
            )
        shapes: _Shapes = {}
        requests: list[tuple[int, _native.Keys | None]] = []
        for name, given in wanted.items():
            number = self._number(name)
            table = self._session.tables[number]
            if isinstance(table, Dense) and given is None:
                requests.append((number, None))
                shapes[name] = table.shape
            elif isinstance(table, Sparse) and given is not None:
                keys = as_keys(given)
                requests.append((number, self._session.native.route(keys.reshape(-1))))
                shapes[name] = (*keys.shape, table.width)
            else:
                problem = "sparse, and needs keys" if given is None else "dense, and takes no keys"
                raise UsageError(f'table "{name}" is {problem}')
        return requests, shapes

    def _number(self, table: str) -> int:
        if table not in self._numbers:
            raise UsageError(f"the job has no table {table!r}; it has {list(self._numbers)}")
        return self._numbers[table]


class PendingPull:
    """A pull that `Client.start_pull` has started. Dropping it gives the pull up."""

    def __init__(self, session: Session, pull: _native.PendingPull, shapes: _Shapes) -> None:
        self._session, self._pull, self._shapes = session, pull, shapes

    def wait(self) -> dict[str, NDArray[np.float32]]:
        """Returns what `pull_many` does. Call it once, in the step that the pull was started for."""
        session = self._session
        if not session.native.can_wait(self._pull):
            if session.is_finished:
                raise UsageError(
                    "this pull was started before finish(), or for a step after it, or has been "
                    "waited for; wait once, before finish(), or start a new pull"
                )
            raise UsageError(
                "this pull is not one of the present step, or has been waited for; wait once, before "
                "the next push, or after it for a pull with next_step=True, and not after a Restart"
            )
        return _named(session.call(session.native.wait, self._pull), self._shapes)


def _named(pulled: list[NDArray[np.float32]], shapes: _Shapes) -> dict[str, NDArray[np.float32]]:
    return {name: values.reshape(shapes[name]) for name, values in zip(shapes, pulled, strict=True)}


def _as_function(state: bytes | Callable[[], bytes]) -> Callable[[], bytes]:
    if callable(state):
        return lambda: _checked(state())
    checked = _checked(state)
    return lambda: checked


def _checked(state: object) -> bytes:
    if not isinstance(state, bytes):
        raise UsageError(f"a state must be bytes, not {type(state).__name__}")
    return state
