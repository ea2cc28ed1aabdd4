"""Cases whose one job reports its size."""

import enum
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from case import Answer, Case, Company, Place

BODY = """\
env >variables
scontrol show job "$SLURM_JOB_ID" >shown
srun sh -c 'echo "$SLURM_NODEID $CUDA_VISIBLE_DEVICES"' >tasks
touch reported
"""
# Libraries take the mere presence of these for a request.
ASKED = [
    "NTASKS",
    "NTASKS_PER_NODE",
    "CPUS_PER_TASK",
    "CPUS_PER_GPU",
    "GPUS",
    "GPUS_PER_NODE",
    "GPUS_PER_TASK",
]
MEMORY = ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"]


class Fixed(enum.IntEnum):
    """How much the request settles. The rest is the scheduler's choice, and is not compared."""

    TOTALS = enum.auto()
    NODES = enum.auto()
    EACH_NODE = enum.auto()


@dataclass(frozen=True)
class Request:
    header: str = "#!/bin/sh\n"
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    fixed: Fixed = Fixed.EACH_NODE
    # Each site has its own defaults for these, so they count only where they are asked for.
    cpus: bool = True
    memory: bool = False
    limit: bool = False

    def case(self, name: str, company: Company = Company.ANY) -> Case:
        settings = [f"{name}={value}" for name, value in self.variables.items()]
        command = shlex.join([*settings, "sbatch", *self.arguments, "job.sh"])
        shown = [repr(line)[1:-1] if not line.isprintable() else line for line in self.lines()]
        return Case(name, company, "\n".join([command, *shown]), self.run)

    def lines(self) -> list[str]:
        return self.header.removesuffix("\n").split("\n")

    def run(self, place: Place) -> Answer:
        script = self.header.replace("PARTITION", place.partition) + BODY
        (place.folder / "job.sh").write_bytes(script.encode(errors="surrogateescape"))
        sent = place.call("sbatch", "--parsable", *self.arguments, "job.sh", **self.variables)
        if sent.returncode:
            return Answer([f"exit {sent.returncode}"], sent.stderr)
        if not reported(place, sent.stdout.strip()):
            place.call("scancel", sent.stdout.strip())
            return Answer(["(no report)"], sent.stderr + output(place), finished=False)
        return Answer(self.describe(place), sent.stderr + output(place))

    def describe(self, place: Place) -> list[str]:
        def read(name: str) -> str:
            return (place.folder / name).read_text(errors="replace")

        def shown(pattern: str) -> str:
            found = re.search(pattern, read("shown"))
            return found[1] if found else "?"

        variables = dict(re.findall(r"^SLURM_(\w+)=(.*)", read("variables"), re.MULTILINE))
        tasks = [re.findall(r"[^ ,]+", line) or ["?"] for line in read("tasks").splitlines()]
        gpus = {(node, gpu) for node, *seen in tasks for gpu in seen}
        size = {
            "tasks": self.spread(list(Counter(node for node, *_ in tasks).values())),
            "gpus": self.spread(list(Counter(node for node, _ in gpus).values())),
        }
        if self.fixed >= Fixed.NODES:
            size["nodes"] = variables.get("JOB_NUM_NODES", "?")
        if gpus and (self.fixed is Fixed.EACH_NODE or "GPUS_PER_TASK" in variables):
            size["a task sees"] = "/".join(sorted({str(len(seen)) for _, *seen in tasks}))
        if self.cpus:
            size["cpus"] = self.spread(expand(variables.get("JOB_CPUS_PER_NODE", "")))
        if self.memory:
            size["MiB"] = mebibytes(shown(r"TRES=\S*mem=([\d.]+[MGT])"))
        if self.limit:
            size["limit"] = shown(r"TimeLimit=(\S+)")
        names = ["JOB_NAME", *ASKED, *(MEMORY if self.memory else [])]
        return [
            ", ".join(f"{what} {value}" for what, value in size.items()),
            " ".join(f"{name}={variables[name]}" for name in names if name in variables),
        ]

    def spread(self, counts: list[int]) -> str:
        if counts and self.fixed is Fixed.EACH_NODE:
            return "+".join(map(str, sorted(counts, reverse=True)))
        return str(sum(counts))


def reported(place: Place, job: str) -> bool:
    report = place.folder / "reported"
    deadline = time.monotonic() + place.patience
    # Looking for the file is far cheaper than asking whether the job has died.
    while time.monotonic() < deadline:
        for _ in range(100):
            if report.exists():
                return True
            time.sleep(0.01)
        if not place.call("squeue", "-h", "-j", job).stdout:
            break
    return report.exists()


