"""What a rank gives the shards to keep with a checkpoint."""

import struct

from outrigger._errors import FatalError, UsageError
from outrigger._folder import Folder

# A tag, whether a file's name follows in place of the state, and the steps after which this rank
# ran out of batches, or -1.
_HEAD = struct.Struct("<4s?q")
_TAG = b"OPy1"
# The shards keep 64 MiB for each rank.
_MOST_BYTES = (64 << 20) - _HEAD.size


def check_room(state: bytes, folder: Folder | None) -> None:
    if len(state) > _MOST_BYTES and not folder:
        raise UsageError(
            f"a state of {len(state)} bytes is over the 64 MiB that the pservers keep for a rank; "
            "give a save_dir to hold it"
        )


def pack(state: bytes, ran_out_at: int | None, step: int, folder: Folder | None) -> bytes:
    check_room(state, folder)
    is_in_file = len(state) > _MOST_BYTES
    body = folder.store_state(step, state).encode() if folder and is_in_file else state
    return _HEAD.pack(_TAG, is_in_file, -1 if ran_out_at is None else ran_out_at) + body


def unpack(packed: bytes, folder: Folder | None) -> tuple[bytes, int | None]:
    if len(packed) < _HEAD.size or not packed.startswith(_TAG):
        raise FatalError(
            "this rank's state was saved by another program or a later release; run that one"
        )
    _, is_in_file, ran_out_at = _HEAD.unpack_from(packed)
    state = packed[_HEAD.size :]
    if is_in_file:
        if not folder:
            raise UsageError("this rank's state lies in its save_dir; give the earlier one")
        state = folder.load_state(state.decode(errors="replace"))
    return state, None if ran_out_at < 0 else ran_out_at
