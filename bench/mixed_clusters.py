"""Seeded clusters of unequal nodes at several sites, with real links, and jobs for them."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from simulate import read_csv

Entry = dict[str, Any]

SPEEDS = [0.5, 0.75, 1, 1.5, 2]
ESTIMATE_ERROR = 0.3
MEDIAN_SECONDS = 600
# What the median link between regions moves in a second.
USUAL_BYTES = 4.6e9 / 8


@dataclass
class World:
    links: dict[frozenset[str], Entry]
    """Between cloud regions, from Skyplane."""
    rack_sizes: list[int]
    """From Alibaba's Lingjun cluster."""

    def regions(self, dice: random.Random, count: int) -> list[str]:
        """So many, with a measured link between each two."""
        known = sorted({region for pair in self.links for region in pair})
        while True:
            drawn = dice.sample(known, count)
            if all(frozenset(pair) in self.links for pair in itertools.combinations(drawn, 2)):
                return drawn

    def links_between(self, regions: list[str]) -> list[Entry]:
        return [
            {"from": f"zone={one}", "to": f"zone={other}", **self.links[frozenset((one, other))]}
            for one, other in itertools.combinations(regions, 2)
        ]


def read_world(data: Path) -> World:
    def medians(file: str, column: str) -> dict[frozenset[str], float]:
        found: dict[frozenset[str], list[float]] = {}
        for row in read_csv(data / "skyplane-network" / file):
            pair = frozenset((row["src_region"], row["dst_region"]))
            if len(pair) == 2 and row["src_tier"] == row["dst_tier"] == "PREMIUM" and row[column]:
                found.setdefault(pair, []).append(float(row[column]))
        return {pair: median(values) for pair, values in found.items()}

    rtts = medians("latency.csv", "avg_rtt")
    rates = medians("throughput.csv", "throughput_received")
    hosts = read_csv(data / "lingjun-topology/topo.csv")
    return World(
        {
            pair: {"rtt": f"{rtts[pair]:.1f}ms", "bandwidth": f"{rate:.0f}bit"}
            for pair, rate in rates.items()
            if pair in rtts
        },
        list(Counter((host["PSW"], host["ASW"]) for host in hosts).values()),
    )


def cluster(world: World, dice: random.Random, sites: int, racks: tuple[int, int]) -> Entry:
    """The nodes of a rack are of one make."""
    regions, nodes = world.regions(dice, sites), []
    links = world.links_between(regions)
    for site, region in enumerate(regions):
        inside = {"rtt": "0.3ms", "bandwidth": dice.choice(["10Gbit", "25Gbit"])}
        links.append({"from": f"zone={region}", "to": f"zone={region}", **inside})
        for number in range(dice.randint(*racks)):
            rack = f"s{site}r{number}"
            inside = {"rtt": "0.1ms", "bandwidth": dice.choice(["25Gbit", "100Gbit"])}
            links.append({"from": f"rack={rack}", "to": f"rack={rack}", **inside})
            make = {
                "gpus": 8,
                "cpus": 64,
                "memory": "512Gi",
                "speed": dice.choice(SPEEDS),
                "contention": round(dice.uniform(0.1, 0.5), 2),
                "labels": {"zone": region, "rack": rack},
            }
            size = dice.choice(world.rack_sizes)
            nodes += [{"name": f"{rack}n{n}", **make} for n in range(size)]
    return {"nodes": nodes, "links": links, "registry": f"zone={regions[0]}"}


def timing(dice: random.Random, stores: list[str], workers: int = 1) -> Entry:
    """Over the median link, its inputs take from a twentieth to twice as long as its work."""
    seconds = round(MEDIAN_SECONDS * dice.lognormvariate(0, 0.8)) + 1
    size = round(seconds * USUAL_BYTES * 0.05 * 40 ** dice.random())
    return {
        "duration": seconds,
        "expected_duration": round(seconds * (1 + dice.uniform(-1, 1) * ESTIMATE_ERROR), 1),
        "inputs": [{"at": dice.choice(stores), "size": size}] * (dice.random() < 0.8),
        "workers": workers,
    }


def jobs(dice: random.Random, nodes: list[Entry], count: int, load: float) -> list[Entry]:
    """They arrive at random, and their work alone would keep `load` of the GPUs busy."""
    stores = [node["name"] for node in dice.sample(nodes, max(2, len(nodes) // 4))]
    drawn = []
    for _ in range(count):
        workers = dice.choice([2, 2, 4]) if dice.random() < 0.15 else 1
        gpus = 8 if workers > 1 else dice.choice([1, 1, 2, 4, 8])
        image = dice.randrange(5)
        job: Entry = {"gpus": gpus, "cpus": 8 * gpus, "memory": f"{64 * gpus}Gi"}
        job |= {"image": f"image-{image}", "image_size": f"{2 + 2 * image}GB"}
        job |= {"sync_size": f"{dice.randint(50, 500)}MB"} if workers > 1 else {}
        drawn.append(timing(dice, stores, workers) | job)
    work = sum(job["duration"] * job["gpus"] * job["workers"] for job in drawn)
    span = work / (load * sum(node["gpus"] * node["speed"] for node in nodes))
    arrivals = sorted(round(dice.uniform(0, span)) for _ in drawn)
    return [job | {"at": at} for job, at in zip(drawn, arrivals, strict=True)]


def small_case(world: World, dice: random.Random) -> Entry:
    """Three nodes at three sites, with room for two of the six jobs on each."""
    regions = world.regions(dice, 3)
    nodes = [
        {
            "name": f"n{number}",
            "cpus": 8,
            "speed": dice.choice(SPEEDS),
            "contention": round(dice.uniform(0.1, 0.5), 2),
            "labels": {"zone": region},
        }
        for number, region in enumerate(regions)
    ]
    arrivals = sorted(dice.randrange(2 * MEDIAN_SECONDS) for _ in range(6))
    listed = [timing(dice, ["n0", "n1", "n2"]) | {"at": at, "cpus": 4} for at in arrivals]
    return {"nodes": nodes, "links": world.links_between(regions), "jobs": listed}
