"""Jobs, and what can be done with them."""

import codecs
import http.client
import json
import math
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


def _texts(values: object) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [str(values)]
    return [str(value) for value in values]


def _as_sent(keys: Mapping[str, object]) -> dict[str, object]:
    job = dict(keys)
    for key in ("after", "after_any"):
        if isinstance(others := job.get(key), list | tuple):
            job[key] = [_id(other) for other in others]
        elif others is not None:
            job[key] = _id(others)
    if isinstance(grid := job.get("grid"), Mapping):
        job["grid"] = {name: _texts(values) for name, values in grid.items()}
    if isinstance(rows := job.get("params"), Iterable):
        job["params"] = [{name: str(value) for name, value in row.items()} for row in rows]
    env = job.get("env")
    # The caller's whole environment is inherited, as from the command line, so it is erased later.
    if isinstance(env, Mapping) and os.environ and os.environ.keys() <= env.keys():
        same = {name: value for name, value in env.items() if os.environ.get(name) == value}
        job["env"] = {name: value for name, value in env.items() if name not in same}
        job["inherited_env"] = {k: v for k, v in same.items() if not k.startswith("ALLOT_")}
    elif isinstance(env, Mapping):
        job["env"] = dict(env)
    return job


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
        if self._transport.is_local():
            job.setdefault("inherited_workdir", os.getcwd())
        return self._submit(job, uuid.uuid4().hex)

    def _submit(self, job: dict[str, object], once: str) -> Job:
        return self._send("POST", "jobs", _as_sent(job), once)

    def _send(self, method: str, path: str, body: object, once: str | None = None) -> Job:
        headers = {"Idempotency-Key": once} if once else {}
        with self._transport.open(method, path, body=body, headers=headers) as response:
            return _job(json.load(response))

    def update(self, job: Job | str | int, **keys: object) -> Job:
        """Changes its `time_limit`, or the size, queue or dependencies of one that never started."""
        return self._send("PATCH", _path(job), _as_sent(keys))

    def resubmit(self, job: Job | str | int, *, all_members: bool = False, **keys: object) -> Job:
        """Submits a copy in which these keys differ. With `env=os.environ` it inherits that."""
        changes = _as_sent(keys)
        inherited = changes.pop("inherited_env", None)
        body = {"all": all_members, "inherited_env": inherited, "changes": changes}
        return self._send("POST", _path(job, "resubmit"), body, uuid.uuid4().hex)

    def events(
        self, job: Job | str | int | None = None, *, after: int = 0, follow: bool = False
    ) -> Iterator[Mapping[str, Any]]:
        """Yields the states that jobs have entered. With `follow`, until `job` ends, or for ever."""
        query: dict[str, object] = {"job": None if job is None else _id(job), "limit": PAGE}
        timeout = 0
        while True:
            page_query = query | {"after": after, "timeout": timeout}
            with self._transport.open("GET", "events", page_query) as response:
                page = json.load(response)
            yield from page["events"]
            after = page["next"]
            if not page["more"]:
                if not follow:
                    return
                # Its last event may have come since this page, so one more is read.
                follow = job is None or not self.status(job).has_ended
                timeout = LONGEST_WAIT if follow else 0

    def connect(self, job: Job | str | int, port: int, *, worker: int = 0) -> socket.socket:
        """Returns a connection to a port on a running worker's loopback."""
        return self._transport.upgrade(f"{_path(job, 'ports', str(port))}?worker={worker}")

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

    def logs(
        self,
        job: Job | str | int,
        *,
        follow: bool = False,
        worker: int = 0,
        tail: int | None = None,
    ) -> Iterator[str]:
        """With `follow`, until the job ends. `tail` begins so many lines from the present end."""
        now, printed = self.status(job), 0
        if now.raw["hidden"]:
            raise Error("forbidden", f"job {now.id} is another team's, and so is its log")
        if now.raw["array"]:
            raise ValueError(f"{now.id} is an array; ask for the log of one of its members")
        latest = now.raw["attempts"][-1]["number"] if now.raw["attempts"] else 0
        if tail is not None:
            printed = latest - 1
        while True:
            for number in (attempt["number"] for attempt in now.raw["attempts"]):
                if number > printed:
                    query = {"attempt": number, "worker": worker, "follow": follow}
                    yield from self._lines(now, **query, lines=tail if number == latest else None)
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
                if query.pop("lines", None) is not None:
                    offset = int(response.getheader("Allot-Offset", "0"))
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
