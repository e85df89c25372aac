"""Stands in for the kubelets of three nodes, for ci/kubernetes.

Each pod that the scheduler has placed runs as a process on the bridge eth0, at a new address. Its log
is job-POD.log in the working folder. Stdout has a line for each start and each exit.

usage: kubelet.py SERVER CERTIFICATE TOKEN OUTRIGGER
"""

import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import names
from api import Api, Object
from container import Container
from pod import path_of, supervise

NODES = ["node1", "node2", "node3"]
ADDRESSES = [f"192.0.2.{number}" for number in range(10, 250)]


def register(api: Api, node: str) -> None:
    labels = {"kubernetes.io/hostname": node, "kubernetes.io/os": "linux"}
    resources = {"cpu": "8", "memory": "16Gi", "pods": "110"}
    status = {"capacity": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    api.create("/api/v1/nodes", {"metadata": {"name": node, "labels": labels}, "status": status})


def make_image(folder: Path, binary: str) -> list[str]:
    """Gives the mounts that stand in for the image: this host's programs, and the binary."""
    (folder / "pod-hosts").touch()
    (folder / "pod-nsswitch").write_text("hosts: files\n")
    return [
        "/usr:/usr:ro",
        f"{binary}:/opt/bin/outrigger:ro",
        f"{folder}/pod-hosts:/etc/hosts:ro",
        f"{folder}/pod-nsswitch:/etc/nsswitch.conf:ro",
    ]


class Kubelet:
    def __init__(self, api: Api, folder: Path, image: list[str]) -> None:
        self._api, self._folder, self._image = api, folder, image
        self._threads = ThreadPoolExecutor(len(ADDRESSES))
        # The pods that have been started, by their uid.
        self._started: dict[str, tuple[Container, Future[None]]] = {}

    def reconcile(self, pod: Object) -> None:
        metadata = pod["metadata"]
        is_deleted = "deletionTimestamp" in metadata
        if metadata["uid"] not in self._started:
            if is_deleted:
                self._api.set_status(path_of(pod), {"phase": "Failed"})
                self._api.delete_now(path_of(pod))
            else:
                self._start(pod)
            return
        container, supervisor = self._started[metadata["uid"]]
        if supervisor.done():
            supervisor.result()
            if is_deleted:
                self._api.delete_now(path_of(pod))
        elif is_deleted:
            container.stop(metadata["deletionGracePeriodSeconds"])

    def _start(self, pod: Object) -> None:
        address = ADDRESSES[len(self._started)]
        container = Container(self._api, pod, address, self._image, self._folder)
        print(f"{pod['metadata']['name']} started on {pod['spec']['nodeName']}", flush=True)
        supervisor = self._threads.submit(supervise, self._api, pod, container, address)
        self._started[pod["metadata"]["uid"]] = (container, supervisor)


def main() -> None:
    server, certificate, token, binary = sys.argv[1:]
    api, folder = Api(server, Path(certificate), token), Path.cwd()
    kubelet = Kubelet(api, folder, make_image(folder, binary))
    for node in NODES:
        register(api, node)
    while True:
        for pod in api.get("/api/v1/pods?fieldSelector=spec.nodeName!=")["items"]:
            kubelet.reconcile(pod)
        names.publish(api, folder / "pod-hosts")
        time.sleep(0.3)


if __name__ == "__main__":
    main()
