"""Where the GPU checks run: which libraries a process finds there, and the trainer's unit tests."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, TIMEOUT_SECONDS, Failed, check


def installed_wheels() -> list[Path]:
    """The folders of PyTorch's NVIDIA wheels, so that both sides of a comparison use them."""
    package = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (package and package.submodule_search_locations) or []]


def gpu_names() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.splitlines() if answer.returncode == 0 else []


class Host:
    """The machine that the GPU checks run on: a real GPU, or the stand-in library."""

    def __init__(
        self, tests: Path, stand_in: Path | None, wheels: Sequence[Path], scratch: Path
    ) -> None:
        self.tests, self.scratch, self.has_gpu = tests, scratch, stand_in is None
        self.libraries = {
            name: found
            for name in ("nvrtc", "cublas", "cudnn")
            for folder in wheels
            for found in sorted(folder.glob(f"*/lib/lib{name}.so.*"))
        }
        if stand_in:
            self.libraries |= dict.fromkeys(("cuda", "cublas", "cudnn"), stand_in)
            self.name, has_two = "a stand-in, which is no GPU", True
        else:
            names, visible = gpu_names(), os.environ.get("CUDA_VISIBLE_DEVICES", ",")
            self.name = names[0] if names else "a host where nvidia-smi shows no GPU"
            has_two = len(names) > 1 and "," in visible
        # A value for --gpu_id that lists three GPUs, two of them different if the host has two.
        self.several = f"0,{int(has_two)},0"

    def variables(self, without: str | None = None) -> dict[str, str]:
        """The environment in which a process finds the chosen libraries, except `without`.

        `libcublas.so` is sought before `libcublas.so.13`, and wheels have no such name. Without
        a link, a toolkit's copy would be found, and mixed with the wheel's other libraries.
        """
        links = Path(tempfile.mkdtemp(dir=self.scratch))
        chosen = {name: path for name, path in self.libraries.items() if name != without}
        for name, path in chosen.items():
            (links / f"lib{name}.so").symlink_to(path)
        folders = [links, *dict.fromkeys(path.parent for path in chosen.values())]
        search = [*map(str, folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        kept = {
            name: value for name, value in os.environ.items() if re.match("CUDA|CUDNN|CUBLAS", name)
        }
        return {**kept, "LD_LIBRARY_PATH": ":".join(search)}

    def test(self, *selection: str) -> str:
        """Runs the selected unit tests that need CUDA, and returns what they printed."""
        command = [str(self.tests), "--ignored", "--nocapture", "--test-threads=1", *selection]
        run = subprocess.run(
            command,
            cwd=ROOT,
            env=self.variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        if run.returncode != 0:
            raise Failed(f"the tests exited with status {run.returncode}:\n{run.stdout}")
        names = re.findall(r"^test cuda::tests::(\S+)", run.stdout, re.MULTILINE)
        check(f"{len(names)} test(s): {', '.join(names)}", names)
        for figure in re.findall("figure: (.*)", run.stdout):
            print(f"ok: {figure}")
        return run.stdout
