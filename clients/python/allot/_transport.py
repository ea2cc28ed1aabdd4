"""Finding the server, and making requests of it."""

import fcntl
import hashlib
import http.client
import io
import json
import os
import socket
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO, cast
from urllib.parse import urlencode, urlsplit

SYSTEM_SOCKET = Path("/run/allot/allot.sock")
RETRY_PAUSE = 0.1
# Longer than any wait that the server is asked for.
READ_TIMEOUT = 60

Body = bytes | IO[bytes] | None


class Error(Exception):
    """The server turned a request down."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unavailable(Error):
    """The server could not be reached, or could not deal with a request."""


@dataclass(frozen=True)
class Server:
    urls: str
    token: str | None
    ca_file: str | None = None
    fingerprint: str | None = None


def _plain(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{round(value / timedelta(milliseconds=1))}ms"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(f"{value!r} cannot be sent; give text, a number, a path or a timedelta")


def _folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / usual) / "allot"


def _in_home(home: Path, token: str | None, ca_file: str | None) -> Server:
    # With no server on the lock, the port in server.json may be a stranger's.
    with (home / "server.lock").open() as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            info = json.loads((home / "server.json").read_text())
            return Server(info["url"], token or info["token"], ca_file, info.get("fingerprint"))
    raise ConnectionError(f"no server is running in {home}")


def find() -> Server:
    token, ca_file = os.environ.get("ALLOT_TOKEN"), os.environ.get("ALLOT_CA_FILE")
    pin = os.environ.get("ALLOT_FINGERPRINT")
    if url := os.environ.get("ALLOT_URL"):
        return Server(url, token, ca_file, pin)
    if home := os.environ.get("ALLOT_HOME"):
        return _in_home(Path(home), token, ca_file)
    if (login := _folder("XDG_CONFIG_HOME", ".config") / "login.json").exists():
        saved = json.loads(login.read_text())
        pin = pin or saved.get("fingerprint")
        return Server(saved["url"], token or saved["token"], ca_file or saved["ca_file"], pin)
    if SYSTEM_SOCKET.exists():
        return Server(f"unix://{SYSTEM_SOCKET}", token)
    return _in_home(_folder("XDG_STATE_HOME", ".local/state"), token, ca_file)


def _pinned(host: str, fingerprint: str) -> http.client.HTTPSConnection:
    """The certificate is checked before anything is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(host, timeout=READ_TIMEOUT, context=context)
    connection.connect()
    found = hashlib.sha256(connection.sock.getpeercert(binary_form=True) or b"").hexdigest()
    digits = fingerprint.rpartition("=")[2].lower().removeprefix("sha256:")
    if found != "".join(digits.replace(":", "").split()):
        connection.close()
        raise Error("certificate", "the server's certificate has another fingerprint")
    return connection


def _connect(url: str, server: Server) -> tuple[http.client.HTTPConnection, str]:
    """Also returns the path under which the server is."""
    parts = urlsplit(url.strip())
    if parts.scheme == "unix":
        connection = http.client.HTTPConnection("unix-socket")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(READ_TIMEOUT)
        connection.sock.connect(parts.path)
        return connection, ""
    if parts.scheme == "https" and server.fingerprint:
        return _pinned(parts.netloc, server.fingerprint), parts.path.rstrip("/")
    if parts.scheme == "https":
        context = ssl.create_default_context(cafile=server.ca_file)
        secure = http.client.HTTPSConnection(parts.netloc, timeout=READ_TIMEOUT, context=context)
        return secure, parts.path.rstrip("/")
    if parts.scheme != "http":
        raise ValueError(f"{url!r} does not start with http://, https:// or unix://")
    return http.client.HTTPConnection(parts.netloc, timeout=READ_TIMEOUT), parts.path.rstrip("/")


def _failure(response: http.client.HTTPResponse) -> Error:
    kind = Unavailable if response.status in (429, 502, 503, 504) else Error
    if response.getheader("Content-Type") != "application/json":
        return kind("", f"the server answered {response.status}; check that it is an allot server")
    error = json.load(response)["error"]
    return kind(error["code"], error["message"])


