"""Writes and reads safetensors files whose tensors are all F32."""

import json
import struct
from pathlib import Path

import torch

Tensors = dict[str, torch.Tensor]


def write_tensors(path: Path, tensors: Tensors) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    values = (tensor.numpy().tobytes() for tensor in tensors.values())
    path.write_bytes(b"".join([struct.pack("<Q", len(header)), header, *values]))


def read_tensors(path: Path) -> Tensors:
    content = bytearray(path.read_bytes())
    (size,) = struct.unpack_from("<Q", content)
    entries = json.loads(content[8 : 8 + size])
    del entries["__metadata__"]
    data = torch.frombuffer(content, dtype=torch.uint8, offset=8 + size)
    return {
        name: data[slice(*entry["data_offsets"])].view(torch.float32).reshape(entry["shape"])
        for name, entry in entries.items()
    }
