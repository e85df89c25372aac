"""Writes a table's rows to a safetensors file and maps them from it, in bounded memory.

The file has the tensors `rows` (float32) and `keys` (int64, in rising order as unsigned numbers).
Its metadata has the format's number, the initializer of all other rows, and a CRC-32 of the rest.
The `safetensors` package can neither write nor map a tensor piece by piece, so it is not used.
"""

import json
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from outrigger._errors import UsageError
from outrigger._tables import Init, Normal, Uniform
from outrigger.torch._rows import Initializer, Rows

_FORMAT = "1"
_LENGTH = struct.Struct("<Q")
# The header is padded to this size, so that it can be written after the rows.
_DATA_START = 1024
_CHUNK_BYTES = 16 << 20


def encode(initializer: Initializer) -> list[int]:
    """An initializer as three signed 64-bit numbers: its kind, its parameter's bits and its seed."""
    match initializer.init:
        case Normal(parameter):
            kind = 2
        case Uniform(parameter):
            kind = 1
        case parameter:
            kind = 0
    return list(struct.unpack("<3q", struct.pack("<qdQ", kind, parameter, initializer.seed)))


def decode(numbers: list[int]) -> Initializer:
    """Reverses `encode`. Raises a `ValueError` for numbers that it cannot have made."""
    if len(numbers) != 3 or numbers[0] not in range(3):
        raise ValueError("its initializer is unknown")
    kind, parameter, seed = struct.unpack("<qdQ", struct.pack("<3q", *numbers))
    inits: list[Init] = [parameter, Uniform(parameter), Normal(parameter)]
    return Initializer(inits[kind], seed)


def write(path: Path, pages: Iterable[Rows], width: int, initializer: Initializer) -> None:
    """Replaces the file at `path`, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as folder:
        draft = Path(folder, "draft")
        with draft.open("w+b") as file, tempfile.TemporaryFile(dir=folder) as keys:
            file.seek(_DATA_START)
            count = 0
            for page in pages:
                file.write(page.values.tobytes())
                keys.write(page.keys.tobytes())
                count += len(page)
            header = _header(count, width, initializer)
            file.write(bytes(header["padding"]["shape"][0]))
            keys.seek(0)
            shutil.copyfileobj(keys, file, _CHUNK_BYTES)

            header["__metadata__"]["crc32"] = _checksum(header, file)
            file.seek(0)
            file.write(_LENGTH.pack(_DATA_START - _LENGTH.size))
            file.write(json.dumps(header).encode().ljust(_DATA_START - _LENGTH.size))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: Path) -> tuple[Rows, Initializer]:
    """Checks the whole file, and then maps its rows."""
    with path.open("rb") as file:
        try:
            header = json.loads(file.read(_DATA_START)[_LENGTH.size :])
            metadata = header["__metadata__"]
            version, checksum = metadata["outrigger_rows"], metadata.pop("crc32")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UsageError(f"{path} is no file that save_rows wrote; check the path") from None
        if version != _FORMAT:
            raise UsageError(f"{path} has format {version}, which a later release wrote")
        if checksum != _checksum(header, file):
            raise UsageError(f"{path} is damaged or cut short; restore it from a copy")
        count, width = header["rows"]["shape"]
        initializer = decode(json.loads(metadata["initializer"]))
        if not count:
            return Rows.empty(width), initializer
        keys_start = _DATA_START + header["keys"]["data_offsets"][0]
        keys = np.memmap(file, np.uint64, "r", keys_start, (count,))
        values = np.memmap(file, np.float32, "r", _DATA_START, (count, width))
    return Rows(np.asarray(keys), np.asarray(values), path.absolute()), initializer


def _header(count: int, width: int, initializer: Initializer) -> dict[str, Any]:
    rows_end = 4 * width * count
    keys_start = rows_end + -rows_end % 8
    keys_end = keys_start + 8 * count
    return {
        "__metadata__": {"outrigger_rows": _FORMAT, "initializer": str(encode(initializer))},
        "rows": {"dtype": "F32", "shape": [count, width], "data_offsets": [0, rows_end]},
        # This aligns the keys. The format allows no gap between tensors.
        "padding": {
            "dtype": "U8",
            "shape": [keys_start - rows_end],
            "data_offsets": [rows_end, keys_start],
        },
        "keys": {"dtype": "I64", "shape": [count], "data_offsets": [keys_start, keys_end]},
    }


def _checksum(header: dict[str, Any], file: IO[bytes]) -> str:
    """The CRC-32 of a header that has no checksum yet, and of the file's data."""
    crc = zlib.crc32(json.dumps(header).encode())
    file.seek(_DATA_START)
    while chunk := file.read(_CHUNK_BYTES):
        crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"
