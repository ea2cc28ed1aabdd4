"""Gives the CPU time of awkward workloads in the simulator, at one size and at ten times that.

python bench/scaling.py target/release/allot [WORD]    # only the workloads with WORD in their name
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from simulate import simulate

Json = dict[str, Any]
ROUNDS = 3


def scenario(nodes: list[Json], jobs: list[Json], **settings: object) -> Json:
    allocation = {"name": "main", "queues": [], **settings}
    return {"nodes": nodes, "allocations": [allocation], "jobs": jobs}


def equal(count: int, **keys: object) -> list[Json]:
    return [{"name": "n", "count": count, "gpus": 8, "cpus": 64, "memory": "512Gi", **keys}]


def evictions(count: int) -> Json:
    dice = random.Random(1)
    low = {"priority": "low", "duration": "1d", "on_preempt": "end"}
    victims = [{**low, "stops_in": f"{dice.randrange(1, 25_000)}ms"} for _ in range(count)]
    array = {"at": 10, "priority": "high", "duration": 60, "array": f"1-{count}"}
    return scenario([{"name": "n", "cpus": count}], [*victims, array])


def selectors(count: int) -> Json:
    """Unrelated jobs come and go on 5,000 nodes, while these wait for the only one that they select."""
    rare = {"node_selector": {"kind": "rare"}, "gpus": 8, "duration": 1}
    waiting = [{**rare, "at": 1, "memory": f"{1000 + n}Mi"} for n in range(count)]
    others = [{"at": 10 + n, "duration": 5} for n in range(200)]
    node = {"name": "rare", "gpus": 8, "cpus": 1, "memory": "512Gi", "labels": {"kind": "rare"}}
    return scenario([*equal(5000), node], [{**rare, "duration": 1000}, *waiting, *others])


def pinned(count: int) -> Json:
    nodes = [{"name": f"n{n}", "gpus": 8, "labels": {"host": f"n{n}"}} for n in range(count)]
    busy = [{"gpus": 8, "duration": 1000 + n} for n in range(count)]
    waiting = [
        {"at": 1, "gpus": 8, "duration": 10, "node_selector": {"host": f"n{n}"}}
        for n in range(count)
    ]
    return scenario(nodes, busy + waiting)


def memories(order: str) -> Callable[[int], Json]:
    def make(count: int) -> Json:
        dice = random.Random(1)
        jobs = [
            {"memory": f"{size}Mi", "duration": dice.randrange(60, 600), "user": f"u{size % 5}"}
            for size in dice.sample(range(20_000, 200_000), count)
        ]
        return scenario(equal(10), jobs, order=order)

    return make


def users(count: int) -> Json:
    jobs = [{"gpus": 1, "duration": 100 + n % 97, "user": f"u{n}"} for n in range(count)]
    return scenario(equal(1), jobs, order="fair")


def strict(count: int) -> Json:
    dice = random.Random(1)
    jobs = [
        {
            "memory": f"{size}Mi",
            "duration": dice.randrange(60, 600),
            "user": f"u{dice.randrange(50)}",
        }
        for size in dice.sample(range(20_000, 200_000), count)
    ]
    return scenario(equal(10), jobs, order="fair", backfill=False)


def gang(part: float) -> Callable[[int], Json]:
    def make(count: int) -> Json:
        busy = [{"gpus": 8, "duration": 1000 + n * 7919 % count} for n in range(count)]
        whole = {"at": 1, "workers": int(count * part), "gpus": 8, "duration": 10}
        return scenario(equal(count), [*busy, whole])

    return make


def dependencies(count: int) -> Json:
    parents = [{"name": f"p{n}", "duration": 100 + n} for n in range(count)]
    array = {"duration": 10, "array": f"1-{count}", "after": [job["name"] for job in parents]}
    return scenario(equal(16), [*parents, array])


def mixture(count: int) -> Json:
    """Sizes, users, priorities, time limits and selectors all differ, under fair share and a limit."""
    dice = random.Random(1)

    def job() -> Json:
        seconds = dice.randrange(60, 3600)
        keys: Json = {
            "gpus": dice.choice([0, 1, 1, 2, 8]),
            "workers": dice.choice([1, 1, 1, 1, 4]),
            "cpus": dice.randrange(1, 16),
            "memory": f"{dice.randrange(1000, 100_000)}Mi",
            "user": f"u{dice.randrange(5)}",
            "priority": dice.choice(["low", "medium", "medium"]),
            "duration": seconds,
        }
        if dice.random() < 0.5:
            keys["time_limit"] = seconds + dice.randrange(1, 3600)
        if dice.random() < 0.2:
            keys["node_selector"] = {"rack": dice.choice("ab")}
        return keys

    nodes = [node for rack in "ab" for node in equal(20, name=rack, labels={"rack": rack})]
    limits = {"each_user": {"running_gpus": 128}}
    return scenario(nodes, [job() for _ in range(count)], order="fair", limits=limits)


WORKLOADS: dict[str, tuple[int, Callable[[int], Json]]] = {
    "An array evicts N jobs from one node": (25, evictions),
    "N jobs with a selector wait, on 5,000 nodes": (500, selectors),
    "A job is pinned to each of N busy nodes": (70, pinned),
    "N waiting jobs all differ in memory": (1000, memories("fifo")),
    "The same, under fair share": (1000, memories("fair")),
    "The same, with 50 users and no backfill": (1000, strict),
    "N jobs have a user each, under fair share": (400, users),
    "A gang waits for all of N nodes": (250, gang(1)),
    "A gang waits for half of N nodes": (250, gang(0.5)),
    "An array of N comes after N jobs": (100, dependencies),
    "A mixture of N jobs": (1000, mixture),
}


def cost(allot: Path, cluster: Json) -> float:
    results = [simulate(allot, cluster, ["--no-jobs"]) for _ in range(ROUNDS)]
    report = results[0].report
    if report["warnings"] or report["summary"]["unfinished"]:
        raise RuntimeError(f"not every job ran: {report}")
    return min(result.cpu_seconds for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument("word", nargs="?", default="")
    args = parser.parse_args()
    for name, (count, make) in WORKLOADS.items():
        if args.word in name:
            small, large = cost(args.allot, make(count)), cost(args.allot, make(10 * count))
            print(
                f"{name:45} N = {count:5}: {small:6.3f} s, ten times: {large:6.3f} s,"
                f" {large / small:5.1f} times the cost",
                flush=True,
            )


if __name__ == "__main__":
    main()
