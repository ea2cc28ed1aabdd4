"""What an application master does with its children."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import quote

from ._client import Client, Command, Job
from ._transport import Error


class Master(Client):
    """The client of a job that was submitted with `master`. It sees that job and its children."""

    def __init__(self, *, patience: float = 300) -> None:
        if not os.environ.get("ALLOT_TOKEN", "").startswith("allot_job_"):
            raise Error("unauthorized", "this is no application master; submit it with --master")
        super().__init__(patience=patience)
        self.id = os.environ["ALLOT_JOB_ID"]

    def start(self, command: Command, *, key: object = None, **keys: object) -> Job:
        """With a `key`, a master that has been restarted gets the child that it started before."""
        words = command if isinstance(command, str) else list(command)
        name = None if key is None else str(key)
        once = uuid.uuid4().hex if name is None else quote(name)
        return self._submit({"command": words, "name": name, **keys}, once)

    def children(self, *, live: bool = True) -> list[Job]:
        """Those of earlier attempts too."""
        return list(self.jobs(live=live))

    def release(self, child: Job | str | int) -> Job:
        """Stops it, and returns once its room is free."""
        return self.wait(self.cancel(child))

    def as_ended(self, children: Iterable[Job]) -> Iterator[Job]:
        """Yields each once it has ended, in any way."""
        awaited = [child.id for child in children]
        while awaited:
            with suppress(TimeoutError):
                self.wait(awaited[0], timeout=1)
            # An array goes on for as long as any member does.
            live = {name for child in self.jobs() for name in (child.id, child.id.split("_")[0])}
            yield from (self.status(child) for child in awaited if child not in live)
            awaited = [child for child in awaited if child in live]

    def nodes(self) -> list[str]:
        """Those on which its children could start now or once there is room."""
        own = self.status(self.id).raw
        with self._transport.open("GET", "nodes") as response:
            ready = [node for node in json.load(response) if node["state"] == "ready"]
        return [
            node["name"]
            for node in ready
            if any(
                part["allocation"] == own["allocation"]
                and own["queue"] in (part["queue"], "shared")
                for part in node["slices"]
            )
        ]
