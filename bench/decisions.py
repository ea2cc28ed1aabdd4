"""Times allot's decisions on large clusters and long lines, beside kube-scheduler's.

With --peer it starts a control plane through scripts/test-cluster, to time kube-scheduler on.

    python bench/decisions.py target/dist/allot DATA [--peer] [--huge]
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import alibaba
import control_plane
from processes import wait_until
from simulate import Result, Row, arguments, simulate

NODES = 5000
PEER_PODS = 1500
ROUNDS = 3
# The rest of the jobs are still waiting when these runs stop.
BUSY_NODES = 1000
ENDINGS = 80_000


def equal_nodes(count: int) -> list[Row]:
    return [{"name": "n", "count": count, "gpus": 8, "cpus": 64, "memory": "512Gi"}]


def alibaba_nodes(data: Path, count: int) -> list[Row]:
    repeated = itertools.islice(itertools.cycle(alibaba.nodes(data)), count)
    return [{**node, "name": f"n{number}"} for number, node in enumerate(repeated)]


def alibaba_jobs(data: Path, milli_gpus: int) -> Iterator[Row]:
    pods, dice = alibaba.pods(data, "default"), random.Random(1)
    while milli_gpus > 0:
        pod = dice.choice(pods)
        milli_gpus -= pod.milli_gpus
        yield {**pod.job(), "duration": "1d", "max_wait": 0}


def typical(run: Callable[[], Result], rounds: int = ROUNDS) -> Result:
    results = [run() for _ in range(rounds)]
    return replace(results[0], seconds=median(it.seconds for it in results))


def fill(allot: Path, nodes: list[Row], jobs: Callable[[], Iterable[Row]]) -> float:
    """Seconds for each job that is offered to an empty cluster, less the time to set that up."""
    cluster = {"nodes": nodes, "until": "1s"}
    empty = typical(lambda: simulate(allot, cluster, ["--no-jobs"]))
    full = typical(lambda: simulate(allot, cluster, ["--no-jobs"], jobs()))
    return (full.seconds - empty.seconds) / int(full.report["summary"]["jobs"])


def fill_equal(allot: Path, count: int) -> float:
    job: Row = {"gpus": 1, "duration": "1d"}
    return fill(allot, equal_nodes(count), lambda: itertools.repeat(job, 8 * count))


def fill_mixed(allot: Path, data: Path, count: int) -> float:
    nodes = alibaba_nodes(data, count)
    return fill(allot, nodes, lambda: alibaba_jobs(data, alibaba.milli_gpus(nodes)))


def line(
    allot: Path, waiting: int, nodes: int = BUSY_NODES, endings: int = ENDINGS, rounds: int = ROUNDS
) -> tuple[float, int]:
    """Seconds for each arrival or ending with so many jobs in line, and the peak memory."""

    def jobs() -> Iterator[Row]:
        dice = random.Random(1)
        for number in range(waiting + endings):
            yield {
                "name": f"job-{number}",
                "gpus": dice.choice([1, 1, 1, 1, 2, 4, 8]),
                "duration": (seconds := dice.randrange(60, 7200)),
                "time_limit": seconds + dice.randrange(1, 3600),
            }

    # A job takes 2.6 GPUs for an hour, on average.
    until = round(endings * 2.6 * 3630 / (8 * nodes))
    cluster = {"nodes": equal_nodes(nodes), "until": until}
    result = typical(lambda: simulate(allot, cluster, ["--no-jobs"], jobs()), rounds)
    summary = result.report["summary"]
    return result.seconds / int(2 * summary["jobs"] - summary["unfinished"]), result.peak_bytes


def peer_decision_seconds() -> float:
    """kube-scheduler's own figure. At its default rate of binding it has a core to itself."""
    metric = "scheduler_scheduling_algorithm_duration_seconds"
    with control_plane.start() as cluster:
        cluster.add_nodes(range(NODES))
        cluster.add_pods(PEER_PODS, "default-scheduler")
        with cluster.kube_scheduler() as (_, metrics):
            wait_until(
                lambda: metrics().get(f"{metric}_count", 0) >= PEER_PODS, "its decisions", every=1
            )
            found = metrics()
    return found[f"{metric}_sum"] / found[f"{metric}_count"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer", action="store_true", help="time kube-scheduler too")
    parser.add_argument("--huge", action="store_true", help="add a run that takes 12 GB of memory")
    args = parser.parse_args()
    allot, data = args.allot.resolve(), args.data.resolve()
    peer = args.peer and peer_decision_seconds()
    if peer:
        print(f"kube-scheduler, {NODES} nodes, equal 1-GPU pods: {peer * 1e6:.0f} us a pod")
    workloads: dict[str, Callable[[int], float]] = {
        "equal 1-GPU jobs": lambda count: fill_equal(allot, count),
        "the Alibaba mix": lambda count: fill_mixed(allot, data, count),
    }
    for name, measure in workloads.items():
        small, large = measure(NODES), measure(10 * NODES)
        ratio = f", {peer / small:.0f} times faster" if peer else ""
        print(f"allot, {NODES} nodes, {name}: {small * 1e6:.1f} us a job{ratio}")
        print(f"  ten times the nodes: {large * 1e6:.1f} us, {large / small:.2f} times the cost")
    (short, few), (long, many) = line(allot, 100_000), line(allot, 1_000_000)
    print(f"allot, 100,000 waiting: {short * 1e6:.1f} us an event")
    print(f"  ten times the jobs: {long * 1e6:.1f} us, {long / short:.2f} times the cost")
    print(f"  {(many - few) / 900_000:.0f} bytes for each further waiting job")
    if args.huge:
        huge, most = line(allot, 10_000_000, 100 * BUSY_NODES, 10 * ENDINGS, rounds=1)
        print(f"allot, 100,000 nodes and 10 million waiting: {huge * 1e6:.1f} us an event")
        print(f"  {huge / short:.2f} times the cost, {most / 1e7:.0f} bytes a waiting job in all")


if __name__ == "__main__":
    main()
