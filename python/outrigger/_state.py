"""Packs a rank's state for the shards, which keep it with each checkpoint.

A state that is too large for the shards goes into the rank's folder, and they keep its file's name.
"""

import hashlib
import struct

from outrigger._errors import FatalError, UsageError
from outrigger._native import RankFolder

# A tag, whether a file's name follows in place of the state, and the number of steps after which
# this rank ran out of batches, or -1.
_HEAD = struct.Struct("<4s?q")
_TAG = b"OPy1"
# The shards keep 64 MiB for each rank.
_MAX_INLINE_BYTES = (64 << 20) - _HEAD.size


def check_size(state: bytes, folder: RankFolder | None) -> None:
    """Refuses a state that needs a file, if the rank has no folder for one."""
    if len(state) > _MAX_INLINE_BYTES and not folder:
        raise UsageError(
            f"a state of {len(state)} bytes is over the 64 MiB that the pservers keep for a rank; "
            "give a save_dir to hold it"
        )


def pack(state: bytes, finished_at: int | None, step: int, folder: RankFolder | None) -> bytes:
    check_size(state, folder)
    is_in_file = len(state) > _MAX_INLINE_BYTES
    body = state
    if folder and is_in_file:
        body = folder.write_state(step, _checksum(state), state).encode()
    return _HEAD.pack(_TAG, is_in_file, -1 if finished_at is None else finished_at) + body


def unpack(packed: bytes, folder: RankFolder | None) -> tuple[bytes, int | None]:
    """Returns the `state` and the `finished_at` that were given to `pack`."""
    if len(packed) < _HEAD.size or not packed.startswith(_TAG):
        raise FatalError(
            "this rank's state was saved by another program or a later release; run that one"
        )
    _, is_in_file, finished_at = _HEAD.unpack_from(packed)
    state = packed[_HEAD.size :]
    if is_in_file:
        if not folder:
            raise UsageError("this rank's state lies in its save_dir; give the earlier one")
        state = _read_file(folder, state.decode(errors="replace"))
    return state, None if finished_at < 0 else finished_at


def _read_file(folder: RankFolder, name: str) -> bytes:
    """Reads a state from the file `name`, which ends in the state's checksum."""
    state = folder.read_state(name)
    if state is None or not name.endswith(_checksum(state)):
        raise FatalError(
            f"this rank's state in {folder.path / name} is "
            f"{'missing' if state is None else 'damaged'}; restore it, or check save_dir"
        )
    return state


def _checksum(state: bytes) -> str:
    return hashlib.sha256(state).hexdigest()[:32]
