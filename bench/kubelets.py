"""Times pods that fetch and compute on three unequal kubelets, under allot and kube-scheduler.

It needs root. The server and its probes are installed from the chart, and are told nothing of the
nodes' limits or links.

    python bench/kubelets.py target/dist/allot
"""

import argparse
import json
import random
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

import control_plane
from processes import run, wait_until

CHART = Path(__file__).resolve().parent.parent / "deploy/helm/allot"
IMAGE = "localhost/busybox:test"
WAIT = ["--wait", "--timeout=2m"]
PODS = 20
SECONDS_APART = 4
ESTIMATE_ERROR = 0.3
MEGABYTES = [4, 8, 16, 32]
LOOP = "awk 'BEGIN {{ for (i = 0; i < {}; i++) sum += i * i }}'"
SCHEDULERS = ["kube-scheduler", "dacs", "delay"]


@dataclass
class Shape:
    cpus: float
    mbit: int
    delay_ms: int


NODES = {"node-1": Shape(0.2, 80, 1), "node-2": Shape(0.4, 20, 10), "node-3": Shape(0.8, 40, 4)}
MEDIAN_CPUS = median(shape.cpus for shape in NODES.values())


class Site:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def call(self, *words: str, given: object = None) -> str:
        command = ["bash", "-c", '. "$0/env" && exec "$@"', str(self.folder), *words]
        return subprocess.run(
            command, input=json.dumps(given), check=True, text=True, stdout=subprocess.PIPE
        ).stdout

    def allot(self, *words: str) -> Any:  # noqa: ANN401
        inside = ["kubectl", "exec", "deployment/allot", "--", "allot", "--json"]
        return json.loads(self.call(*inside, *words))

    def pods(self, selector: str) -> list[dict[str, Any]]:
        return list(json.loads(self.call("kubectl", "get", "pods", selector, "-ojson"))["items"])

    def add_pod(self, metadata: dict[str, object], script: str, cpus: str, **spec: str) -> None:
        main = {"name": "main", "image": IMAGE, "command": ["sh", "-c", script]}
        containers = [{**main, "resources": {"requests": {"cpu": cpus}}}]
        whole = {"restartPolicy": "Never", "containers": containers, **spec}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": whole}
        self.call("kubectl", "create", "--validate=false", "-f-", given=pod)

    def install(self, allot: Path) -> None:
        """The cluster can pull no image and has no DNS, so files are mounted and pods go by IP."""
        (disk := self.folder / "disk").mkdir()
        disk.chmod(0o777)
        volume = {
            "capacity": {"storage": "20Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(disk)},
        }
        head = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}}
        self.call("kubectl", "create", "-f-", given={**head, "spec": volume})
        files = {"allot": (allot, "/bin/allot"), "lib": ["/lib"] * 2, "lib64": ["/lib64"] * 2}
        mounts = {
            "extraVolumes": [
                {"name": name, "hostPath": {"path": str(path)}} for name, (path, _) in files.items()
            ],
            "extraVolumeMounts": [
                {"name": name, "mountPath": path, "readOnly": True}
                for name, (_, path) in files.items()
            ],
        }
        values = {
            "image": dict(zip(["repository", "tag"], IMAGE.split(":"), strict=True)),
            "resources": {"requests": {"cpu": "10m"}},
            "nodeSelector": {"kubernetes.io/hostname": "node-3"},
            **mounts,
        }

        def put(probe: dict[str, object]) -> None:
            given = {**values, "probe": {"enabled": True, **mounts, **probe}}
            self.call("helm", "upgrade", "-i", "allot", str(CHART), "-f-", *WAIT, given=given)

        put({"nodeSelector": {"not": "yet"}})
        server = self.pods("-lapp.kubernetes.io/name=allot")[0]["status"]["podIP"]
        put({"serverUrl": f"https://{server}:7700"})

    def serve_data(self) -> dict[str, str]:
        """Gives the address of each node's web server."""
        files = "".join(f"head -c {size}000000 /dev/urandom >/tmp/{size}; " for size in MEGABYTES)
        for node in NODES:
            metadata: dict[str, object] = {"name": node, "labels": {"data": "yes"}}
            self.add_pod(metadata, f"{files} exec httpd -f -h /tmp", "10m", nodeName=node)
        self.call("kubectl", "wait", "pods", "-ldata", "--for=condition=Ready", "--timeout=2m")
        for node in NODES:
            ready = "until wget -q --spider http://127.0.0.1/4 2>/dev/null; do sleep 1; done"
            self.call("kubectl", "exec", node, "--", "sh", "-c", ready)
        return {pod["spec"]["nodeName"]: pod["status"]["podIP"] for pod in self.pods("-ldata")}


