"""Times a forecast on a live server, and what a client that asks in a loop does to job starts.

python bench/forecasts.py target/dist/allot
"""

import argparse
import random
import sys
import time
from pathlib import Path
from statistics import median

from api import Api, scratch_server
from processes import daemon

# A turn outlasts the rest that follows a forecast.
NODES, WAITING, SECONDS, ROUNDS = 1000, 10_000, 25, 5
CLUSTER = {
    "nodes": [{"name": "n", "count": NODES, "gpus": 8, "cpus": 64}, {"name": "side", "cpus": 4}],
    "allocations": [
        {"name": "side", "nodes": ["side"], "workspaces": ["default"]},
        {"name": "main", "size": {"gpus": 8 * NODES}, "workspaces": ["default"], "queues": []},
    ],
}
SLEEPER = {"command": ["sleep", "9999"], "allocation": "main"}
QUESTIONS = {
    "status": ("GET", f"/jobs/{NODES + WAITING}", None),
    "dry run": ("POST", "/jobs/dry-run", SLEEPER | {"gpus": 8}),
}


def starts_a_second() -> float:
    api, began, started = Api(), time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        job = api.call("POST", "/jobs", {"command": ["true"], "allocation": "side"})
        api.call("GET", f"/jobs/{job['id']}/wait")
        started += 1
    return started / (time.perf_counter() - began)


def measure(allot: Path) -> None:
    api, dice = Api(), random.Random(1)
    for number in range(NODES + WAITING):
        workers, gpus = (
            (1, 8) if number < NODES else dice.choice([(1, 1), (1, 2), (1, 4), (1, 8), (4, 8)])
        )
        size = {"workers": workers, "gpus": gpus, "time_limit": dice.randint(1800, 86_400)}
        api.call("POST", "/jobs", SLEEPER | size)
    for name, question in QUESTIONS.items():
        began = time.perf_counter()
        answer = api.call(*question)
        print(f"{name}: {time.perf_counter() - began:.2f} s, {answer['estimated_start_range']}")
    ratios: dict[str, list[float]] = {name: [] for name in QUESTIONS}
    before = starts_a_second()
    # The disk's speed drifts, so each turn is set against the two beside it.
    for name in list(QUESTIONS) * ROUNDS:
        with daemon([sys.executable, __file__, allot, "--ask", name]):
            rate = starts_a_second()
        after = starts_a_second()
        print(f"{name}: {rate:.0f} starts a second, between {before:.0f} and {after:.0f} alone")
        ratios[name].append(2 * rate / (before + after))
        before = after
    for name, found in ratios.items():
        print(f"{name}: median {median(found):.2f}, from {min(found):.2f} to {max(found):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument("--ask", choices=QUESTIONS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.ask:
        api = Api()
        while True:
            api.call(*QUESTIONS[args.ask])
    with scratch_server(args.allot, CLUSTER):
        measure(args.allot)


if __name__ == "__main__":
    main()
