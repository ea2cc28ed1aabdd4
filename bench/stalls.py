"""Times a bystander's `allot run` on a live server, while another team does something awkward.

python bench/stalls.py target/release/allot [WORD]    # only the cases with WORD in their name
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from api import Api, scratch_server
from processes import wait_until

Json = dict[str, Any]
Work = Callable[[], object]
SLEEP = {"command": ["sleep", "3600"]}
TRUE = {"command": ["true"]}


class Team:
    """The workspace whose work is awkward."""

    def __init__(self, allot: Path) -> None:
        self.allot = allot

    def run(self, *words: str) -> str:
        # In a checkout each submission would also ask git for its state.
        done = subprocess.run(
            [self.allot, *words], cwd="/", check=True, text=True, capture_output=True
        )
        return done.stdout.strip()

    def submit(self, *jobs: Json) -> list[str]:
        api = Api()
        return [api.call("POST", "/jobs", {"workspace": "busy", **job})["id"] for job in jobs]

    def fill(self, count: int, **keys: object) -> None:
        self.submit({**SLEEP, "array": f"1-{count}", **keys})
        running = ["jobs", "--state", "running", "--json"]
        wait_until(lambda: len(json.loads(self.run(*running))) == count, "the fill", every=0.3)


def evictions(team: Team, count: int) -> Work:
    team.fill(count, priority="low", on_preempt="end")
    array = {**TRUE, "priority": "high", "array": f"1-{count}"}
    return lambda: team.run("wait", *team.submit(array))


def dry_run(team: Team, count: int) -> Work:
    team.fill(count, priority="low")
    flags = f"--dry-run -w busy --priority high --array 1-{count}"
    return lambda: team.run("submit", *flags.split(), "--", "true")


def selectors(team: Team, count: int) -> Work:
    rare = {"node_selector": {"kind": "rare"}, "gpus": 8}
    team.fill(1, **rare)
    team.submit(*({**TRUE, **rare, "memory": f"{1000 + n}Mi"} for n in range(count)))
    return lambda: team.run("wait", *team.submit(*[TRUE] * 200))


def dependencies(team: Team, count: int) -> Work:
    parents = team.submit(*[{**TRUE, "hold": True}] * count)
    team.submit({**TRUE, "array": f"1-{count}", "after": parents})
    return lambda: [team.run(verb, *parents[1:]) for verb in ("release", "wait")]


def submission(team: Team, count: int) -> Work:
    return lambda: team.submit({**SLEEP, "array": f"1-{count}"})


def listing(team: Team, count: int) -> Work:
    submission(team, count)()
    return lambda: team.run("jobs")


def cancelling(team: Team, count: int) -> Work:
    array = team.submit({**SLEEP, "array": f"1-{count}"})
    return lambda: team.run("cancel", *array)


def holding_half(team: Team, count: int) -> Work:
    [array] = team.submit({**SLEEP, "array": f"1-{count}"})
    return lambda: team.run("hold", f"{array}_{count // 2 + 1}-{count}")


def releasing(team: Team, count: int) -> Work:
    array = team.submit({**SLEEP, "array": f"1-{count}", "hold": True})
    return lambda: team.run("release", *array)


def following(state: str) -> Callable[[Team, int], Work]:
    """An array waits for a job that ends in this state."""

    def prepare(team: Team, count: int) -> Work:
        command = "true" if state == "succeeded" else "false"
        [parent] = team.submit({"command": [command], "hold": True})
        [array] = team.submit({**SLEEP, "array": f"1-{count}", "after": parent})
        last = parent if state == "succeeded" else array
        return lambda: (team.run("release", parent), Api().call("GET", f"/jobs/{last}/wait"))

    return prepare


def one_node(count: int) -> list[Json]:
    return [{"name": "n", "cpus": count}]


def eight_cpus(_: int) -> list[Json]:
    return one_node(8)


def many_nodes(_: int) -> list[Json]:
    rare = {"name": "rare", "gpus": 8, "memory": "512Gi", "labels": {"kind": "rare"}}
    return [{"name": "n", "count": 5000, "gpus": 8}, rare]


CASES: dict[str, tuple[int, Callable[[int], list[Json]], Callable[[Team, int], Work]]] = {
    "An array evicts N jobs from one node": (25, one_node, evictions),
    "A dry run of that": (25, one_node, dry_run),
    "200 jobs run while N with a selector wait": (500, many_nodes, selectors),
    "N jobs end, and an array of N waits for them": (100, eight_cpus, dependencies),
    "Submitting an array of N": (10_000, eight_cpus, submission),
    "Listing it": (10_000, eight_cpus, listing),
    "Cancelling it": (10_000, eight_cpus, cancelling),
    "Holding half of it": (10_000, eight_cpus, holding_half),
    "Releasing it": (10_000, eight_cpus, releasing),
    "The job that it waits for succeeds": (10_000, eight_cpus, following("succeeded")),
    "That job fails": (10_000, eight_cpus, following("failed")),
}


def cluster(nodes: list[Json]) -> Json:
    names = [
        f"{node['name']}-{number}" if "count" in node else node["name"]
        for node in nodes
        for number in range(1, node.get("count", 1) + 1)
    ]
    return {
        "nodes": [{"name": "own", "cpus": 1}, *nodes],
        "allocations": [
            {"name": "own", "nodes": ["own"], "workspaces": ["bystander"]},
            {"name": "main", "nodes": names, "workspaces": ["busy"], "queues": []},
        ],
    }


def seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def written() -> int:
    counts = Path(f"/proc/{Api().call('GET', '/server')['pid']}/io").read_text()
    return int(counts.split("wchar:")[1].split()[0])


def measure(team: Team, work: Work) -> str:
    def bystander() -> float:
        return 1000 * seconds(lambda: team.run("run", "-w", "bystander", "--", "true"))

    idle, before = statistics.median(bystander() for _ in range(15)), written()
    with ThreadPoolExecutor(1) as pool:
        awkward = pool.submit(seconds, work)
        times = [bystander()]
        while not awkward.done():
            times.append(bystander())
    return (
        f"{awkward.result():5.2f} s, {(written() - before) / 2**20:4.0f} MiB written; bystander:"
        f" idle {idle:.0f}, median {statistics.median(times):.0f}, longest {max(times):.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument("word", nargs="?", default="")
    args = parser.parse_args()
    team = Team(args.allot.resolve())
    for name, (least, nodes, prepare) in CASES.items():
        for count in (least, 10 * least) if args.word in name else ():
            with scratch_server(team.allot, cluster(nodes(count))):
                figures = measure(team, prepare(team, count))
            print(f"{name:45} N = {count:6}: {figures}", flush=True)


if __name__ == "__main__":
    main()
