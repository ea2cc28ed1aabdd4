"""Calls to the server in ALLOT_HOME, over one connection."""

import contextlib
import http.client
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from processes import run, wait_until


class Api:
    def __init__(self) -> None:
        info = json.loads((Path(os.environ["ALLOT_HOME"]) / "server.json").read_text())
        self.connection = http.client.HTTPConnection(info["url"].removeprefix("http://"))
        self.headers = {"Authorization": f"Bearer {info['token']}"}

    def call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        self.connection.request(
            method, f"/api/v1{path}", json.dumps(body) if body else None, self.headers
        )
        response = self.connection.getresponse()
        answer = dict(json.load(response))
        if response.status != 200:
            raise RuntimeError(answer)
        return answer


@contextlib.contextmanager
def scratch_server(allot: Path, cluster: object) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ALLOT_HOME"], file = f"{folder}/home", Path(folder) / "cluster.yaml"
        file.write_text(json.dumps(cluster))
        run([allot, "server", "start", "--config", file])
        try:
            yield
        finally:
            Api().call("POST", "/jobs/cancel?live=true")
            wait_until(lambda: not Api().call("GET", "/server")["jobs"], "the end", seconds=600)
            run([allot, "server", "stop"])
