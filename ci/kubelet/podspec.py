"""Turns a pod's spec into the command, environment and folders of its one container."""

import base64
import os
import re
from pathlib import Path

from api import Api, Object


def environment(api: Api, pod: Object) -> dict[str, str]:
    variables = {"PATH": "/opt/bin:/usr/bin"}
    for entry in pod["spec"]["containers"][0]["env"]:
        match entry:
            case {"value": value}:
                text = value
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                secret = api.get(f"{_namespace(pod)}/secrets/{name}")
                text = base64.b64decode(secret["data"][key]).decode()
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                _, field, key, _ = re.split(r"\['|'\]|^metadata\.", path)
                text = pod["metadata"][field][key]
            case _:
                raise NotImplementedError(f"the variable {entry}")
        variables[entry["name"]] = text
    return variables


def command(pod: Object, variables: dict[str, str]) -> list[str]:
    """Expands `$(NAME)` and `$$`, as Kubernetes does. An unknown name stays as it is."""

    def expand(match: re.Match[str]) -> str:
        return "$" if match[1] is None else variables.get(match[1], match[0])

    container = pod["spec"]["containers"][0]
    words = container["command"] + container["args"]
    return [re.sub(r"\$\$|\$\(([^)]*)\)", expand, word) for word in words]


def mounts(api: Api, pod: Object, scratch: Path) -> list[str]:
    """Gives each mount as SOURCE:TARGET:MODE. Volumes that end with the pod are made in `scratch`."""
    folders = {
        volume["name"]: _folder(api, pod, volume, scratch / volume["name"])
        for volume in pod["spec"]["volumes"]
    }
    return [
        f"{folders[mount['name']]}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"
        for mount in pod["spec"]["containers"][0]["volumeMounts"]
    ]


def _folder(api: Api, pod: Object, volume: Object, own: Path) -> Path:
    match volume:
        case {"emptyDir": _}:
            own.mkdir(parents=True)
            own.chmod(0o777)
            return own
        case {"configMap": {"name": name}}:
            own.mkdir(parents=True)
            for file, text in api.get(f"{_namespace(pod)}/configmaps/{name}")["data"].items():
                (own / file).write_text(text)
            return own
        case {"persistentVolumeClaim": {"claimName": name}}:
            claim = api.get(f"{_namespace(pod)}/persistentvolumeclaims/{name}")
            bound = api.get(f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
            folder = Path(bound["spec"]["hostPath"]["path"])
            folder.mkdir(parents=True, exist_ok=True)
            # Only the pod's fsGroup lets its user write to a volume.
            if (group := pod["spec"]["securityContext"].get("fsGroup")) is not None:
                os.chown(folder, 0, group)
                folder.chmod(0o2775)
            return folder
        case _:
            raise NotImplementedError(f"the volume {volume}")


def _namespace(pod: Object) -> str:
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}"
