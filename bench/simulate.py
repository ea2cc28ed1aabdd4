"""What the simulator's benchmarks share."""

import argparse
import csv
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = Mapping[str, str | int | float]


@dataclass
class Result:
    report: dict[str, Any]
    seconds: float
    peak_bytes: int
    cpu_seconds: float


def arguments(about: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument(
        "data", type=Path, help="the traces; docs/background/performance.md lists them"
    )
    return parser


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def simulate(
    allot: Path,
    cluster: Mapping[str, object],
    flags: Sequence[str | Path] = (),
    jobs: Iterable[Row] = (),
) -> Result:
    """Times the whole of `allot sim run`, reading and reporting included."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as errors:
        folder = Path(name)
        (folder / "cluster.yaml").write_text(json.dumps(cluster))
        command = [allot, "sim", "run", folder / "cluster.yaml", "--json", *flags]
        rows = iter(jobs)
        if first := next(rows, None):
            with (folder / "jobs.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, list(first))
                writer.writeheader()
                writer.writerow(first)
                writer.writerows(rows)
            command += ["--trace", folder / "jobs.csv"]
        with (folder / "report.json").open("w") as report:
            began = time.perf_counter()
            process = subprocess.Popen(command, stdout=report, stderr=errors)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(errors.read().decode())
        found = json.loads((folder / "report.json").read_text())
        return Result(found, seconds, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)
