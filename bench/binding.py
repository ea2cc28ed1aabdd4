"""Binds a backlog of pods with allot, with kube-scheduler and with a bare client, on one control plane.

python bench/binding.py target/dist/allot
"""

import argparse
import asyncio
import contextlib
import re
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import control_plane
from control_plane import EVENTS, PODS, Call, Cluster
from processes import daemon

BACKLOG = 5000
NODES = 1000
MANY_NODES = 5000

# It runs while it is entered, and gives its pid.
Binder = Callable[[], contextlib.AbstractAsyncContextManager[int | None]]


@dataclass
class Round:
    binds: float
    """A second, from the first to the last."""
    with_events: float
    """The same, until the last pod has its event too."""
    seconds: float
    """From the binder's start to the last bind."""
    mebibytes: dict[str, float]


def memory(pid: int) -> dict[str, float]:
    status = Path(f"/proc/{pid}/status").read_text()
    return {name: int(size) / 1024 for name, size in re.findall(r"Vm(RSS|HWM):\s+(\d+)", status)}


async def time_round(cluster: Cluster, binder: Binder) -> Round:
    opened = [asyncio.Event(), asyncio.Event()]
    paths = [
        f"{PODS}?fieldSelector=spec.nodeName!%3D",
        f"{EVENTS}?fieldSelector=reason%3DScheduled",
    ]
    watches = asyncio.gather(
        *(cluster.watch(path, BACKLOG, it) for path, it in zip(paths, opened, strict=True))
    )
    await asyncio.gather(*(it.wait() for it in opened))
    began = time.monotonic()
    async with binder() as pid:
        (first, last), (_, told) = await asyncio.wait_for(watches, 300)
        used = memory(pid) if pid else {}
    return Round(BACKLOG / (last - first), BACKLOG / (max(last, told) - first), last - began, used)


def binders(allot: Path, cluster: Cluster) -> dict[str, tuple[str, Binder]]:
    """Each with the scheduler name that its pods have."""

    @contextlib.asynccontextmanager
    async def ours() -> AsyncIterator[int]:
        with tempfile.TemporaryDirectory() as home:
            variables = ["env", f"ALLOT_HOME={home}", f"KUBECONFIG={cluster.kubeconfig}"]
            with daemon(
                [*variables, allot, "serve", "--executor=kubernetes", "--listen=127.0.0.1:0"]
            ) as pid:
                yield pid

    @contextlib.asynccontextmanager
    async def theirs() -> AsyncIterator[int]:
        with cluster.kube_scheduler("--kube-api-qps=5000", "--kube-api-burst=5000") as (pid, _):
            yield pid

    def binding(pod: int) -> Call:
        body = {"metadata": {"name": f"p{pod}"}, "target": {"kind": "Node", "name": f"n{pod // 8}"}}
        return "POST", f"{PODS}/p{pod}/binding", body

    def event(pod: int) -> Call:
        about = {"kind": "Pod", "namespace": "default", "name": f"p{pod}"}
        message = f"Successfully assigned default/p{pod} to n{pod // 8}"
        said = {"type": "Normal", "reason": "Scheduled", "message": message}
        return (
            "POST",
            EVENTS,
            {"metadata": {"generateName": f"p{pod}-"}, "involvedObject": about, **said},
        )

    @contextlib.asynccontextmanager
    async def bare() -> AsyncIterator[None]:
        """Like allot it watches pods, and writes an event for each once the binding is done."""
        opened = asyncio.Event()
        watch = asyncio.create_task(
            cluster.watch(f"{PODS}?fieldSelector=spec.nodeName!%3D", BACKLOG, opened)
        )
        await opened.wait()
        await cluster.send(map(binding, range(BACKLOG)))
        await cluster.send(map(event, range(BACKLOG)))
        await watch
        yield None

    return {
        "allot": ("allot", ours),
        "kube-scheduler": ("default-scheduler", theirs),
        "bare client": ("none", bare),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with control_plane.start() as cluster:
        contenders = binders(args.allot.resolve(), cluster)

        def run(name: str) -> Round:
            scheduler, binder = contenders[name]
            cluster.add_pods(BACKLOG, scheduler)
            result = asyncio.run(time_round(cluster, binder))
            print(f"  {name}: {result}", flush=True)
            return result

        cluster.add_nodes(range(NODES))
        rounds = [{name: run(name) for name in contenders} for _ in range(args.rounds)]
        cluster.add_nodes(range(NODES, MANY_NODES))
        large = {name: run(name).mebibytes for name in ("allot", "kube-scheduler")}

    print(f"{NODES} nodes, {BACKLOG} pods, medians of {args.rounds} rounds")
    for field in ("binds", "with_events", "seconds"):
        figures = {name: median(getattr(it[name], field) for it in rounds) for name in contenders}
        ratios = (
            f"{name} {it:.1f} (allot {figures['allot'] / it:.2f}x)" for name, it in figures.items()
        )
        print(f"  {field}: {', '.join(ratios)}")
    for key, title in (("RSS", "at the end"), ("HWM", "at the peak")):
        own, peer = large["allot"][key], large["kube-scheduler"][key]
        print(
            f"{MANY_NODES} nodes, MiB {title}: allot {own:.0f}, kube-scheduler {peer:.0f} ({own / peer:.2f}x)"
        )


if __name__ == "__main__":
    main()