def check_probes(site: Site) -> None:
    def is_done() -> bool:
        links = site.allot("node", "links")
        return all(link["source"] == "measured" for link in links)

    wait_until(is_done, "what probes measure", every=10, seconds=300)
    print("probes: found, shaped, error")

    def show(what: str, found: float, shaped: float) -> None:
        print(f"  {what:32}{found:8.2f}{shaped:8.2f}{found / shaped - 1:8.1%}")

    for link in site.allot("node", "links"):
        ends, name = (NODES[link["from"]], NODES[link["to"]]), f"{link['from']} to {link['to']}"
        show(f"{name}, ms", link["rtt"] * 1e3, 2 * sum(end.delay_ms for end in ends))
        show(f"{name}, Mbit/s", link["bandwidth"] / 1e6, min(end.mbit for end in ends))
    for node in site.allot("node", "list"):
        shaped = NODES[node["name"]].cpus / MEDIAN_CPUS
        show(f"{node['name']}, speed", node["measured_speed"], shaped)
        # Under a quota of less than one CPU, a second thread halves the first one's pace.
        show(f"{node['name']}, contention", node["measured_contention"], node["cpus"])


def uptime() -> float:
    """The one fine clock that busybox can read."""
    return float(Path("/proc/uptime").read_text().split()[0])


def turns_a_second() -> float:
    """Of the pods' loop, on a whole CPU."""
    busybox = Path.home() / ".cache/test-cluster/debian/bin/busybox"
    began = time.monotonic()
    run(["sh", "-c", f"{busybox} {LOOP.format(2_000_000)}"])
    return 2_000_000 / (time.monotonic() - began)


def time_pods(site: Site, scheduler: str, seed: int, data: dict[str, str], turns: float) -> float:
    """The mean time from making a pod to the end of its work. A seed gives the same pods to all."""
    is_ours = scheduler != "kube-scheduler"
    if is_ours:
        site.allot("allocation", "set", "main", "--placement", scheduler)
    dice, due, made = random.Random(seed), uptime(), {}
    for number in range(PODS):
        source, size, seconds = dice.choice(list(NODES)), dice.choice(MEGABYTES), dice.uniform(2, 8)
        facts = {
            "allot/inputs": f"{source}={size}MB",
            "allot/expected-duration": f"{seconds * (1 + dice.uniform(-1, 1) * ESTIMATE_ERROR):.1f}",
        }
        script = (
            f"set -e; wget -qO /dev/null http://{data[source]}/{size}; "
            f"{LOOP.format(round(seconds * MEDIAN_CPUS * turns))}; "
            "cat /proc/uptime >/dev/termination-log"
        )
        due += dice.expovariate(1 / SECONDS_APART)
        time.sleep(max(0, due - uptime()))
        made[name := f"job-{number}"] = uptime()
        metadata: dict[str, object] = {"name": name, "labels": {"job": "yes"}, "annotations": facts}
        site.add_pod(
            metadata, script, "900m", schedulerName="allot" if is_ours else "default-scheduler"
        )

    def have_ended() -> bool:
        return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in site.pods("-ljob"))

    wait_until(have_ended, "the end of the pods", every=3, seconds=600)
    pods, times = site.pods("-ljob"), []
    for pod in pods:
        ended = pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"].split()[0]
        times.append(float(ended) - made[pod["metadata"]["name"]])
    placed = Counter(pod["spec"]["nodeName"] for pod in pods)
    print(f"  seed {seed}, {scheduler:16}{mean(times):6.1f} s  {[placed[it] for it in NODES]}")
    site.call("kubectl", "delete", "pods", "-ljob")
    return mean(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with control_plane.start(kubelets=len(NODES)) as cluster:
        site, turns = Site(cluster.folder), max(turns_a_second() for _ in range(3))
        data = site.serve_data()
        for number, it in enumerate(NODES.values(), 1):
            figures = map(str, (number, it.cpus, it.mbit, it.delay_ms))
            run([control_plane.SCRIPT, "shape", cluster.folder, *figures])
        site.install(args.allot.resolve())
        check_probes(site)
        print("mean completion, and the pods on each node")
        found: dict[str, list[float]] = {scheduler: [] for scheduler in SCHEDULERS}
        for seed in range(args.rounds):
            for scheduler in SCHEDULERS[seed % 3 :] + SCHEDULERS[: seed % 3]:
                found[scheduler].append(time_pods(site, scheduler, seed, data, turns))
    for scheduler, times in found.items():
        ratio = mean(times) / mean(found["kube-scheduler"])
        print(f"{scheduler:16}{mean(times):6.1f} s, {ratio:.2f} of kube-scheduler's")


if __name__ == "__main__":
    main()
