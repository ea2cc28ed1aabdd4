"""Replays InfiniteHBD's faults under the jobs of Venus, with and without probation.

python bench/faults.py target/dist/allot DATA
"""

import json
import random
import tempfile
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from simulate import arguments, simulate

# The trace names only those of its servers that had a fault.
SERVERS = 400
SMALL = ("no GPU", "part of a GPU", "1 GPU")
SETTINGS = {"no probation": "0s", "1 day": "1d", "7 days": "7d"}


def draw(events: list[dict[str, Any]], nodes: int, seed: int) -> list[dict[str, Any]]:
    """Gives each node the history of one of the trace's servers, picked at random."""
    faulty = sorted({event["node_id"] for event in events})
    servers = random.Random(seed).sample(faulty + [None] * (SERVERS - len(faulty)), nodes)
    names = {server: f"n{number}" for number, server in enumerate(servers)}
    return [it | {"node_id": names[it["node_id"]]} for it in events if it["node_id"] in names]


def replay(allot: Path, data: Path, nodes: int, faults: Path, probation: str) -> dict[str, float]:
    cluster = {
        "nodes": [{"name": f"n{number}", "gpus": 8} for number in range(nodes)],
        "allocations": [{"name": "main", "queues": [], "probation": probation}],
    }
    trace = data / "helios-venus-all/helios_venus_gpu_jobs.csv"
    flags: list[str | Path] = ["--no-jobs", "--trace", trace, "--faults", faults]
    summary = simulate(allot, cluster, [*flags, "--ignore-time-limits"]).report["summary"]
    sizes = {part["name"]: part["faults"] for part in summary["by_size"]}
    return {
        "GPU hours lost": summary["work_lost_to_faults"] / 3600,
        "failures of jobs of several GPUs": sum(n for it, n in sizes.items() if it not in SMALL),
        "failures of jobs of several nodes": sizes["9 to 32 GPUs"] + sizes["over 32 GPUs"],
        "all failures": summary["faults"],
        "mean wait, s": summary["mean_wait"],
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--nodes", type=int, default=128)
    parser.add_argument("--draws", type=int, default=20)
    args = parser.parse_args()
    events = json.loads((args.data / "infinitehbd/fault_trace.json").read_text())
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in SETTINGS}
    with tempfile.TemporaryDirectory() as folder:
        faults = Path(folder) / "faults.json"
        for seed in range(args.draws):
            faults.write_text(json.dumps(draw(events, args.nodes, seed)))
            for name, probation in SETTINGS.items():
                runs[name].append(replay(args.allot, args.data, args.nodes, faults, probation))
    base = runs["no probation"]
    print(f"Means of {args.draws} draws on {args.nodes} nodes; changes with their standard errors")
    for figure in base[0]:
        print(figure)
        whole = mean(run[figure] for run in base)
        for name, own in runs.items():
            changes = [(a[figure] - b[figure]) / whole for a, b in zip(own, base, strict=True)]
            error = stdev(changes) / len(changes) ** 0.5
            value = mean(run[figure] for run in own)
            print(f"  {name:14} {value:9.1f}  {mean(changes):+.1%} ± {error:.1%}")


if __name__ == "__main__":
    main()
