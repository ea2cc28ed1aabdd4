"""Sets `flow` beside `delay`: what placing a batch together saves, and what it costs.

python bench/batches.py target/dist/allot DATA
"""

import random
from pathlib import Path
from statistics import mean, median

import mixed_clusters
from delays import completion, run
from mixed_clusters import Entry, World
from simulate import arguments

SEEDS = range(50)


def batch(dice: random.Random, nodes: list[Entry], count: int, gpus: int) -> list[Entry]:
    """Jobs of one size that come into line at one moment, as a stage of a pipeline does."""
    stores = [node["name"] for node in dice.sample(nodes, max(2, len(nodes) // 4))]
    size = {"gpus": gpus, "cpus": 8 * gpus, "after": "gate"}
    timings = [mixed_clusters.timing(dice, stores) | size for _ in range(count)]
    return [{"name": "gate", "duration": 1}, *timings]


def savings(allot: Path, world: World) -> None:
    print(f"{len(SEEDS)} clusters: mean completion under delay and flow; saved; clusters ahead")
    batches = [(gpus, fill) for gpus in (8, 2) for fill in (0.1, 0.5, 1.0, 3.0)]
    for gpus, fill in [*batches, (0, 0.3)]:
        times: dict[str, list[float]] = {"delay": [], "flow": []}
        for seed in SEEDS:
            dice = random.Random(seed)
            case = mixed_clusters.cluster(world, dice, dice.randint(3, 5), (1, 2))
            nodes = case["nodes"]
            if gpus:
                case["jobs"] = batch(dice, nodes, round(fill * len(nodes) * 8 / gpus), gpus)
            else:
                case["jobs"] = mixed_clusters.jobs(dice, nodes, 300, fill)
            for policy, found in times.items():
                found.append(completion(allot, case, policy))
        alone, together = (mean(found) for found in times.values())
        ahead = sum(flow < delay for delay, flow in zip(*times.values(), strict=True))
        name = f"{gpus}-GPU jobs, {fill:.0%} of the room" if gpus else "mixed jobs, one by one"
        print(f"  {name:32}{alone:7.0f} s{together:7.0f} s{1 - together / alone:8.1%}{ahead:5}")


def costs(allot: Path, world: World) -> None:
    policies = ["delay", "flow", "flow:1s"]
    print(f"ms to place a batch, beyond the same run under pack: {', '.join(policies)}")
    for count, jobs in [(100, 100), (1000, 250), (5000, 250)]:
        dice = random.Random(0)
        case = mixed_clusters.cluster(world, dice, 5, (count // 30, count // 30))
        case["nodes"], case["until"] = case["nodes"][:count], "3s"
        case["jobs"] = batch(dice, case["nodes"], jobs, 8)
        plain, *ours = (
            median(run(allot, case, policy, "--no-jobs").seconds for _ in range(9))
            for policy in ["pack", *policies]
        )
        spent = "".join(f"{(it - plain) * 1000:8.0f}" for it in ours)
        print(f"  {jobs} jobs on {len(case['nodes']):4} nodes{spent}")


def main() -> None:
    args = arguments(__doc__).parse_args()
    allot, world = args.allot.resolve(), mixed_clusters.read_world(args.data)
    savings(allot, world)
    costs(allot, world)


if __name__ == "__main__":
    main()