def output(place: Place) -> str:
    return "".join(file.read_text(errors="replace") for file in place.folder.glob("*.out"))


def expand(counts: str) -> list[int]:
    """Reads a list such as `4(x2),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def mebibytes(amount: str) -> str:
    if amount[-1] not in "MGT":
        return amount
    return str(round(float(amount[:-1]) * 1024 ** "MGT".index(amount[-1])))


EXACT = """
--nodes=1
-N2
-N2 -n1
-N2 -n2
-N1 -n5 -c3
-c4
-N2 -c4
-n2 -c9
-n4 -c8
--ntasks-per-node=3
-N2 --ntasks-per-node=3 -c2
-n4 --ntasks-per-node=2
-n4 --ntasks-per-node=2 --gpus-per-task=1
-N2 -n4 --ntasks-per-node=2
--gres=gpu
--gres=gpu:0
--gres=none
--gres=gpu:a100:2
-N2 --gres=gpu:2 -c2
-N2 --gpus-per-node=a100:2
-N1 -n4 --gres=gpu:2
-N1 --gpus=a100:3
-N2 --gpus=2
--gpus=8
--gpus=4 --gpus-per-node=2
-N2 --gpus-per-task=2
-n8 --gpus-per-task=1
-n2 --gpus-per-task=3
-N2 --ntasks-per-node=2 --gpus-per-task=2 -c3
-N2 --gpus-per-node=2 --gpus-per-task=1
-N1 --gpus=2 --ntasks-per-gpu=2
-N2 --gres=gpu:2 --ntasks-per-gpu=1
-N1 --gpus=2 --cpus-per-gpu=3
-N2 --gres=gpu:2 --cpus-per-gpu=3
-N1 -n2 --gpus-per-task=1 --cpus-per-gpu=3
--mincpus=4
--mem=2G -N2
--mem=1500000K
--mem-per-cpu=1G -N1 -n2 -c3
--mem-per-gpu=1G -N2 --gres=gpu:2
-wn1,n2
-wn2 -N2
-t0
-t5:01
-t1-2
-t100:99:99
-tUNLIMITED
"""
ON_SO_MANY_NODES = """
-N2 -n3
-N2 -n4 -c2
-N2 -n20
-N2 --gpus=4
-N2 -n4 --gpus-per-task=1
-N2 --gpus=4 --ntasks-per-node=2
-n17
-n6 --gpus-per-task=1
--gpus=6
"""
ON_ANY_NODES = """
-n4
-n3 -c6
-n4 --mem-per-cpu=20G
-n3 --gpus-per-task=1
--gpus=4 --gpus-per-task=2
-n4 --ntasks-per-gpu=2
-N1-2 -n4
"""
# Slurm spreads these over the nodes if it must, so nothing else may be running.
ON_IDLE_NODES = """
--gpus=2
-n4 --gres=gpu:2
--gpus=4 --ntasks-per-node=2
"""
REFUSED = """
-c17
-N1 -n17
--gres=gpu:5
--gres=gpu:v100:1
--gres=tape:1
--gres=gpu=2
--mem=65G
--mem=1.5G
--mem=1G --mem-per-cpu=1G
--mem-per-gpu=1G
-N1 -n4 --ntasks-per-node=2
-N2 --gpus=1
-n2 --gpus=4 --gpus-per-task=1
-c2 --gpus=1 --cpus-per-gpu=2
--ntasks-per-gpu=2
-N2-1
-Ntwo
-n0
-c0
-t1h
"""


def cases() -> Iterator[Case]:
    for lines, fixed, company in (
        (EXACT + REFUSED, Fixed.EACH_NODE, Company.ANY),
        (ON_SO_MANY_NODES, Fixed.NODES, Company.ANY),
        (ON_ANY_NODES, Fixed.TOTALS, Company.ANY),
        (ON_IDLE_NODES, Fixed.EACH_NODE, Company.NONE),
    ):
        for line in filter(None, lines.splitlines()):
            request = Request(
                arguments=line.split(),
                fixed=fixed,
                cpus="gpu" not in line or bool(re.search(r"(^| )-c|cpus", line)),
                memory="--mem" in line,
                limit=line.startswith("-t"),
            )
            yield request.case("size-" + re.sub(r"(^| )-+", "_", line)[1:], company)