class Transport:
    def __init__(self, server: Server | None, patience: float) -> None:
        self._server, self._patience, self._turn = server, patience, 0

    def is_local(self) -> bool:
        """Whether the server is on this machine. One that is restarting in its home is."""
        try:
            url = urlsplit((self._server or find()).urls.split(",")[0].strip())
        except OSError:
            return True
        return url.scheme == "unix" or url.hostname in ("localhost", "127.0.0.1", "::1")

    def _request(
        self, method: str, target: str, body: Body, headers: dict[str, str]
    ) -> http.client.HTTPConnection:
        # Again at each try, since a restarted server may have another port.
        server = self._server or find()
        urls = server.urls.split(",")
        connection, base = _connect(urls[self._turn % len(urls)], server)
        if server.token and not server.token.isascii():
            raise Error("unauthorized", "the token has characters that no token has")
        if server.token:
            headers = headers | {"Authorization": f"Bearer {server.token.strip()}"}
        try:
            connection.request(method, f"{base}/api/v1/{target}", body, headers)
        except BaseException:
            connection.close()
            raise
        return connection

    def _send(
        self, method: str, target: str, body: Body, headers: dict[str, str]
    ) -> http.client.HTTPResponse:
        # So that closing the response closes the socket.
        connection = self._request(method, target, body, headers | {"Connection": "close"})
        try:
            return connection.getresponse()
        except BaseException:
            connection.close()
            raise

    def upgrade(self, target: str, body: object = None) -> socket.socket:
        """Returns the connection once the server has made it a plain stream of bytes."""
        try:
            content = None if body is None else json.dumps(body, default=_plain).encode()
            headers = {"Connection": "upgrade", "Upgrade": "tcp"}
            connection = self._request("POST" if content else "GET", target, content, headers)
        except OSError as error:
            raise Unavailable("unreachable", f"cannot reach the server ({error})") from error
        stream: socket.socket = connection.sock
        try:
            with http.client.HTTPResponse(stream) as response:
                # A buffer would swallow what the worker sends straight after the headers.
                response.fp.close()
                response.fp = io.BufferedReader(stream.makefile("rb", buffering=0), 1)
                response.begin()
                if response.status != http.HTTPStatus.SWITCHING_PROTOCOLS:
                    raise _failure(response)
        except BaseException:
            stream.close()
            raise
        stream.settimeout(None)
        return stream

    def send_once(
        self, method: str, path: str, query: Mapping[str, object], data: bytes | IO[bytes]
    ) -> None:
        """For bytes that must not be sent twice."""
        try:
            response = self._send(method, f"{path}?{urlencode(query)}", data, {})
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable("unreachable", f"the request was cut off ({error})") from error
        with response:
            if response.status >= 300:
                raise _failure(response)

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: object = None,
        headers: dict[str, str] | None = None,
    ) -> http.client.HTTPResponse:
        """Only for requests that are safe to repeat."""
        stated = {key: value for key, value in (query or {}).items() if value is not None}
        words = {key: str(it).lower() if isinstance(it, bool) else it for key, it in stated.items()}
        is_raw = body is None or isinstance(body, bytes)
        content = cast(Body, body) if is_raw else json.dumps(body, default=_plain).encode()
        deadline = time.monotonic() + self._patience
        while True:
            try:
                response = self._send(method, f"{path}?{urlencode(words)}", content, headers or {})
                if response.status < 300:
                    return response
                with response:
                    failure = _failure(response)
            except ssl.SSLCertVerificationError as error:
                raise Error(
                    "certificate", f"{error}; set ALLOT_FINGERPRINT or ALLOT_CA_FILE"
                ) from error
            except (OSError, http.client.HTTPException) as error:
                message = f"cannot reach the server ({error}); check that it is running"
                failure = Unavailable("unreachable", message)
            if not isinstance(failure, Unavailable) or time.monotonic() > deadline:
                raise failure
            self._turn += 1
            time.sleep(RETRY_PAUSE)
