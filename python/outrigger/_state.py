"""Packs a rank's state for the shards, which keep it with each checkpoint.

A state that is too large for the shards goes into the rank's folder, and they keep its file's name.
"""

import dataclasses
import hashlib
import struct

from outrigger._errors import FatalError, UsageError
from outrigger._native import RankFolder, warn

# A tag, whether a file's name follows in place of the state, the rank's steps, and whether it has
# run out of batches.
_HEAD = struct.Struct("<4s?q?")
_TAG = b"OPy2"
# Format 1 has no last flag. Its steps are -1 unless the rank has run out of batches.
_HEAD_1 = struct.Struct("<4s?q")
_TAG_1 = b"OPy1"
# The shards keep 64 MiB for each rank.
_MAX_INLINE_BYTES = (64 << 20) - _HEAD.size


@dataclasses.dataclass(frozen=True)
class RankState:
    """What a checkpoint holds for one rank."""

    state: bytes
    steps: int
    is_done: bool
    """Whether the rank has run out of batches, and only waits for the others."""


def check_size(state: bytes, folder: RankFolder | None) -> None:
    """Refuses a state that needs a file, if the rank has no folder for one."""
    if len(state) > _MAX_INLINE_BYTES and not folder:
        raise UsageError(
            f"a state of {len(state)} bytes is over the 64 MiB that the pservers keep for a rank; "
            "give a save_dir to hold it"
        )


def pack(rank: RankState, version: int, folder: RankFolder | None) -> bytes:
    check_size(rank.state, folder)
    has_file = len(rank.state) > _MAX_INLINE_BYTES
    body = rank.state
    if folder and has_file:
        body = folder.write_state(version, _checksum(body), body).encode()
    return _HEAD.pack(_TAG, has_file, rank.steps, rank.is_done) + body


def is_in_file(packed: bytes) -> bool:
    """Whether `pack` has put the state into the rank's folder."""
    return bool(packed) and bool(_HEAD.unpack_from(packed)[1])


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
    """Reads the state `name`, which ends in its checksum. Either of its two files will do."""
    state, flawed = None, []
    for file in folder.state_files(name):
        content = folder.read_state(file)
        if content is not None and name.endswith(_checksum(content)):
            state = content
        else:
            flawed.append(f"{folder.path / file} is {'missing' if content is None else 'damaged'}")
    if state is None:
        raise FatalError(
            f"this rank's state in {', and '.join(flawed)}; restore one, or check save_dir"
        )
    if flawed:
        warn(f"{flawed[0]}; writing it again from the other file of that state")
        folder.write_state(int(name.split("-")[1]), _checksum(state), state)
    return state


def _checksum(state: bytes) -> str:
    return hashlib.sha256(state).hexdigest()[:32]
