"""Runs the packing protocol of FGD (Weng et al., USENIX ATC 2023) beside its published results.

python bench/packing.py target/dist/allot DATA
"""

import random
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean

import alibaba
from simulate import arguments, read_csv, simulate

DEMANDS = (100, 130)
FIRST_SEED = 42


@dataclass
class Packing:
    allocated: dict[int, float]
    """Percent of the GPUs, by the percent that had been asked for."""
    turned_away_early: Counter[int]
    """Pods that found no room before 90% had been asked for, by their whole GPUs."""


def offered(pods: list[alibaba.Pod], capacity: int, dice: random.Random) -> list[alibaba.Pod]:
    """The list shuffled, and then cut or drawn from until it asks for 130% of the GPUs."""
    target = capacity * max(DEMANDS) // 100
    chosen = dice.sample(pods, len(pods))
    total = sum(pod.milli_gpus for pod in chosen)
    while total > target:
        total -= chosen.pop().milli_gpus
    while total + min((pod := dice.choice(pods)).milli_gpus, 1000) <= target:
        chosen.append(pod)
        total += pod.milli_gpus
    return chosen


def pack(allot: Path, data: Path, placement: str | None, name: str, seed: int) -> Packing:
    dice = random.Random(seed)
    nodes = alibaba.nodes(data)
    dice.shuffle(nodes)
    capacity = alibaba.milli_gpus(nodes)
    pods = offered(alibaba.pods(data, name), capacity, dice)
    jobs = ({**pod.job(), "duration": "1d", "max_wait": 0} for pod in pods)
    cluster = {"nodes": nodes, "allocations": [{"name": "main", "placement": placement}]}
    statuses = simulate(allot, cluster, jobs=jobs).report["jobs"]

    packing, asked, held = Packing({}, Counter()), 0, 0
    for pod, status in zip(pods, statuses, strict=True):
        asked += pod.milli_gpus
        if status["attempts"]:
            held += pod.milli_gpus
        elif asked < 0.9 * capacity:
            packing.turned_away_early[pod.milli_gpus // 1000] += 1
        for demand in DEMANDS:
            if asked * 100 <= demand * capacity:
                packing.allocated[demand] = 100 * held / capacity
    return packing


def published(data: Path) -> dict[str, dict[int, float]]:
    runs = defaultdict(list)
    for row in read_csv(data / "fgd-expected-results/analysis_allo_discrete.csv"):
        if row["sc_policy"].endswith("FGD"):
            runs[row["workload"].removeprefix("openb_pod_list_")].append(row)
    return {
        name: {demand: mean(float(row[str(demand)]) for row in rows) for demand in DEMANDS}
        for name, rows in runs.items()
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--placement", help="the default is allot's own")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    fgd, ours = published(args.data), {}

    def cells(own: dict[int, float], theirs: dict[int, float]) -> str:
        return "".join(f"{own[d]:8.2f}{theirs[d]:7.2f}{own[d] - theirs[d]:+7.2f}" for d in DEMANDS)

    heading = "".join(f"{f'at {demand}%':>8}{'FGD':>7}{'':7}" for demand in DEMANDS)
    print(f"{'':12}{heading}  turned away before 90%, by whole GPUs")
    with ProcessPoolExecutor() as pool:
        for name, theirs in fgd.items():
            once = partial(pack, args.allot, args.data, args.placement, name)
            runs = list(pool.map(once, range(FIRST_SEED, FIRST_SEED + args.seeds)))
            ours[name] = {d: mean(run.allocated[d] for run in runs) for d in DEMANDS}
            early = sum((run.turned_away_early for run in runs), Counter[int]())
            away = ", ".join(f"{n / len(runs):.1f} of {gpus}" for gpus, n in sorted(early.items()))
            print(f"{name:12}{cells(ours[name], theirs)}  {away or 'none'}", flush=True)
    means = [{d: mean(row[d] for row in it.values()) for d in DEMANDS} for it in (ours, fgd)]
    print(f"{'mean':12}{cells(*means)}")


if __name__ == "__main__":
    main()
