"""Times sbatch's answer, and a step inside a job, beside Slurm's, as the waiting jobs grow tenfold.

scripts/test-slurm up DIR
scripts/test-slurm run DIR python3 bench/slurm.py target/dist/allot

Without a path to allot it times Slurm alone. The cluster must be idle.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from processes import daemon, run, wait_until

ROUNDS = 30
# The job runs a step for each line that it is sent, and answers with the microseconds taken.
STEPS = """#!/bin/bash
while read -r _; do
    began=${EPOCHREALTIME/[.,]/}
    srun true </dev/null || exit
    echo $((${EPOCHREALTIME/[.,]/} - began))
done <asked >answered
"""


@dataclass
class System:
    commands: Path
    folder: Path
    node: str = ""

    def call(self, program: str, *arguments: str) -> str:
        environment = os.environ | {"PATH": f"{self.commands}:{os.environ['PATH']}"}
        command = [str(self.commands / program), *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=environment, text=True)

    def submit(self, *arguments: str) -> str:
        return self.call("sbatch", "--parsable", "-J", "bench", *arguments).strip()

    def add_waiting(self) -> str:
        """The job wants the whole of a node that is in use, so the scheduler must weigh it."""
        return self.submit("-o", "/dev/null", "--exclusive", "-w", self.node, "--wrap", "true")

    def time_sbatch(self) -> float:
        began = time.perf_counter()
        job = self.add_waiting()
        took = time.perf_counter() - began
        self.call("scancel", job)
        return took

    @contextlib.contextmanager
    def stepping(self) -> Iterator[Callable[[], float]]:
        """Runs a job, and gives a way to time one step in it."""
        (self.folder / "steps.sh").write_text(STEPS)
        os.mkfifo(self.folder / "asked")
        os.mkfifo(self.folder / "answered")
        job = self.submit("steps.sh")
        try:
            wait_until(lambda: self.call("squeue", "-h", "-j", job, "-o", "%t") == "R\n", "the job")
            self.node = self.call("squeue", "-h", "-j", job, "-o", "%N").strip()
            with open(self.folder / "asked", "w") as ask, open(self.folder / "answered") as answer:

                def time_step() -> float:
                    print(file=ask, flush=True)
                    return int(answer.readline()) / 1e6

                try:
                    yield time_step
                finally:
                    # These would all start once the node was free.
                    self.call("scancel", "-n", "bench", "-t", "PENDING")
        finally:
            self.call("scancel", job)


def compare(what: str, cases: Mapping[str, Callable[[], float]]) -> None:
    """The cases take turns, so that each meets the same noise."""
    rounds = [[case() for case in cases.values()] for _ in range(ROUNDS)]
    columns = list(zip(*rounds, strict=True))
    for name, times in zip(cases, columns, strict=True):
        median = statistics.median(times)
        ratio = median / statistics.median(columns[0])
        print(
            f"{what}, {name}: median {median * 1e3:.1f} ms, "
            f"worst {max(times) * 1e3:.1f} ms, ratio {ratio:.2f}"
        )


@contextlib.contextmanager
def serving(allot: Path, folder: Path) -> Iterator[Path]:
    """Starts allot on this machine, and gives the folder of its Slurm commands."""
    os.environ["ALLOT_HOME"] = str(folder / "home")
    (folder / "bin").mkdir()
    with daemon([allot, "serve", "--listen", "127.0.0.1:0"]):
        wait_until((folder / "home/server.json").exists, "allot")
        run([allot, "slurm", "link", folder / "bin"])
        yield folder / "bin"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, nargs="?")
    parser.add_argument("--waiting", type=int, default=100, help="the smaller number of jobs")
    args = parser.parse_args()
    sbatch = shutil.which("sbatch") or parser.error("run this under scripts/test-slurm")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        systems = {"Slurm": System(Path(sbatch).parent, folder / "slurm")}
        if args.allot:
            commands = stack.enter_context(serving(args.allot.resolve(), folder))
            systems["allot"] = System(commands, folder / "allot")
        for system in systems.values():
            system.folder.mkdir()
        steps = {name: stack.enter_context(system.stepping()) for name, system in systems.items()}
        answers = {name: system.time_sbatch for name, system in systems.items()}
        for before, waiting in ((0, args.waiting), (args.waiting, args.waiting * 10)):
            for system in systems.values():
                for _ in range(waiting - before):
                    system.add_waiting()
            compare(f"sbatch with {waiting} waiting", answers)
            compare(f"step with {waiting} waiting", steps)


if __name__ == "__main__":
    main()
