"""A small client of the Kubernetes API."""

import json
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

Object = dict[str, Any]


class Api:
    def __init__(self, server: str, certificate: Path, token: str) -> None:
        self._server = server
        self._context = ssl.create_default_context(cafile=certificate)
        self._token = token

    def get(self, path: str) -> Object:
        return self._request("GET", path, None)

    def create(self, path: str, body: Object) -> None:
        self._request("POST", path, body)

    def set_status(self, path: str, status: Object) -> None:
        """Merges `status` into an object's, and keeps the conditions that others have added."""
        self._change("PATCH", f"{path}/status", {"status": status})

    def delete_now(self, path: str) -> None:
        self._change("DELETE", path, {"gracePeriodSeconds": 0})

    def _change(self, method: str, path: str, body: Object) -> None:
        """Changes an object, unless it is gone already."""
        try:
            self._request(method, path, body)
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise

    def _request(self, method: str, path: str, body: Object | None) -> Object:
        form = "strategic-merge-patch+json" if method == "PATCH" else "json"
        request = urllib.request.Request(
            self._server + path,
            data=None if body is None else json.dumps(body).encode(),
            headers={
                "Authorization": f"Bearer {self._token}",
                "Content-Type": f"application/{form}",
            },
            method=method,
        )
        with urllib.request.urlopen(request, context=self._context, timeout=60) as response:
            answer: Object = json.load(response)
        return answer
