"""Replays SenseTime's Venus cluster with and without backfill, and Microsoft's ITP with borrowing.

python bench/replays.py target/dist/allot DATA
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from simulate import Row, arguments, read_csv, simulate

GPUS = 8
VENUS_TEAMS = {"vcvGl": 20, "vcvlY": 2}
ITP_TEAMS = {
    f"cluster{n:02}": size for n, size in enumerate([8, 17, 22, 92, 8, 17, 48, 9, 8, 8], 1)
}


def divided(teams: Mapping[str, int], **settings: object) -> dict[str, object]:
    """A queue for each team, on so many nodes of its own."""
    queues = [
        {"name": team, "size": {"gpus": GPUS * nodes}, "workspaces": [team]}
        for team, nodes in teams.items()
    ]
    return {
        "nodes": [{"name": "n", "count": sum(teams.values()), "gpus": GPUS}],
        "allocations": [{"name": "main", "queues": queues, **settings}],
        "workspaces": [{"name": team, "default_queue": team} for team in teams],
    }


def print_runs(title: str, runs: Mapping[str, Mapping[str, Any]]) -> None:
    """Waits are also given as parts of the first run's."""
    print(title)
    base = next(iter(runs.values()))
    for name, run in runs.items():
        print(
            f"  {name:22} mean completion {run['mean_completion']:7.0f} s"
            f"  mean wait {run['mean_wait']:7.0f} s ({base['mean_wait'] / run['mean_wait']:5.1f}x lower)"
            f"  longest {run['max_wait']:7.0f} s ({run['max_wait'] / base['max_wait']:.2f}x)"
        )


SETTINGS: dict[str, dict[str, object]] = {
    "pack, no backfill": {"placement": "pack", "backfill": False},
    "pack, backfill": {"placement": "pack"},
    "defrag, no backfill": {"backfill": False},
    "defrag, backfill": {},
}


def venus(allot: Path, data: Path) -> None:
    def flags(trace: str) -> Sequence[str | Path]:
        return ["--no-jobs", "--ignore-time-limits", "--trace", data / trace]

    def pooled(**settings: object) -> dict[str, object]:
        allocation = {"name": "main", "queues": [], **settings}
        return {"nodes": [{"name": "n", "count": 96, "gpus": GPUS}], "allocations": [allocation]}

    part = flags("helios-venus-slice/helios_venus_2vc_sept.csv")
    whole = flags("helios-venus-all/helios_venus_gpu_jobs.csv")
    print_runs(
        "Venus, two teams apart",
        {
            name: simulate(allot, divided(VENUS_TEAMS, **settings), part).report["summary"]
            for name, settings in SETTINGS.items()
        },
    )
    print_runs(
        "All of Venus on 96 nodes",
        {
            name: simulate(allot, pooled(**settings), whole).report["summary"]
            for name, settings in SETTINGS.items()
        },
    )
    seconds = median(simulate(allot, pooled(), whole).seconds for _ in range(5))
    print(f"  the last took {seconds:.2f} s (median of 5)")


def itp_jobs(data: Path) -> Iterator[Row]:
    for team in ITP_TEAMS:
        for row in read_csv(data / f"microsoft-itp-2021/{team}.csv"):
            gpus = int(row["num_gpu"])
            yield {
                "workspace": team,
                "at": row["submission_time"],
                "duration": row["duration"],
                "workers": math.ceil(gpus / GPUS),
                "gpus": min(gpus, GPUS),
                "checkpoint_every": "30m",
            }


def itp(allot: Path, data: Path) -> None:
    static, borrowing = (
        simulate(allot, divided(ITP_TEAMS, borrow=borrow), ["--no-jobs"], itp_jobs(data)).report[
            "summary"
        ]
        for borrow in (False, True)
    )
    print_runs("ITP, ten teams", {"static partitions": static, "borrowing": borrowing})
    for before, after in zip(static["by_workspace"], borrowing["by_workspace"], strict=True):
        print(
            f"    {before['name']}  mean wait {before['mean_wait']:8.1f} s to {after['mean_wait']:6.1f} s"
            f"  completion {before['mean_completion']:7.0f} s to {after['mean_completion']:7.0f} s"
        )
    print(
        f"  borrowing cost {borrowing['preemptions']} evictions"
        f" and {borrowing['work_lost'] / 3600:.0f} GPU hours"
    )


def main() -> None:
    args = arguments(__doc__).parse_args()
    venus(args.allot, args.data)
    itp(args.allot, args.data)


if __name__ == "__main__":
    main()
