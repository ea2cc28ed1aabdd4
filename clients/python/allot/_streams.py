"""The frames of a command or a log, and the archives of a worker's files."""

import io
import os
import shutil
import socket
import struct
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from ._transport import Error

INPUT, STDOUT, STDERR, EXIT, RESIZE, TIME = range(6)
HEAD = struct.Struct(">BI")
CHUNK = 64 << 10


def frames(source: io.BufferedIOBase) -> Iterator[tuple[int, bytes]]:
    while len(head := source.read(HEAD.size)) == HEAD.size:
        kind, length = HEAD.unpack(head)
        if len(data := source.read(length)) < length:
            raise ConnectionError("a frame was cut short")
        yield kind, data


def send(stream: socket.socket, kind: int, data: bytes) -> None:
    """A command that has ended is no error here, since its output says how it did."""
    with suppress(OSError):
        for at in range(0, max(len(data), 1), CHUNK):
            part = data[at : at + CHUNK]
            stream.sendall(HEAD.pack(kind, len(part)) + part)


def until_exit(stream: socket.socket) -> Iterator[tuple[int, bytes]]:
    """The last frame has the exit code."""
    with stream.makefile("rb") as source, suppress(OSError):
        for kind, part in frames(source):
            yield kind, part
            if kind == EXIT:
                return
    raise Error("conflict", "the command ended with its worker, or the connection was lost")


def converse(stream: socket.socket, data: bytes) -> tuple[int, bytes, bytes]:
    """Gives a command its input, and returns its exit code, output and errors."""

    def feed() -> None:
        for part in (data, b"") if data else (b"",):
            send(stream, INPUT, part)

    # A command may write much before it has read all, so neither may wait for the other.
    threading.Thread(target=feed, daemon=True).start()
    written = {STDOUT: bytearray(), STDERR: bytearray(), EXIT: bytearray()}
    for kind, part in until_exit(stream):
        written[kind] += part
    return written[EXIT][0], bytes(written[STDOUT]), bytes(written[STDERR])


def _merge(source: Path, target: Path) -> None:
    """A link that is in the way is replaced, and never followed."""
    if target.is_symlink():
        target.unlink()
    if target.is_dir() and source.is_dir() and not source.is_symlink():
        for entry in list(source.iterdir()):
            _merge(entry, target / entry.name)
    else:
        source.replace(target)


def _extract(archive: tarfile.TarFile, entry: tarfile.TarInfo, folder: Path) -> Path:
    def inside(name: str) -> Path:
        if not (path := Path(os.path.realpath(folder / name))).is_relative_to(folder):
            raise Error("invalid", f"the archive has {name}, which is outside it")
        return path

    path = inside(entry.name)
    (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
    if entry.issym():
        path.symlink_to(entry.linkname)
    elif entry.islnk():
        shutil.copy(inside(entry.linkname), path)
    elif entry.isfile() and (data := archive.extractfile(entry)):
        with path.open("wb") as file:
            shutil.copyfileobj(data, file)
        path.chmod(entry.mode & 0o777)
    return path


def unpack(source: IO[bytes], target: Path) -> None:
    """Makes `target` the archive's file or folder. Nothing is replaced until all has come."""
    target = target.resolve()
    beside = target if target.is_dir() else target.parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".allot", dir=beside) as apart:
        folder = Path(apart, "files")
        folder.mkdir()
        with tarfile.open(fileobj=source, mode="r|") as archive:
            paths = [_extract(archive, entry, folder) for entry in archive]
        # This raises if the server has broken the response off.
        source.read()
        _merge(paths[0], target)
