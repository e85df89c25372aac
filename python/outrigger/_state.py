"""Packs a rank's state for the shards, which keep it with each checkpoint."""

import dataclasses
import hashlib
import struct

from outrigger._errors import FatalError, UsageError
from outrigger._native import RankFolder

# A tag, whether a file's name follows in place of the state, the rank's steps, and whether it has
# run out of batches. Only format 1 used such files, for states of over 64 MiB.
_HEAD = struct.Struct("<4s?q?")
_TAG = b"OPy2"
# Format 1 has no last flag. Its steps are -1 unless the rank has run out of batches.
_HEAD_1 = struct.Struct("<4s?q")
_TAG_1 = b"OPy1"


@dataclasses.dataclass(frozen=True)
class RankState:
    """What a checkpoint holds for one rank."""

    state: bytes
    steps: int
    is_done: bool
    """Whether the rank has run out of batches, and only waits for the others."""


def pack(rank: RankState) -> bytes:
    return _HEAD.pack(_TAG, False, rank.steps, rank.is_done) + rank.state


def unpack(packed: bytes, folder: RankFolder | None, updates: int) -> RankState:
    """Reverses `pack`. `updates` counts the job's steps after its loads, for format 1."""
    if packed.startswith(_TAG) and len(packed) >= _HEAD.size:
        _, has_file, steps, is_done = _HEAD.unpack_from(packed)
        state = packed[_HEAD.size :]
    elif packed.startswith(_TAG_1) and len(packed) >= _HEAD_1.size:
        _, has_file, steps = _HEAD_1.unpack_from(packed)
        state, is_done, steps = packed[_HEAD_1.size :], steps >= 0, updates if steps < 0 else steps
    else:
        raise FatalError(
            "this rank's state was saved by another program or a later release; run that one"
        )
    if has_file:
        if not folder:
            raise UsageError("this rank's state lies in its save_dir; give the earlier one")
        state = _read_file(folder, state.decode(errors="replace"))
    return RankState(state, steps, is_done)


def _read_file(folder: RankFolder, name: str) -> bytes:
    """Reads the state file `name`, which ends in its checksum."""
    state = folder.read_state(name)
    if state is None or not name.endswith(hashlib.sha256(state).hexdigest()[:32]):
        problem = "missing" if state is None else "damaged"
        raise FatalError(
            f"this rank's state in {folder.path / name} is {problem}; restore it, or check save_dir"
        )
    return state
