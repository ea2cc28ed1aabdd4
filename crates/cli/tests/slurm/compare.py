"""Runs cases through the sbatch, srun and so on that are first on PATH, and compares the answers.

    scripts/test-slurm run DIR python3 crates/cli/tests/slurm/compare.py record [NAME...]
    python3 crates/cli/tests/slurm/compare.py check [NAME...]

A NAME may hold `*`. The cluster must be idle, and have the nodes that scripts/test-slurm makes:
n1 (feature `fast`) and n2 (`slow`), each with 16 CPUs, 64 GiB and 4 GPUs of type a100.
"""

import argparse
import difflib
import fnmatch
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import headers
import scripted
import sizes
from case import Answer, Case, Company, Place

ANSWERS = Path(__file__).with_name("answers.json")
# Each entry names cases in which allot answers otherwise, says why, and has allot's answers.
DEPARTURES = Path(__file__).with_name("departures.json")
# So many cases of the kind that keeps jobs running fit the nodes together.
AT_ONCE = 8


def default_partition() -> str:
    listed = subprocess.getoutput("sinfo -h -o %P")
    return next((name[:-1] for name in listed.split() if name.endswith("*")), "default")


def run_all(cases: list[Case], patience: float) -> Iterator[tuple[Case, Answer]]:
    partition = default_partition()
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "CUDA_"))
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:

        def run(case: Case) -> tuple[Case, Answer]:
            folder = Path(root).resolve() / case.name
            folder.mkdir()
            place = Place(folder, partition, inherited | {"LC_ALL": "C"}, patience)
            return case, case.run(place)

        for company in Company:
            with ThreadPoolExecutor(1 if company is Company.NONE else AT_ONCE) as pool:
                yield from pool.map(run, [case for case in cases if case.company is company])


def report(case: Case, expected: list[str], answer: Answer) -> None:
    print(f"=== {case.name}")
    for line in case.source.splitlines():
        print(f"    {line}")
    for line in difflib.unified_diff(expected, answer.lines, "Slurm", "here", lineterm="", n=2):
        print(line)
    for line in answer.remarks.splitlines()[-12:]:
        print(f"stderr: {line}")
    print(flush=True)


def record(cases: list[Case], kept: dict[str, list[str]], patience: float) -> int:
    unfinished = 0
    for case, answer in run_all(cases, patience):
        if answer.finished:
            kept[case.name] = answer.lines
        else:
            report(case, [], answer)
            unfinished += 1
    rows = [f"{json.dumps(name)}: {json.dumps(kept[name])}" for name in sorted(kept)]
    ANSWERS.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(f"recorded {len(cases) - unfinished} of {len(cases)} cases")
    return 1 if unfinished else 0


def check(cases: list[Case], recorded: dict[str, list[str]], patience: float) -> int:
    began = time.monotonic()
    different = []
    for case, answer in run_all(cases, patience):
        expected = recorded.get(case.name, ["(nothing is recorded)"])
        if answer.lines != expected:
            report(case, expected, answer)
            different.append(case.name)
    took = time.monotonic() - began
    print(f"{len(cases) - len(different)} of {len(cases)} cases agree, in {took:.0f} s")
    if different:
        print("different:", *different)
    return 1 if different else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["record", "check", "list"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--patience", type=float, default=90, help="seconds for one case")
    parser.add_argument(
        "--departures", action="store_true", help="expect allot's answers where they differ"
    )
    args = parser.parse_args()

    every = [*scripted.cases(), *sizes.cases(), *headers.cases()]
    names = [case.name for case in every]
    assert len(set(names)) == len(names), "two cases have one name"
    chosen = set() if args.names else set(names)
    for pattern in args.names:
        chosen.update(fnmatch.filter(names, pattern) or parser.error(f"no case is {pattern}"))
    cases = [case for case in every if case.name in chosen]
    if args.action == "list":
        print(*(case.name for case in cases), sep="\n")
        return 0
    if not shutil.which("sbatch"):
        parser.error("there is no sbatch on PATH")
    stored = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
    recorded = {name: stored[name] for name in names if name in stored}
    for departure in json.loads(DEPARTURES.read_text()) if args.departures else []:
        for name, answer in departure["answers"].items():
            assert recorded[name] != answer, f"{name} is no departure"
            recorded[name] = answer
    return (record if args.action == "record" else check)(cases, recorded, args.patience)


if __name__ == "__main__":
    sys.exit(main())
