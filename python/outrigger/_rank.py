"""The base class of the NumPy client and the PyTorch optimizer."""

from types import TracebackType
from typing import Self

from outrigger._session import Session, Stats


class RankBase:
    """One rank of a job: its number, its step count, and how it leaves the job."""

    _session: Session

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._session.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._session.world_size

    @property
    def steps(self) -> int:
        """The number of steps that this rank has taken. After a restart, go on from this step."""
        return self._session.steps

    def stats(self) -> Stats:
        """Counts of the faults that this process has recovered from."""
        return self._session.stats()

    def close(self) -> None:
        """Hangs up. The pservers of a finished job exit once every rank has.

        The end of a `with` block or of the script does the same, unless an exception caused it:
        then the pservers wait for a restart.
        """
        self._leave(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave(error)

    def _leave(self, exception: BaseException | None) -> None:
        self._session.close(has_failed=exception is not None)
