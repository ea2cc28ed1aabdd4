"""Jobs, and what can be done with them."""

import hashlib
import http.client
import json
import math
import numbers
import os
import socket
import struct
import subprocess
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import quote

from . import _snapshot, _streams
from ._terminal import USUAL_SIZE, Line, Size, Terminal, own_size
from ._transport import Error, Server, Transport

Priority = Literal["high", "medium", "low", "shared-medium", "shared-low"]
Command = str | Sequence[str | float | os.PathLike[str]]

LIVE = ("pending", "starting", "running", "stopping")
LONGEST_WAIT = 30
PAGE = 1000
INPUT_BYTES = 1 << 20
LINES_REPLAYED = 20
SHELL = "command -v bash >/dev/null && exec bash; exec sh"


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


def _word(value: object, place: str) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    # A program may spell truth in any way, so that is left to the caller.
    if isinstance(value, numbers.Number) and not isinstance(value, bool):
        return str(value)
    raise TypeError(f"{place} has {value!r}; give text, a number or a path")


def _argv(command: Command) -> list[str]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", command]
    return [_word(word, "the command") for word in command]


@contextmanager
def _unless_ended() -> Iterator[None]:
    """A terminal that has just closed refuses keys, and its output says why."""
    try:
        yield
    except Error as error:
        if error.code != "conflict":
            raise


