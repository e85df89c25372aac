"""Where the GPU checks run: which libraries a process finds there, and the trainer's unit tests."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import ROOT, Failed, check

CUDNN_PARTS = (
    "graph",
    "ops",
    "cnn",
    "heuristic",
    "engines_precompiled",
    "engines_runtime_compiled",
)


def installed_wheels() -> list[Path]:
    """The folders of PyTorch's NVIDIA wheels, so that both sides of a comparison use them."""
    package = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (package and package.submodule_search_locations) or []]


def has_two_gpus() -> bool:
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    count = len(re.findall("^GPU ", listed.stdout, re.MULTILINE))
    return count > 1 and "," in os.environ.get("CUDA_VISIBLE_DEVICES", ",")


class Host:
    """The machine that the GPU checks run on: a real GPU, or the stand-in library."""

    def __init__(
        self, tests: Path, stand_in: Path | None, wheels: Sequence[Path], scratch: Path
    ) -> None:
        self.tests, self.scratch, self.has_gpu = tests, scratch, stand_in is None
        self.libraries = {
            found.name: found
            for name in ("nvrtc", "cublas", "cudnn")
            for folder in wheels
            for found in folder.glob(f"*/lib/lib{name}*.so.*")
        }
        # The major version of CUDA that the wheels are for.
        self.cuda = 12 if "libnvrtc.so.12" in self.libraries else 13
        self.cudnn_files = ["libcudnn.so.9", *(f"libcudnn_{part}.so.9" for part in CUDNN_PARTS)]
        self.inherited = {
            name: value
            for name, value in os.environ.items()
            if re.match("CUDA|CUDNN|CUBLAS|STAND_IN", name)
        }
        if stand_in:
            files = ["libcuda.so.1", f"libcublas.so.{self.cuda}", f"libcublasLt.so.{self.cuda}"]
            self.libraries |= dict.fromkeys([*files, *self.cudnn_files], stand_in.resolve())
            versions = ("STAND_IN_DRIVER", "STAND_IN_CUDNN_CUDA")
            self.inherited |= dict.fromkeys(versions, str(self.cuda))
        self.has_two = not self.has_gpu or has_two_gpus()
        # A value for --gpu_id that lists three GPUs, two of them different if the host has two.
        self.several = f"0,{int(self.has_two)},0"

    def variables(self, without: str = "", extra: Mapping[str, Path] = {}) -> dict[str, str]:
        """The environment in which a process finds the libraries, except the file `without`."""
        links = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, path in {**self.libraries, **extra}.items():
            if name != without:
                (links / name).symlink_to(path)
        search = [str(links), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        return {**self.inherited, "LD_LIBRARY_PATH": ":".join(search)}

    def has_another(self, file: str) -> bool:
        """Whether a process finds the library `file` even without ours."""
        command = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", file]
        variables = self.variables(without=file)
        return not subprocess.run(
            command, env=variables, capture_output=True, check=False
        ).returncode

    def output_of(self, log: str, command: Sequence[object], variables: Mapping[str, str]) -> str:
        """Runs a program that must succeed. Its output goes to a log while it runs."""
        path = self.scratch / f"{log}.log"
        with path.open("w") as output:
            words = [str(word) for word in command]
            run = subprocess.run(
                words, cwd=ROOT, env=variables, stdout=output, stderr=output, check=False
            )
        if run.returncode != 0:
            raise Failed(f"{log} exited with status {run.returncode}:\n{path.read_text()[-4000:]}")
        return path.read_text()

    def test(self, *selection: str) -> str:
        """Runs the selected unit tests that need CUDA, and returns what they printed."""
        command = [self.tests, "--ignored", "--nocapture", "--test-threads=1", *selection]
        printed = self.output_of("trainer-tests", command, self.variables())
        names = re.findall(r"^test cuda::tests::(\S+)", printed, re.MULTILINE)
        check(f"{len(names)} test(s): {', '.join(names)}", names)
        for figure in re.findall("figure: (.*)", printed):
            print(f"ok: {figure}")
        return printed

    def python(self, log: str, *arguments: object) -> str:
        """Runs Python, whose PyTorch finds its own libraries, and returns its last line."""
        printed = self.output_of(log, [sys.executable, "-Bu", *arguments], os.environ)
        return printed.rstrip().rpartition("\n")[2]
