"""Takes one pod from its start to its end, and reports its status."""

import time

from api import Api, Object
from container import Container


def path_of(pod: Object) -> str:
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


class Prober:
    """Runs a container's startup probe until it passes, and its liveness probe from then on."""

    def __init__(self, container: Container) -> None:
        self.has_started = False
        self._container = container
        self._failures = 0
        self._due = 0.0

    def poll(self, grace_seconds: int) -> None:
        if time.monotonic() < self._due:
            return
        probe = self._container.spec["livenessProbe" if self.has_started else "startupProbe"]
        self._due = time.monotonic() + probe["periodSeconds"]
        if self._container.passes(probe):
            self.has_started, self._failures = True, 0
            return
        self._failures += 1
        if self._failures >= probe["failureThreshold"]:
            self._container.stop(probe.get("terminationGracePeriodSeconds", grace_seconds))


def supervise(api: Api, pod: Object, container: Container, address: str) -> None:
    """Returns once the container has ended, and the pod's status says so."""
    path, started_at = path_of(pod), _now()

    def report(phase: str, is_ready: bool, state: Object) -> None:
        spec = container.spec
        own = {"name": spec["name"], "image": spec["image"], "ready": is_ready, "state": state}
        status = {
            "phase": phase,
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [own],
        }
        api.set_status(path, status)

    prober = Prober(container)
    was_ready = None
    while (code := container.exit_code()) is None:
        prober.poll(pod["spec"]["terminationGracePeriodSeconds"])
        if prober.has_started != was_ready:
            was_ready = prober.has_started
            report("Running", was_ready, {"running": {"startedAt": started_at}})
        time.sleep(0.1)
    ended = {"exitCode": code, "startedAt": started_at, "finishedAt": _now()}
    if code == 0:
        report("Succeeded", False, {"terminated": ended | {"reason": "Completed"}})
    else:
        cause = {"reason": "Error", "message": container.failure_message()}
        report("Failed", False, {"terminated": ended | cause})
    print(f"{pod['metadata']['name']} exited with {code}", flush=True)


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
