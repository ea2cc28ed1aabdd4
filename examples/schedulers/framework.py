"""A Mesos framework on the `mesoshttp` client: runs each argument as a command, until it finishes.

pip install mesoshttp
ALLOT_TOKEN=$(allot token create) python framework.py http://127.0.0.1:5050 default 'echo hello'
"""

import itertools
import os
import sys
from typing import Any

from mesoshttp.client import MesosClient
from mesoshttp.offers import Offer

NEEDS = {"cpus": 1, "mem": 128}
url, workspace, *waiting = sys.argv[1:]
launched: dict[str, str] = {}
failed: list[str] = []
numbers = itertools.count(1)

client = MesosClient(mesos_urls=[url], frameworkName="commands", max_reconnect=30)
client.set_credentials(workspace, os.environ["ALLOT_TOKEN"])
client.set_failover_timeout(600)
client.add_capability("GPU_RESOURCES")


def task(command: str) -> dict[str, object]:
    name = f"task-{next(numbers)}"
    launched[name] = command
    resources = [{"name": n, "type": "SCALAR", "scalar": {"value": v}} for n, v in NEEDS.items()]
    return {
        "name": name,
        "task_id": {"value": name},
        "resources": resources,
        "command": {"value": command},
    }


def on_offers(offers: list[Offer]) -> None:
    for offer in offers:
        has = {it["name"]: it["scalar"]["value"] for it in offer.get_offer()["resources"]}
        count = min(len(waiting), *(int(has[name] // need) for name, need in NEEDS.items()))
        if count:
            offer.accept([task(waiting.pop(0)) for _ in range(count)])
        else:
            offer.decline({"filters": {"refuse_seconds": 3600}})
            print("declined", offer.get_offer()["hostname"], flush=True)


def on_update(update: dict[str, Any]) -> None:
    status = update["status"]
    name, state = status["task_id"]["value"], status["state"]
    logs = [f"(allot logs {it['value']})" for it in status.get("labels", {}).get("labels", [])]
    words = [name, state, status.get("reason"), status.get("message"), *logs]
    print(*filter(None, words), flush=True)
    # An update may come twice.
    command = None if state == "TASK_RUNNING" else launched.pop(name, None)
    if command and state == "TASK_LOST":
        waiting.append(command)
        client.get_driver().revive()
    elif command and state != "TASK_FINISHED":
        failed.append(command)
    if not waiting and not launched:
        # Left to itself the client would wait for one more event, and then log an error.
        client.get_driver().tearDown()
        client.logger.disabled = True
        client.tearDown()


client.on(MesosClient.SUBSCRIBED, lambda _: print("subscribed", client.frameworkId, flush=True))
client.on(MesosClient.OFFERS, on_offers)
client.on(MesosClient.UPDATE, on_update)
client.register()
sys.exit(1 if waiting or launched or failed else 0)
