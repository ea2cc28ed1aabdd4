"""A job's terminal, or that of a command beside it."""

import os
import select
import socket
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Self

from ._streams import CHUNK

Size = tuple[int, int]

USUAL_SIZE = (24, 80)
# A signal handler could be set only on the main thread, so the window's size is polled.
POLL_SECONDS = 0.25
END_OF_FILE = b"\x04"


def own_size() -> Size | None:
    try:
        columns, rows = os.get_terminal_size(0)
    except OSError:
        return None
    return (rows, columns) if rows else None


class Line:
    """The connection that a terminal's output comes over. Another thread may hang it up."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copy: socket.socket | None = None
        self._is_closed = False

    def use(self, descriptor: int) -> None:
        with self._lock:
            if self._is_closed:
                raise ValueError("the terminal is closed")
            if self._copy:
                self._copy.close()
            self._copy = socket.socket(fileno=os.dup(descriptor))

    def hang_up(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._copy:
                with self._copy, suppress(OSError):
                    self._copy.shutdown(socket.SHUT_RDWR)


class Terminal:
    """`returncode` is set once `read` has come to the end, if the program had an exit code."""

    def __init__(
        self,
        line: Line,
        output: Iterator[bytes | int | None],
        write: Callable[[bytes], None],
        resize: Callable[[int, int], None],
    ) -> None:
        self.returncode: int | None = None
        self._line, self._write, self._resize = line, write, resize
        self._error: Exception | None = None
        self._screen, source = socket.socketpair()
        threading.Thread(target=self._copy, args=(output, source), daemon=True).start()

    def _copy(self, output: Iterator[bytes | int | None], source: socket.socket) -> None:
        with source:
            try:
                for part in output:
                    if isinstance(part, bytes):
                        source.sendall(part)
                    else:
                        self.returncode = part
            except Exception as error:  # noqa: BLE001
                # The caller's thread raises it, after the output that came before.
                self._error = error

    def read(self, timeout: float | None = None) -> bytes:
        """Returns some output, or none once the program has ended. It may raise `TimeoutError`."""
        if not select.select([self], [], [], timeout)[0]:
            raise TimeoutError("the terminal has shown nothing")
        data = self._screen.recv(CHUNK)
        if not data and self._error:
            raise self._error
        return data

    def write(self, keys: bytes | str) -> None:
        self._write(keys.encode() if isinstance(keys, str) else bytes(keys))

    def resize(self, rows: int, columns: int) -> None:
        self._resize(rows, columns)

    def fileno(self) -> int:
        """It is readable when `read` would not wait."""
        return self._screen.fileno()

    def interact(self) -> int | None:
        """Joins this process's terminal to it until the program ends, and returns `returncode`."""
        sys.stdout.flush()
        with ExitStack() as stack:
            if is_terminal := os.isatty(0):
                stack.callback(termios.tcsetattr, 0, termios.TCSANOW, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSANOW)
            screen = stack.enter_context(open(1, "wb", closefd=False))
            sources, size = [self.fileno(), 0], None
            while True:
                if (new_size := own_size()) and new_size != size:
                    self.resize(*(size := new_size))
                ready = select.select(sources, [], [], POLL_SECONDS)[0]
                if self.fileno() in ready:
                    if not (data := self.read()):
                        return self.returncode
                    screen.write(data)
                    screen.flush()
                if 0 in ready:
                    if keys := os.read(0, CHUNK):
                        self.write(keys)
                    else:
                        sources.remove(0)
                # A shell that is still setting up its terminal loses this, so it is repeated.
                if not ready and 0 not in sources and not is_terminal:
                    self.write(END_OF_FILE)

    def close(self) -> None:
        """Leaves a job's own terminal running, for its `detach_timeout`."""
        self._line.hang_up()
        self._screen.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
