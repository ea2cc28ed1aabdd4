"""Calls to the server in ALLOT_HOME, over one connection."""

import http.client
import json
import os
from pathlib import Path
from typing import Any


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
