"""What every kind of case has in common."""

import enum
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


class Company(enum.Enum):
    """The cases that may run beside one. Each group runs after the one before."""

    # It has one job at a time, which ends unaided, so it can queue behind anything.
    ANY = enum.auto()
    # It keeps a few small jobs running until another starts, so nothing large may queue.
    SMALL = enum.auto()
    # Its answer depends on what is free.
    NONE = enum.auto()


@dataclass(frozen=True)
class Place:
    folder: Path
    partition: str
    environment: dict[str, str]
    patience: float

    def call(self, *command: str, **variables: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=self.patience,
            check=False,
        )


@dataclass(frozen=True)
class Answer:
    lines: list[str]
    # These are shown beside a difference, and never compared.
    remarks: str = ""
    finished: bool = True


@dataclass(frozen=True)
class Case:
    name: str
    company: Company
    source: str
    run: Callable[[Place], Answer]
