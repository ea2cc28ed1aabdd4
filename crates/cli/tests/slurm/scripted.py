"""The cases that are shell functions in cases/. What one prints, normalised, is its answer."""

import contextlib
import os
import pwd
import re
import signal
import subprocess
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from case import Answer, Case, Company, Place

HERE = Path(__file__).resolve().parent
USER = pwd.getpwuid(os.getuid()).pw_name
# A job's id may be any small number, so it is known only by what comes before it.
BEFORE_ID = r"(?:job |JobId=|JOB_?ID=|slurm-|@)"


def swap(row: str, found: re.Match[str], new: str) -> str:
    """Replaces a word of a table's row, and keeps the columns where they were."""
    before, after = row[: found.start()], row[found.end() :]
    spare = len(found[0]) - len(new)
    if before.endswith("  "):
        return before.rstrip(" ").ljust(len(before) + spare) + new + after
    if padded := re.match(r"([^ ]*)(  +)(.*)", after):
        after = padded[1] + " " * (len(padded[2]) + spare) + padded[3]
    return before + new + after


def normalise(line: str, place: Place, ids: dict[str, str], unique: str) -> str:
    line = line.replace(str(place.folder), "FOLDER").replace(unique, "UNIQUE")
    line = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "YYYY-MM-DDThh:mm:ss", line)
    line = re.sub(r"CANCELLED by \d+", "CANCELLED", line).replace("CANCELLED+", " CANCELLED")
    line = line.replace("n1,n2", "n[1-2]")
    line = re.sub(rf"({BEFORE_ID})(\d+)", lambda m: m[1] + ids.get(m[2], m[2]), line)
    if not line.startswith("|"):
        return re.sub(rf"(?<==){re.escape(place.partition)}$", "default", line)
    if first := re.compile(r"\d+").match(line, len(line) - len(line[1:].lstrip())):
        line = swap(line, first, ids.get(first[0], first[0]))
    for old, new in ((place.partition, "default"), (USER[:8], "user")):
        for found in reversed(list(re.finditer(rf"\b{re.escape(old)}\b", line))):
            line = swap(line, found, new)
    return line


def run(file: Path, function: str, place: Place) -> Answer:
    unique = uuid.uuid4().hex
    variables = {
        "HELPERS": str(HERE / "helpers.sh"),
        "PARTITION": place.partition,
        "UNIQUE": unique,
        "USER": USER,
    }
    out, err, known = (place.folder / name for name in (".stdout", ".stderr", ".ids"))
    known.touch()
    with out.open("w") as stdout, err.open("w") as stderr:
        shell = subprocess.Popen(
            ["bash", "-c", f'. "$HELPERS"; . "$0"; {function}', file],
            cwd=place.folder,
            env=place.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    with contextlib.suppress(subprocess.TimeoutExpired):
        shell.wait(place.patience)
    finished = shell.returncode is not None
    if not finished:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    ids = {row[2:]: row[0] for row in known.read_text().splitlines() if row[2:]}
    if ids:
        place.call("scancel", *ids)
    printed = out.read_text(errors="replace").splitlines()
    lines = [normalise(line, place, ids, unique) for line in printed]
    return Answer(lines if finished else [*lines, "(stuck)"], err.read_text("latin-1"), finished)


def cases() -> Iterator[Case]:
    for file in sorted((HERE / "cases").glob("*.sh")):
        text = file.read_text()
        (company,) = re.findall(r"^# Company: (\w+)$", text, re.MULTILINE)
        for found in re.finditer(r"^(case_(\w+))\(\) \{\n.*?^\}$", text, re.MULTILINE | re.DOTALL):
            name = f"{file.stem}-{found[2].replace('_', '-')}"
            yield Case(name, Company[company.upper()], found[0], partial(run, file, found[1]))
