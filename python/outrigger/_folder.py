"""A rank's own files, under `save_dir`. Each appears whole or not at all."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from outrigger._errors import FatalError, TransientError

_RUN = "run"
_STATE = re.compile(r"state-([0-9]+)-([0-9a-f]{32})")
# A shard keeps three checkpoints, and a fourth may be on its way.
KEPT_CHECKPOINTS = 4


class Folder:
    def __init__(self, save_dir: Path, rank: int) -> None:
        self._path = save_dir / f"trainer-{rank}"

    def earlier_run(self) -> int | None:
        """The run that this rank was part of, so that lost checkpoints never pass for a new job."""
        content = self._read(_RUN)
        if content is not None and not re.fullmatch(rb"[0-9a-f]{16}\n", content):
            raise FatalError(f"{self._path / _RUN} is damaged; remove it and start again")
        return None if content is None else int(content, 16)

    def note_run(self, run: int) -> None:
        self._write(_RUN, f"{run:016x}\n".encode())

    def store_state(self, step: int, state: bytes) -> str:
        """Gives the file's name, which holds its checksum. Old states are removed."""
        name = f"state-{step}-{_digest(state)}"
        self._write(name, state)
        with _disk("clear", self._path):
            found = (_STATE.fullmatch(path.name) for path in self._path.iterdir())
            steps = {match[0]: int(match[1]) for match in found if match}
            kept = sorted({it for it in steps.values() if it <= step})[-KEPT_CHECKPOINTS:]
            for old in (old for old, its_step in steps.items() if its_step < kept[0]):
                (self._path / old).unlink(missing_ok=True)
        return name

    def load_state(self, name: str) -> bytes:
        match = _STATE.fullmatch(name)
        state = self._read(name) if match else None
        if not match or state is None or _digest(state) != match[2]:
            raise FatalError(
                f"this rank's state in {self._path / name} is "
                f"{'missing' if state is None else 'damaged'}; restore it, or check save_dir"
            )
        return state

    def _read(self, name: str) -> bytes | None:
        with _disk("read", self._path / name), contextlib.suppress(FileNotFoundError):
            return (self._path / name).read_bytes()
        return None

    def _write(self, name: str, content: bytes) -> None:
        draft = self._path / "draft"
        with _disk("write", self._path / name):
            new_folders = [it for it in (self._path, *self._path.parents) if not it.exists()]
            self._path.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            draft.rename(self._path / name)
            for folder in (self._path, *(it.parent for it in new_folders)):
                _sync(folder)


@contextlib.contextmanager
def _disk(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise TransientError(
            f'cannot {action} "{path}": {cause.strerror}; check the disk\'s space and permissions'
        ) from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
