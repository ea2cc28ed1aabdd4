"""Jobs, and what can be done with them."""

import codecs
import http.client
import json
import math
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

from ._transport import Error, Server, Transport

Priority = Literal["high", "medium", "low", "shared-medium", "shared-low"]

LIVE = ("pending", "starting", "running", "stopping")
LONGEST_WAIT = 30
PAGE = 1000


@dataclass(frozen=True)
class Job:
    """A job as it was at one moment."""

    id: str
    name: str
    state: str
    queue: str | None
    priority: str | None
    exit_code: int | None
    reason: str | None
    has_ended: bool
    raw: Mapping[str, Any] = field(repr=False, compare=False)


def _job(raw: Mapping[str, Any]) -> Job:
    plain = {key: raw[key] for key in ("id", "name", "state", "queue", "priority", "exit_code")}
    reason = raw["reason"]["message"] if raw["reason"] else None
    return Job(**plain, reason=reason, has_ended=raw["state"] not in LIVE, raw=raw)


def _id(job: object) -> str:
    return job.id if isinstance(job, Job) else str(job)


def _path(job: Job | str | int, *rest: str) -> str:
    return "/".join(["jobs", quote(_id(job), safe=""), *rest])


class Client:
    def __init__(
        self, url: str | None = None, token: str | None = None, *, patience: float = 30
    ) -> None:
        if token and not url:
            raise ValueError("a token needs the url of its server")
        trust = os.environ.get("ALLOT_CA_FILE"), os.environ.get("ALLOT_FINGERPRINT")
        server = Server(url, token, *trust) if url else None
        self._transport = Transport(server, patience)

    def _get_job(self, method: str, path: str, **query: object) -> Job:
        with self._transport.open(method, path, query) as response:
            return _job(json.load(response))

    def submit(
        self,
        command: str | Sequence[str],
        *,
        queue: str | None = None,
        priority: Priority | None = None,
        **keys: object,
    ) -> Job:
        """A single string runs in a shell. The job is on disk when this returns."""
        job: dict[str, object] = {
            "command": command if isinstance(command, str) else list(command),
            "workspace": os.environ.get("ALLOT_WORKSPACE") or None,
            "queue": queue,
            "priority": priority,
            **keys,
        }
        return self._submit(job, uuid.uuid4().hex)

    def _submit(self, job: dict[str, object], once: str) -> Job:
        for key in ("after", "after_any"):
            if isinstance(others := job.get(key), list | tuple):
                job[key] = [_id(other) for other in others]
            elif others is not None:
                job[key] = _id(others)
        headers = {"Idempotency-Key": once}
        with self._transport.open("POST", "jobs", body=job, headers=headers) as response:
            return _job(json.load(response))

    def status(self, job: Job | str | int) -> Job:
        return self._get_job("GET", _path(job))

    def cancel(self, job: Job | str | int) -> Job:
        """One that runs is `stopping` until it has gone."""
        return self._get_job("POST", _path(job, "cancel"))

    def wait(self, job: Job | str | int, timeout: float | None = None) -> Job:
        """`timeout` is rounded up to whole seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            seconds = math.ceil(max(0, min(LONGEST_WAIT, deadline - time.monotonic())))
            now = self._get_job("GET", _path(job, "wait"), timeout=seconds)
            if now.has_ended:
                return now
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {now.id} is still {now.state}")

    def jobs(self, *, live: bool = True, **filters: str) -> Iterator[Job]:
        """With `live`, only those that have not ended, unless a `state` is named."""
        live = live and "state" not in filters
        query: dict[str, object] = {"live": live or None, "limit": PAGE, **filters}
        while True:
            with self._transport.open("GET", "jobs", query) as response:
                page, has_more = json.load(response), response.getheader("Link")
            yield from map(_job, page)
            if not has_more:
                return
            query["after"] = page[-1]["id"]

    def logs(self, job: Job | str | int, *, follow: bool = False, worker: int = 0) -> Iterator[str]:
        """With `follow`, until the job ends."""
        now, printed = self.status(job), 0
        if now.raw["hidden"]:
            raise Error("forbidden", f"job {now.id} is another team's, and so is its log")
        if now.raw["array"]:
            raise ValueError(f"{now.id} is an array; ask for the log of one of its members")
        while True:
            for number in (attempt["number"] for attempt in now.raw["attempts"]):
                if number > printed:
                    yield from self._lines(now, attempt=number, worker=worker, follow=follow)
                    printed = number
            if now.has_ended or not follow:
                return
            path, revision = _path(job, "wait"), now.raw["revision"]
            now = self._get_job("GET", path, revision=revision, timeout=LONGEST_WAIT)

    def _chunks(self, job: Job, query: dict[str, object]) -> Iterator[bytes]:
        offset = 0
        while True:
            path = _path(job, "logs")
            with self._transport.open("GET", path, query | {"offset": offset}) as response:
                try:
                    while chunk := response.read1():
                        offset += len(chunk)
                        yield chunk
                    return
                except (OSError, http.client.HTTPException):
                    continue  # The server went away, or the job has long been silent.

    def _lines(self, job: Job, **query: object) -> Iterator[str]:
        rest = ""
        for text in codecs.iterdecode(self._chunks(job, query), "utf-8", "replace"):
            *lines, rest = (rest + text).split("\n")
            yield from (line + "\n" for line in lines)
        if rest:
            yield rest
