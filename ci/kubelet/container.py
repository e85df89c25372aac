"""A pod's one container, as a process in a sandbox."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import podspec
from api import Api, Object

# Kubernetes keeps this much of a failed container's log as its message.
MESSAGE_BYTES = 2048


class Container:
    def __init__(self, api: Api, pod: Object, address: str, image: list[str], folder: Path) -> None:
        """Starts the container. `image` lists the mounts that stand in for its image."""
        spec = pod["spec"]
        self.spec: Object = spec["containers"][0]
        self._variables = podspec.environment(api, pod)
        self._user: int = spec["securityContext"]["runAsUser"]
        self._log = folder / f"job-{pod['metadata']['name']}.log"
        self._kill_at: float | None = None
        scratch = folder / "pods" / pod["metadata"]["name"]
        self._pid_file = scratch / "pid"
        mounts = podspec.mounts(api, pod, scratch)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child"]
                + [str(Path(__file__).with_name("sandbox")), str(scratch)]
                + [f"/proc/{os.getpid()}/ns/net", address, spec["hostname"]]
                + [f"{self._user}:{spec['securityContext']['runAsGroup']}"]
                + [self.spec.get("workingDir", "/"), *image, *mounts, "--"]
                + podspec.command(pod, self._variables),
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def exit_code(self) -> int | None:
        """Gives `None` while the container runs, and kills a container whose grace is over."""
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self._process.kill()
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def stop(self, grace_seconds: int) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace_seconds
            if (pid := self._pid()) is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)

    def passes(self, probe: Object) -> bool:
        """Runs an `exec` probe inside the container."""
        if (pid := self._pid()) is None:
            return False
        user = str(self._user)
        result = subprocess.run(
            ["timeout", "--signal=KILL", str(probe["timeoutSeconds"])]
            + ["nsenter", f"--target={pid}", "--net", "--mount", "--root"]
            + [f"--setuid={user}", f"--setgid={user}", *probe["exec"]["command"]],
            env=self._variables,
            capture_output=True,
            check=False,
        )
        return result.returncode == 0

    def failure_message(self) -> str:
        if self.spec["terminationMessagePolicy"] != "FallbackToLogsOnError":
            return ""
        return self._log.read_bytes()[-MESSAGE_BYTES:].decode(errors="replace")

    def _pid(self) -> int | None:
        """The id of the container's own process, once the sandbox has written it."""
        try:
            return int(self._pid_file.read_text())
        except (OSError, ValueError):
            return None
