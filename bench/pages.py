"""Times each page of the dashboard in Chromium, on a large and busy server.

python bench/pages.py target/dist/allot    # needs Playwright
"""

import argparse
import random
import shutil
import time
from pathlib import Path
from statistics import median

from api import Api, scratch_server
from playwright.sync_api import sync_playwright
from processes import run, wait_until

RACKS, RACK_NODES, ENDED, WAITING, ROUNDS = 125, 40, 50_000, 45_000, 5
NODES, TEAMS = RACKS * RACK_NODES, [f"team{number}" for number in range(10)]
CLUSTER = {
    "nodes": [
        {"name": f"r{rack}", "count": RACK_NODES, "gpus": 8, "labels": {"rack": f"r{rack}"}}
        for rack in range(RACKS)
    ],
    "allocations": [
        {
            "name": "main",
            "nodes": "all",
            "price": {"currency": "EUR", "gpu_hour": 2},
            "queues": [
                {"name": team, "size": {"gpus": 8 * NODES // len(TEAMS)}, "workspaces": [team]}
                for team in TEAMS
            ],
        }
    ],
}
PAGES = [
    *("", "jobs", "map", "nodes/r7-7", "timeline", "jobs?search=nowhere", f"jobs/{ENDED + 1}"),
    *("jobs?state=failed", f"jobs/{ENDED + NODES + WAITING}", "notebooks", "usage", "admin"),
    "submit",
]
# Milliseconds to the last answer that the page needed, and to the frame after it was drawn.
VISIT = """async (path) => {
  const began = performance.now(), old = document.querySelector("main");
  performance.clearResourceTimings();
  location.hash = `#/${path}`;
  await new Promise((drawn) => new MutationObserver((_, watcher) => {
    if (old.isConnected) return;
    watcher.disconnect();
    drawn();
  }).observe(old.parentNode, { childList: true }));
  await new Promise((shown) => requestAnimationFrame(() => setTimeout(shown)));
  if (document.querySelector("[role=alert]")) throw new Error(document.body.innerText);
  const ends = performance.getEntriesByType("resource").map((it) => it.responseEnd);
  return [Math.max(...ends) - began, performance.now() - began];
}"""


def fill() -> None:
    api, dice = Api(), random.Random(1)
    for number in range(ENDED + NODES + WAITING):
        team, runs = TEAMS[number % len(TEAMS)], ENDED <= number < ENDED + NODES
        job = {"command": ["sleep", "9999"], "name": f"run-{number}", "hold": number < ENDED}
        size = {"gpus": 8 if runs else dice.choice([1, 2, 4, 8])}
        limit = {"time_limit": dice.randint(7200, 86_400)}
        api.call("POST", "/jobs", job | size | limit | {"workspace": team, "queue": team})
        if number == ENDED - 1:
            api.call("POST", "/jobs/cancel?live=true")
    last = f"/jobs/{ENDED + NODES}"
    wait_until(lambda: api.call("GET", last)["state"] == "running", "the last job", seconds=600)


def measure(allot: Path) -> None:
    times: dict[str, list[list[float]]] = {path: [] for path in PAGES}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(run([allot, "dashboard", "--no-browser"]).strip())
        page.wait_for_selector(".stats")
        page.evaluate(VISIT, "notebooks")
        for path in PAGES * ROUNDS:
            # As a reader would, and so that no page is served from what the last one left.
            time.sleep(1)
            times[path].append(page.evaluate(VISIT, path))
    for path, found in times.items():
        answered, shown = zip(*found, strict=True)
        print(
            f"/{path:22} answered in {median(answered):4.0f} ms (worst {max(answered):4.0f}),"
            f" shown in {median(shown):4.0f} ms (worst {max(shown):4.0f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    allot = parser.parse_args().allot
    with scratch_server(allot, CLUSTER):
        fill()
        measure(allot)


if __name__ == "__main__":
    main()
