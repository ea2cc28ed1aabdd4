"""Simulates placement by delay: against its baselines, against the optimum, and for its own time.

python bench/delays.py target/dist/allot DATA
"""

import itertools
import random
from pathlib import Path
from statistics import mean, median

import mixed_clusters
from mixed_clusters import Entry, World
from simulate import Result, arguments, simulate

ALPHAS = [f"dacs:{alpha}" for alpha in (0, 0.25, 0.5, 0.75, 1)]
PATIENT = "delay, patience 10m"
POLICIES = ["least-allocated", "defrag", "elasticfog", "tsra", "nas", "kcss", *ALPHAS]
POLICIES += ["dacs:auto", "delay", PATIENT]
JOBS = 300
NODES = 5000
# Far longer than a small case takes.
APART = 1_000_000


def run(allot: Path, case: Entry, policy: str, *flags: str) -> Result:
    settings = {"placement": "delay", "patience": "10m"} if policy == PATIENT else {}
    allocation = {"name": "main", "queues": [], "placement": policy, **settings}
    return simulate(allot, {**case, "allocations": [allocation]}, flags)


def completion(allot: Path, case: Entry, policy: str) -> float:
    summary = run(allot, case, policy, "--no-jobs").report["summary"]
    if summary["refused"] or summary["unfinished"]:
        raise RuntimeError(f"{policy} left jobs unrun")
    return float(summary["mean_completion"])


def compare(allot: Path, world: World, seeds: range) -> None:
    found: dict[str, list[float]] = {policy: [] for policy in POLICIES}
    for seed in seeds:
        dice = random.Random(seed)
        case = mixed_clusters.cluster(world, dice, dice.randint(3, 5), (1, 2))
        case["jobs"] = mixed_clusters.jobs(dice, case["nodes"], JOBS, dice.uniform(0.1, 0.4))
        for policy, times in found.items():
            times.append(completion(allot, case, policy))
    best = min(ALPHAS, key=lambda alpha: mean(found[alpha]))
    found["each cluster's best alpha"] = list(map(min, *(found[alpha] for alpha in ALPHAS)))
    print(f"{len(seeds)} clusters: mean completion; what delay saves over all, in the median")
    print(f"cluster, and in how many it is ahead. The best fixed alpha is {best}")
    for policy, times in found.items():
        ratios = [ours / theirs for ours, theirs in zip(found["delay"], times, strict=True)]
        saved, ahead = 1 - mean(found["delay"]) / mean(times), sum(it < 1 for it in ratios)
        print(f"  {policy:26}{mean(times):7.0f} s{saved:8.1%}{1 - median(ratios):8.1%}{ahead:5}")


def optimum(allot: Path, case: Entry) -> float:
    """The best of all ways to give each job a node, where it starts once there is room."""
    ways = itertools.product(case["nodes"], repeat=len(case["jobs"]))
    pinned = [
        job | {"at": job["at"] + way * APART, "node_selector": node["labels"]}
        for way, nodes in enumerate(ways)
        for job, node in zip(case["jobs"], nodes, strict=True)
    ]
    ended = run(allot, {**case, "jobs": pinned}, "pack").report["jobs"]
    times, count = [float(job["end"] - job["at"]) for job in ended], len(case["jobs"])
    return min(mean(times[first : first + count]) for first in range(0, len(times), count))


def against_optimum(allot: Path, world: World, seeds: range) -> None:
    cases = [mixed_clusters.small_case(world, random.Random(seed)) for seed in seeds]
    best = [optimum(allot, case) for case in cases]
    print(f"{len(cases)} small cases, above the optimum: mean, median, worst, cases within 10%")
    for policy in ["least-allocated", "dacs:0.5", "delay", PATIENT]:
        gaps = [completion(allot, it, policy) / b - 1 for it, b in zip(cases, best, strict=True)]
        close = sum(gap <= 0.1 for gap in gaps)
        print(f"  {policy:26}{mean(gaps):8.1%}{median(gaps):8.1%}{max(gaps):8.1%}{close:5}")


def time_decisions(allot: Path, world: World) -> None:
    """All arrive at once, so every transfer is still under way for those that follow."""
    dice = random.Random(0)
    case = mixed_clusters.cluster(world, dice, 5, (160, 160))
    case["nodes"], case["until"] = case["nodes"][:NODES], "1ms"
    drawn = [job | {"at": 0} for job in mixed_clusters.jobs(dice, case["nodes"], 5000, 1)]
    kinds = {
        "lone workers": [job for job in drawn if job["workers"] == 1],
        "gangs of 2 and 4": [job for job in drawn if job["workers"] > 1],
        "gangs of 64": [job | {"workers": 64} for job in drawn if job["workers"] > 1][:60],
    }
    clusters = {
        "mixed": case["nodes"],
        "equal": [node | {"speed": 1, "contention": 0.3} for node in case["nodes"]],
        "unlabelled": [node | {"labels": {}} for node in case["nodes"]],
    }
    print(f"{NODES} nodes: us for each worker beyond the same run under pack; with patience")
    for (cluster, nodes), (kind, jobs) in itertools.product(clusters.items(), kinds.items()):
        filled = {**case, "nodes": nodes, "jobs": jobs}
        plain, *ours = (
            median(run(allot, filled, policy, "--no-jobs").seconds for _ in range(3))
            for policy in ("pack", "delay", PATIENT)
        )
        each = [(it - plain) / sum(job["workers"] for job in jobs) * 1e6 for it in ours]
        print(f"  {cluster:12}{kind:18}{each[0]:7.0f}{each[1]:7.0f}")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--only", choices=["baselines", "optimum", "time"])
    args = parser.parse_args()
    allot, world = args.allot.resolve(), mixed_clusters.read_world(args.data)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    if args.only in (None, "baselines"):
        compare(allot, world, seeds)
    if args.only in (None, "optimum"):
        against_optimum(allot, world, seeds)
    if args.only in (None, "time"):
        time_decisions(allot, world)


if __name__ == "__main__":
    main()
