"""An outside scheduler: the shortest job first, on the fastest nodes. It ignores `within`.

ALLOT_URL=http://127.0.0.1:7700 ALLOT_TOKEN=$(allot scheduler create sjf) python shortest_first.py
"""

import copy
import json
import math
import os
import time
import urllib.error
import urllib.request
from typing import Any

Json = dict[str, Any]


def call(path: str, body: Json | None = None) -> Json:
    request = urllib.request.Request(
        f"{os.environ['ALLOT_URL']}/api/v1/cell{path}",
        data=json.dumps(body).encode() if body else None,
        headers={"Authorization": f"Bearer {os.environ['ALLOT_TOKEN']}"},
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return dict(json.load(response))


def suits(job: Json, name: str, node: Json) -> bool:
    return bool(
        job["node_selector"].items() <= node["labels"].items()
        and name in (job["nodes"] or [name])
        and node["gpu_model"] in (job["gpu_model"] or [node["gpu_model"]])
    )


def take(room: Json, job: Json) -> list[int] | None:
    """Takes one worker's needs out of a room, if they fit, and returns its GPUs."""
    share, count = min(job["gpus"], 1), math.ceil(job["gpus"])
    gpus = [gpu for gpu, free in enumerate(room["gpus"]) if free >= share][:count]
    if len(gpus) < count or room["cpus"] < job["cpus"] or room["memory"] < job["memory"]:
        return None
    left = {name: room["resources"].get(name, 0) - need for name, need in job["resources"].items()}
    if min(left.values(), default=0) < 0:
        return None
    room["resources"] |= left
    room["cpus"] -= job["cpus"]
    room["memory"] -= job["memory"]
    for gpu in gpus:
        room["gpus"][gpu] -= share
    return gpus


def decide(cell: Json) -> list[Json]:
    nodes, placements = dict(cell["nodes"]), []
    fastest = sorted(nodes, key=lambda name: -nodes[name]["speed"])
    waiting = {id: job for id, job in cell["jobs"].items() if job["waiting"]}
    for id in sorted(waiting, key=lambda id: waiting[id]["expected_duration"] or math.inf):
        job, queue, drafts = waiting[id], waiting[id]["queue"], {}
        workers: list[Json] = []
        for name in fastest:
            is_open = queue in nodes[name]["free"] and name not in cell["queues"][queue]["reserved"]
            if len(workers) < job["workers"] and is_open and suits(job, name, nodes[name]):
                drafts[name] = copy.deepcopy(nodes[name])
                room = drafts[name]["free"][queue]
                while len(workers) < job["workers"] and (gpus := take(room, job)) is not None:
                    workers.append({"node": name, "gpus": gpus})
        if len(workers) == job["workers"]:
            nodes |= drafts
            placements.append({"job": id, "workers": workers})
    return placements[:1000]


def follow() -> None:
    cell = call("")
    while True:
        if placements := decide(cell):
            for result in call("/transactions", {"placements": placements})["results"]:
                print(result["job"], result["result"], result["conflict"] or "", flush=True)
        changes = call(f"/changes?since={cell['version']}&timeout=5")
        cell = {part: cell[part] | changes[part] for part in ("queues", "nodes", "jobs")}
        cell["jobs"] = {id: job for id, job in cell["jobs"].items() if job}
        cell["version"] = changes["version"]


if __name__ == "__main__":
    while True:
        try:
            follow()
        except OSError as error:
            # A version that is too old, or a server that is away, calls for a new snapshot.
            if isinstance(error, urllib.error.HTTPError) and error.code in (400, 401, 403):
                raise SystemExit(json.load(error)["error"]["message"]) from None
            print(error, flush=True)
            time.sleep(1)
