"""Serves model.onnx of the working folder with ONNX Runtime, on the port in its first argument.

This is the peer of `outrigger serve`, tuned as far as Python goes: bare ASGI on uvloop and
httptools, orjson, and no loop over the values in Python. It checks the bearer token, but has no
metrics and no limits. It takes only categories that are their own spelling by docs/onnx.md.
"""

import hmac
import json
import os
import sys
from collections.abc import Awaitable, Callable
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import onnxruntime
import orjson
import uvicorn
from xxhash import xxh3_64_intdigest

Message = dict[str, Any]

AUTHORIZATION = f"Bearer {os.environ['SERVE_TOKEN']}".encode()
# The only words of ASCII letters and digits that are spelt otherwise before they are hashed.
RESPELT = frozenset(["TRUE", "True", "FALSE", "False", "NaN", "nan", "NAN"])

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("model.onnx", options)
columns = json.loads(session.get_modelmeta().custom_metadata_map["outrigger"])
# The model has the names in lower case, and clicks.py writes them in upper case.
numbers_of, words_of = (
    itemgetter(*(column["name"].upper() for column in columns[kind]))
    for kind in ("numbers", "keys")
)


def predict(body: bytes) -> bytes:
    records = orjson.loads(body)["instances"]
    words = list(chain.from_iterable(map(words_of, records)))
    spellings = list(map(str.encode, words))
    if not b"".join(spellings).isalnum() or not RESPELT.isdisjoint(words):
        raise ValueError("a category is not in its plain spelling")
    keys = np.fromiter(map(xxh3_64_intdigest, spellings), np.uint64, len(spellings))
    inputs = {
        # NumPy turns None into NaN, which is a missing value.
        "numbers": np.array(list(map(numbers_of, records)), np.float64),
        "keys": keys.view(np.int64).reshape(len(records), -1),
    }
    answer = {"predictions": session.run(None, inputs)[0]}
    return bytes(orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY))


async def application(
    scope: Message,
    receive: Callable[[], Awaitable[Message]],
    send: Callable[[Message], Awaitable[None]],
) -> None:
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    if parts[-1]["type"] == "http.disconnect":
        return
    if hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), AUTHORIZATION):
        status, body = 200, predict(b"".join(part["body"] for part in parts))
    else:
        status, body = 401, b"{}"
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    uvicorn.run(
        application,
        port=int(sys.argv[1]),
        loop="uvloop",
        http="httptools",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
