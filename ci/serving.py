"""The checks of ci/serving. The one argument is the `outrigger` binary."""

import asyncio
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from kserve import InferenceRESTClient, RESTConfig

ROOT = Path(__file__).resolve().parents[1]
# 50,000 rows of this width take 195 MiB, which is more than `serve` holds in memory.
LARGE_MODEL = """
layer = [
    { name = "ids", kind = "embedding", input = "categories", width = 1024 },
    { name = "score", kind = "dense", input = "ids", width = "logits" },
]
loss = { kind = "cross_entropy", input = "score" }
optimizer = { kind = "sgd", rate = 0.1 }
training = { num_passes = 1, batch_size = 256 }
"""
LARGE_ROWS = 50_000
MAX_RESIDENT_MIB = 64


def outrigger(arguments: str) -> str:
    command = [sys.argv[1], *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def bearer(purpose: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {outrigger(f'token --{purpose}').strip()}"}


@contextmanager
def serving(model: str) -> Iterator[tuple[str, int]]:
    """Yields a server's URL and process id, and afterwards checks that it stops cleanly."""
    command = [sys.argv[1], "serve", "--model", model, "--port", "0", "--threads", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            urls = (re.search(r"serving at (http://[^/]+)", line) for line in server.stderr)
            yield next(url[1] for url in urls if url), server.pid
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()


def typed(name: str, text: str) -> int | str | None:
    """A field of clicks.py's file as a program would send it."""
    if not text:
        return None
    return int(text) if name.startswith("I") else text


async def assert_refused(call: Any, status: int, words: str) -> None:
    try:
        await call
    except httpx.HTTPStatusError as error:
        assert error.response.status_code == status and words in str(error), error
    else:
        raise AssertionError(f"no error said {words}")


async def call_with_kserve(
    url: str, token: dict[str, str], records: list[dict[str, Any]], scores: list[float]
) -> None:
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        assert await client.is_server_live(url)
        assert await client.is_model_ready(url, "model")
        for size in (1, 3, 100, 1000):
            for first in range(0, len(records), size):
                request = {"instances": records[first : first + size]}
                answer = await client.infer(url, request, "model", headers=token)
                assert answer == {"predictions": scores[first : first + size], "step": None}
        wrong = {"instances": [records[0], records[1] | {"I3": "many"}]}
        await assert_refused(client.infer(url, wrong, "model"), 401, "bearer token")
        call = client.infer(url, wrong, "model", headers=token)
        await assert_refused(call, 400, 'instances[1]: column "i3" holds numbers')


def check_kserve_client() -> None:
    for name, rows, seed in [("train.csv", 20_000, 1), ("new.csv", 1000, 2)]:
        writer = [sys.executable, "-B", str(ROOT / "bench/peers/clicks.py")]
        subprocess.run([*writer, name, f"--rows={rows}", f"--seed={seed}"], check=True)
    Path("ctr.toml").write_text((ROOT / "examples/ctr.toml").read_text())
    outrigger("train --config ctr.toml --train_data train.csv --save_dir clicks")
    scores = json.loads(outrigger("predict --model clicks --data new.csv --json"))["scores"]
    rows_of_text = csv.DictReader(Path("new.csv").read_text().splitlines())
    records = [{name: typed(name, text) for name, text in row.items()} for row in rows_of_text]
    token = bearer("serve")

    with serving("clicks") as (url, _):
        asyncio.run(call_with_kserve(url, token, records, scores))
        metrics = httpx.get(f"{url}/metrics", headers=bearer("metrics")).text
        assert "\noutrigger_serve_records_total 4000\n" in metrics, metrics
        subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)


def check_table_on_disk() -> None:
    rows = "".join(f"u{row},{row % 2}\n" for row in range(LARGE_ROWS))
    Path("users.csv").write_text(f"user,label\n{rows}")
    Path("large.toml").write_text(LARGE_MODEL)
    outrigger("train --config large.toml --train_data users.csv --save_dir large")
    scores = json.loads(outrigger("predict --model large --data users.csv --json"))["scores"]
    model, token = Path("large/model.safetensors"), bearer("serve")

    with serving("large") as (url, process), httpx.Client(base_url=url, headers=token) as client:

        def ask(users: range) -> Any:
            records = [{"user": f"u{user}"} for user in users]
            return client.post("/v1/models/model:predict", json={"instances": records})

        for first in range(0, LARGE_ROWS, 1000):
            answer = ask(range(first, first + 1000)).json()
            assert answer["predictions"] == scores[first : first + 1000]
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
        assert peak and int(peak[1]) >> 10 < MAX_RESIDENT_MIB, peak
        print(
            f"A model of {model.stat().st_size >> 20} MiB was served in {int(peak[1]) >> 10} MiB."
        )

        # Another file in the model's place changes nothing. A write to the open file is noticed.
        opened = model.rename("large/old.safetensors")
        model.write_text("another model")
        assert ask(range(5)).json()["predictions"] == scores[:5]
        with opened.open("r+b") as file:
            file.seek(100 << 20)
            file.write(bytes(4096))
        refusal = ask(range(5))
        assert refusal.status_code == 500 and "has been written to" in refusal.text, refusal.text
        assert client.get("/v1/models/model").status_code == 503


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["OUTRIGGER_TOKEN"] = outrigger("token").strip()
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
        check_kserve_client()
        check_table_on_disk()
    print("serving: passed")


if __name__ == "__main__":
    main()