def _as_sent(keys: Mapping[str, object]) -> dict[str, object]:
    job = dict(keys)
    if isinstance(command := job.get("command"), list | tuple):
        job["command"] = _argv(command)
    for key in ("after", "after_any", "after_failure", "after_each"):
        if isinstance(others := job.get(key), list | tuple):
            job[key] = [_id(other) for other in others]
        elif others is not None:
            job[key] = _id(others)
    if isinstance(grid := job.get("grid"), Mapping):
        job["grid"] = {name: _texts(values) for name, values in grid.items()}
    if isinstance(rows := job.get("params"), Iterable):
        job["params"] = [{name: str(value) for name, value in row.items()} for row in rows]
    if isinstance(env := job.get("env"), Mapping):
        env = job["env"] = {name: _word(it, f"env[{name!r}]") for name, it in env.items()}
    # The caller's whole environment is inherited, as from the command line, so it is erased later.
    if isinstance(env, Mapping) and os.environ and os.environ.keys() <= env.keys():
        same = {name: value for name, value in env.items() if os.environ.get(name) == value}
        job["env"] = {name: value for name, value in env.items() if name not in same}
        job["inherited_env"] = {k: v for k, v in same.items() if not k.startswith("ALLOT_")}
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
        command: Command,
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
        self._add_code(job, command)
        return self._submit(job, uuid.uuid4().hex)

    def _add_code(self, job: dict[str, object], command: Command) -> None:
        """Gives the job the caller's folder if its workers have that, and else a copy if needed."""
        folder = Path(str(job.get("workdir") or job.get("inherited_workdir") or ".")).absolute()
        job.setdefault("git", _snapshot.git_state(folder))
        server: Mapping[str, Any] = {}
        # An application master may not ask, and its children get its own snapshot.
        try:
            with self._transport.open("GET", "server") as response:
                server = json.load(response)
        except Error as error:
            if error.code != "forbidden":
                raise
        is_shared = any(folder.is_relative_to(it) for it in server.get("shared_folders", ()))
        is_elsewhere = server.get("executor") == "kubernetes" and not is_shared
        needs_copy = is_elsewhere and not job.get("workdir")
        if job.get("snapshot") is None and needs_copy and _snapshot.names_a_file(command, folder):
            job["snapshot"] = True
        if job.get("snapshot") and not job.get("snapshot_id"):
            archive = _snapshot.pack(folder)
            job["snapshot_id"], job["workdir"] = hashlib.sha256(archive).hexdigest(), None
            path = f"snapshots/{job['snapshot_id']}"
            try:
                self._transport.open("GET", path).close()
            except Error:
                self._transport.open("PUT", path, body=archive).close()
            job["inherited_workdir"] = str(folder)
        elif is_shared or self._transport.is_local():
            job.setdefault("inherited_workdir", os.getcwd())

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
        """Yields what happens to jobs and hardware. With `follow`, until `job` ends, or for ever."""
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

    def exec(
        self,
        job: Job | str | int,
        command: Command,
        *,
        worker: int = 0,
        input: bytes | str = b"",
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs a command beside a worker, once that has started. A string runs in a shell."""
        argv = _argv(command)
        data = input.encode() if isinstance(input, str) else bytes(input)
        self._await_start(job)
        body = {"command": argv, "worker": worker}
        with self._transport.upgrade(_path(job, "exec"), body) as stream:
            return subprocess.CompletedProcess(argv, *_streams.converse(stream, data))

    def exec_terminal(
        self,
        job: Job | str | int,
        command: Command = SHELL,
        *,
        worker: int = 0,
        size: Size | None = None,
    ) -> Terminal:
        """Like `exec`, on a terminal with so many rows and columns. The default is a shell."""
        rows, columns = size or own_size() or USUAL_SIZE
        window = {"rows": rows, "columns": columns}
        body = {"command": _argv(command), "worker": worker, "terminal_size": window}
        self._await_start(job)
        stream, line = self._transport.upgrade(_path(job, "exec"), body), Line()
        line.use(stream.fileno())

        def output() -> Iterator[bytes | int]:
            with stream:
                for kind, part in _streams.until_exit(stream):
                    yield part[0] if kind == _streams.EXIT else part

        def write(keys: bytes) -> None:
            # An empty frame would end the input.
            if keys:
                _streams.send(stream, _streams.INPUT, keys)

        def resize(rows: int, columns: int) -> None:
            _streams.send(stream, _streams.RESIZE, struct.pack(">HH", rows, columns))

        return Terminal(line, output(), write, resize)

    def attach(self, job: Job | str | int) -> Terminal:
        """Returns the terminal of a job with `pty`, from its last lines on, for one attempt."""
        if not self.status(job).raw["pty"]:
            raise Error("conflict", f"job {_id(job)} has no terminal of yours; use `exec_terminal`")
        now, line = self._await_start(job), Line()
        if now.has_ended:
            raise Error("conflict", f"job {now.id} has ended, so it has no terminal any more")
        attempt = now.raw["attempts"][-1]["number"]

        def output() -> Iterator[bytes | int | None]:
            query = {"attempt": attempt, "follow": True, "frames": None, "lines": LINES_REPLAYED}
            yield from (chunk for _, chunk in self._chunks(now, query, line.use))
            last = self.status(now)
            yield last.exit_code if last.has_ended else None

        def write(keys: bytes) -> None:
            with _unless_ended():
                self._transport.send_once("POST", _path(now, "input"), {"attempt": attempt}, keys)

        def resize(rows: int, columns: int) -> None:
            with _unless_ended():
                window = {"rows": rows, "columns": columns}
                self._transport.open("PUT", _path(now, "terminal-size"), body=window).close()

        return Terminal(line, output(), write, resize)

    def download(
        self, job: Job | str | int, path: str, to: str | os.PathLike[str] = ".", *, worker: int = 0
    ) -> Path:
        """Copies a worker's file or folder as `cp -R` would, and returns where it now is."""
        target = Path(to)
        if target.is_dir() and path.rstrip("/").rpartition("/")[2] not in (".", ".."):
            target /= PurePosixPath(path).name
        query = {"path": path, "worker": worker}
        with self._transport.open("GET", _path(job, "files"), query) as response:
            _streams.unpack(response, target)
        return target

    def upload(
        self, job: Job | str | int, path: str | os.PathLike[str], to: str = ".", *, worker: int = 0
    ) -> None:
        """Copies a file or folder to a worker as `cp -R` would, once that has started."""
        self._await_start(job)
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
                archive.add(Path(path).resolve(), os.path.basename(os.path.abspath(path)))
            file.seek(0)
            query = {"path": to, "worker": worker}
            self._transport.send_once("PUT", _path(job, "files"), query, file)

    def send_input(self, job: Job | str | int, data: bytes, *, last: bool = False) -> None:
        """Writes to a job that has `stdin` or `pty`. With `last`, its standard input then ends."""
        attempts = self._await_start(job).raw["attempts"]
        for start in range(0, max(len(data), 1), INPUT_BYTES):
            is_last = last and start + INPUT_BYTES >= len(data)
            query = {
                "attempt": attempts[-1]["number"] if attempts else 0,
                "last": str(is_last).lower(),
            }
            part = data[start : start + INPUT_BYTES]
            self._transport.send_once("POST", _path(job, "input"), query, part)

    def _await_start(self, job: Job | str | int) -> Job:
        now = self.status(job)
        while now.state in ("pending", "starting") and not now.raw["array"]:
            path, revision = _path(job, "wait"), now.raw["revision"]
            now = self._get_job("GET", path, revision=revision, timeout=LONGEST_WAIT)
        return now

    def status(self, job: Job | str | int) -> Job:
        return self._get_job("GET", _path(job))

    def cancel(self, job: Job | str | int) -> Job:
        """One that runs is `stopping` until it has gone."""
        return self._get_job("POST", _path(job, "cancel"))

    def requeue(self, job: Job | str | int) -> Job:
        """Stops a running job and puts it back in line, without using up a retry."""
        return self._get_job("POST", _path(job, "requeue"))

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
        timestamps: bool = False,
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
                    query = {
                        "attempt": number,
                        "worker": worker,
                        "follow": follow,
                        "frames": timestamps or None,
                    }
                    yield from self._lines(now, **query, lines=tail if number == latest else None)
                    printed = number
            if now.has_ended or not follow:
                return
            path, revision = _path(job, "wait"), now.raw["revision"]
            now = self._get_job("GET", path, revision=revision, timeout=LONGEST_WAIT)

    def _chunks(
        self, job: Job, query: dict[str, object], opened: Callable[[int], None] | None = None
    ) -> Iterator[tuple[str, bytes]]:
        """Each comes with the text that gives its time, which may be empty."""
        offset, stamp = 0, ""
        while True:
            path = _path(job, "logs")
            with self._transport.open("GET", path, query | {"offset": offset}) as response:
                if opened:
                    opened(response.fileno())
                if query.pop("lines", None) is not None:
                    offset = int(response.getheader("Allot-Offset", "0"))
                try:
                    plain = ((_streams.STDOUT, chunk) for chunk in iter(response.read1, b""))
                    for kind, chunk in _streams.frames(response) if query["frames"] else plain:
                        if kind == _streams.TIME:
                            at = datetime.fromtimestamp(int.from_bytes(chunk) / 1000, UTC)
                            stamp = at.isoformat(timespec="milliseconds").replace("+00:00", "Z ")
                        else:
                            offset += len(chunk)
                            yield stamp, chunk
                    return
                except (OSError, http.client.HTTPException):
                    continue  # The server went away, or the job has long been silent.

    def _lines(self, job: Job, **query: object) -> Iterator[str]:
        began, rest = "", b""
        for stamp, chunk in self._chunks(job, query):
            began = began if rest else stamp
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                yield f"{began}{line.decode(errors='replace')}\n"
                began = stamp
        if rest:
            yield began + rest.decode(errors="replace")
