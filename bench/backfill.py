"""Sets the default order beside strict first come, first served, on clusters from full to lightly loaded.

python bench/backfill.py target/dist/allot DATA
"""

import math
from collections.abc import Iterator
from pathlib import Path

from replays import GPUS
from simulate import Row, arguments, read_csv, simulate

VENUS = "helios-venus-slice/helios_venus_2vc_sept.csv"
HPC2N = "swf/HPC2N-2002-excerpt.swf"
NREL = "nrel-eagle-sample/sample_eagle_data.csv"
NO_LIMITS = ["--ignore-time-limits"]

# Each trace with its flags, the size of a node and the numbers of nodes.
TRACES: dict[str, tuple[str, list[str], Row, list[int]]] = {
    "Venus, two teams pooled": (VENUS, NO_LIMITS, {"gpus": GPUS}, [*range(18, 25), 26, 28]),
    "HPC2N": (HPC2N, [], {"cpus": 2}, [100, 120, 140, 170]),
    "HPC2N, no time limits": (HPC2N, NO_LIMITS, {"cpus": 2}, [100, 120, 140, 170]),
    "NREL": (NREL, [], {"cpus": 1}, [300, 400, 600, 900]),
    "NREL, no time limits": (NREL, NO_LIMITS, {"cpus": 1}, [300, 400, 600, 900]),
    "All of Venus": (
        "helios-venus-all/helios_venus_gpu_jobs.csv",
        NO_LIMITS,
        {"gpus": GPUS},
        [88, 96, 104, 112],
    ),
}
ITP = {"cluster01": [8, 14], "cluster02": [17, 22], "cluster03": [22, 40], "cluster06": [17, 30]}


def itp_jobs(path: Path) -> Iterator[Row]:
    for row in read_csv(path):
        gpus = int(row["num_gpu"])
        yield {
            "at": row["submission_time"],
            "duration": row["duration"],
            "workers": math.ceil(gpus / GPUS),
            "gpus": min(gpus, GPUS),
        }


def compare(allot: Path, nodes: Row, flags: list[str | Path], jobs: list[Row]) -> None:
    def waits(backfill: bool) -> tuple[float, float]:
        allocation = {"name": "main", "queues": [], "backfill": backfill}
        cluster = {"nodes": [{"name": "n", **nodes}], "allocations": [allocation]}
        summary = simulate(allot, cluster, ["--no-jobs", *flags], jobs).report["summary"]
        return summary["mean_wait"], summary["max_wait"]

    (strict_mean, strict_longest), (mean, longest) = waits(False), waits(True)
    print(
        f"  {nodes['count']:4} nodes: mean wait {mean:7.0f} s, {mean / strict_mean:.2f} of strict order's;"
        f" longest {longest:8.0f} s, {longest / strict_longest:.2f}",
        flush=True,
    )


def main() -> None:
    args = arguments(__doc__).parse_args()
    for name, (file, flags, node, counts) in TRACES.items():
        print(name)
        for count in counts:
            compare(args.allot, {**node, "count": count}, [*flags, "--trace", args.data / file], [])
    for team, counts in ITP.items():
        print(f"ITP, {team}")
        jobs = list(itp_jobs(args.data / f"microsoft-itp-2021/{team}.csv"))
        for count in counts:
            compare(args.allot, {"gpus": GPUS, "count": count}, [], jobs)


if __name__ == "__main__":
    main()
