"""Cases about reading #SBATCH lines: one for each rule, and then seeded random ones."""

import random
from collections.abc import Iterator

from case import Case
from sizes import Fixed, Request

RANDOM_CASES = 150

RULES = {
    "no-space": "#SBATCH--gres=gpu:2\n#SBATCH-c2",
    "indented": " #SBATCH -c2\n#SBATCH -J read",
    "commented": "# SBATCH -c2\n##SBATCH -c3\n#sbatch -c4",
    "empty": "#SBATCH\n#SBATCH # nothing\n#SBATCH -c2",
    "after-blanks": "\n \t\n  # remark\n#SBATCH -c2",
    "after-code": "#SBATCH -c2\nset -u\n#SBATCH -c3",
    "longer-word": "#SBATCHED -c2",
    "colon": "#SBATCH: -c2",
    "quotes-within": "#SBATCH -J x\"y z\"'w'",
    "quote-in-quote": "#SBATCH -J 'it'\"'\"'s'",
    "open-quote": "#SBATCH -J it's",
    "quote-in-remark": "#SBATCH -J x # it's",
    "escaped-quote": '#SBATCH -J "x\\"y"',
    "escaped-space": "#SBATCH -J x\\ y",
    "escaped-hash": "#SBATCH -J x\\#y",
    "backslashes": "#SBATCH -J 'x\\y\\\\z'",
    "backslash-at-end": "#SBATCH -J x \\\n#SBATCH -c2",
    "hash-in-word": "#SBATCH -J x#y -c2",
    "empty-word": '#SBATCH -c2 "" -c3',
    "no-expansion": "#SBATCH -J $HOME~`x`",
    "equals-after-letter": "#SBATCH -J=x",
    "spaced-equals": "#SBATCH --job-name = x",
    "value-below": "#SBATCH -c\n#SBATCH 2",
    "value-like-option": "#SBATCH -J\n#SBATCH -c2",
    "value-missing": "#SBATCH -c",
    "value-unwanted": "#SBATCH --requeue=1",
    "optional-value-apart": "#SBATCH --exclusive user",
    "stray-word": "#SBATCH -c2 cores",
    "ambiguous": "#SBATCH --gpu=1",
    "underscores": "#SBATCH --job_name=x",
    "one-dash": "#SBATCH -nodes=2",
    "long-dash": "#SBATCH \u2013c 2",
    "bundled": "#SBATCH -vc2 -vJ x",
    "last-wins": "#SBATCH --gres=gpu:2 -c3\n#SBATCH --gres=gpu:1 -c2",
    "overridden-mistake": "#SBATCH -c many\n#SBATCH -c2",
    "old-keyword": "#SLURM -c2",
    "latin-1": "# caf\udce9\n#SBATCH -c2",
    "utf-8": "#SBATCH -J caf\u00e9",
    "crlf": "#SBATCH -c2\r",
    "nul": "#SBATCH -c2\n# \0",
}
FIRST_LINES = {
    "bom": "\ufeff#!/bin/sh\n",
    "late-interpreter": "\n#!/bin/sh\n",
    "no-interpreter": "",
}

LETTERS = {
    "nodes": "N",
    "ntasks": "n",
    "cpus-per-task": "c",
    "gpus": "G",
    "time": "t",
    "job-name": "J",
    "partition": "p",
    "output": "o",
}
OTHER_NAMES = {
    "ntasks-per-node": ["tasks-per-node", "ntasks-per-n", "tasks"],
    "cpus-per-task": ["cpus-per-t"],
    "cpus-per-gpu": ["cpus-per-g"],
    "gpus-per-node": ["gpus-per-n"],
    "gpus-per-task": ["gpus-per-t"],
    "mem-per-cpu": ["mem-per-c"],
    "mem-per-gpu": ["mem-per-g"],
    "job-name": ["job", "job-n"],
    "partition": ["part"],
    "output": ["out"],
    "comment": ["comm"],
}
VARIABLES = {"job-name": "SBATCH_JOB_NAME", "time": "SBATCH_TIMELIMIT", "gres": "SBATCH_GRES"}
# An earlier or weaker setting of these must leave no trace.
DECOYS = {"job-name": "decoy", "time": "7", "gres": "gpu:4", "cpus-per-task": "5", "mem": "9G"}
TIMES = [
    "30",
    "090",
    "45:00",
    "10:30",
    "1:00:00",
    "02:30:15",
    "0:20:0",
    "48:00:00",
    "1-0",
    "2-12",
    "0-01:30",
    "1-00:00:01",
]
NAMES = ["train", "bert-base_v2.1", "two words", "run#3", "lr=0.1,wd=0", "it's", "50%", "$USER"]
AMOUNTS = ["512", "600M", "750m", "800MB", "1G", "1g", "2GB", "2gb", "1024", "524288K"]
HARMLESS = [
    ("partition", "PARTITION"),
    ("output", "%x-%j.out"),
    ("comment", "a remark, with # in it"),
    ("open-mode", "append"),
    ("mail-type", "NONE"),
    ("export", "ALL"),
    ("wckey", "tool"),
    ("requeue", ""),
    ("no-requeue", ""),
]
NOISE = [
    "",
    "  ",
    "# Resources",
    "##SBATCH --nodes=9",
    "# SBATCH -c 9",
    "  #SBATCH -n 9",
    "#SBATCH",
]
REMARKS = [" # per node", "\t## don't change", "# -N 9", "   ", " \\"]
MISTAKES = [
    "--nodes 1 node",
    "--node=1",
    "--gpus_per_node=1",
    "--time=2h",
    "--mem=4GiB",
    "--cpus-per-task=$CPUS",
    "--ntasks = 1",
    "-c=2",
    '--job-name="unended',
    "--gres=gpu:",
]


def shape(rng: random.Random) -> tuple[dict[str, str], Fixed]:
    """Picks options that agree with each other and fit the nodes."""
    nodes, each = rng.choice([1, 1, 2]), rng.choice([1, 2])
    ways: list[tuple[dict[str, int], Fixed]] = [
        ({"nodes": nodes}, Fixed.EACH_NODE),
        ({"nodes": nodes, "ntasks-per-node": each}, Fixed.EACH_NODE),
        ({"nodes": nodes, "ntasks-per-node": each, "ntasks": nodes * each}, Fixed.EACH_NODE),
        ({"ntasks-per-node": each, "ntasks": nodes * each}, Fixed.EACH_NODE),
        ({"nodes": nodes, "ntasks": nodes * each}, Fixed.NODES),
        ({"ntasks": nodes * each}, Fixed.TOTALS),
        ({}, Fixed.EACH_NODE),
    ]
    counts, fixed = rng.choice(ways)
    options = {name: str(count) for name, count in counts.items()}
    if "nodes" in options and rng.random() < 0.15:
        options["nodes"] = f"{nodes}-{nodes}"

    model, count = rng.choice(["", "", "a100:"]), rng.choice([1, 1, 2])
    gpus: list[dict[str, str]] = [{}]
    # Slurm's versions disagree on this option where tasks are not counted.
    if counts.keys() - {"nodes"}:
        gpus.append({"gpus-per-task": f"{model}{count}"})
    if fixed >= Fixed.NODES:
        gpus += [{"gres": f"gpu:{model}{count}"}] * 2 + [{"gpus-per-node": f"{model}{count}"}]
    if counts.get("nodes") == 1:
        gpus.append({"gpus": f"{model}{count}"})
    chosen = rng.choice(gpus)
    options |= chosen

    if chosen and fixed is Fixed.EACH_NODE and rng.random() < 0.2:
        options["cpus-per-gpu"] = rng.choice("24")
    elif rng.random() < 0.7:
        options["cpus-per-task"] = rng.choice("1234")
    memory = ["mem"] * 2 if fixed >= Fixed.NODES else []
    memory += ["mem-per-gpu"] if chosen else []
    memory += ["mem-per-cpu"] if has_cpus(options) else []
    if memory and rng.random() < 0.7:
        options[rng.choice(memory)] = rng.choice(AMOUNTS)
    if rng.random() < 0.7:
        options["time"] = rng.choice(TIMES)
    if rng.random() < 0.7:
        options["job-name"] = rng.choice(NAMES)
    return options, fixed


def has_cpus(options: dict[str, str]) -> bool:
    names = " ".join(options)
    return "cpus" in names or ("gpus" not in names and "gres" not in names)


def quote(rng: random.Random, value: str) -> str:
    forms = [f'"{value}"', "'" + value.replace("'", "\\'") + "'"]
    if " " not in value:
        forms += [value.replace("#", "\\#").replace("'", "\\'")] * 6
    return rng.choice(forms)


def spell(rng: random.Random, name: str, value: str) -> str:
    long = "--" + rng.choice([name] * 4 + OTHER_NAMES.get(name, []))
    if not value:
        return long
    starts = [f"{long}="] * 6 + [f"{long} ", f"{long}\t", f"{long}   ", f"{long}\n#SBATCH "]
    if letter := LETTERS.get(name):
        starts += [f"-{letter} "] * 3 + [f"-{letter}"] * 2 + [f"-v{letter} "]
    return rng.choice(starts) + quote(rng, value)


def random_request(rng: random.Random) -> Request:
    options, fixed = shape(rng)
    settings = [*options.items(), *rng.sample(HARMLESS, rng.randrange(3))]
    rng.shuffle(settings)
    words: list[str] = []
    arguments: list[str] = []
    variables: dict[str, str] = {}
    for name, value in settings:
        if name in DECOYS and rng.random() < 0.2:
            words.append(spell(rng, name, DECOYS[name]))
            where = rng.random()
            if where < 0.4:
                arguments.append(f"--{name}={value}")
                continue
            if where < 0.7 and name in VARIABLES:
                variables[VARIABLES[name]] = value
                continue
        words.append(spell(rng, name, value))
    if rng.random() < 0.08:
        words.insert(rng.randrange(len(words) + 1), rng.choice(MISTAKES))

    lines = [rng.choice(["#!/bin/bash", "#!/bin/sh", "#!/usr/bin/env bash", "#! /bin/bash -e"])]
    while words:
        if rng.random() < 0.2:
            lines.append(rng.choice(NOISE))
        together = rng.choice([1, 1, 1, 2, 3])
        gap = rng.choice([" "] * 6 + ["", "\t", "    "])
        remark = rng.choice(REMARKS) if rng.random() < 0.25 else ""
        lines.append(f"#SBATCH{gap}{' '.join(words[:together])}{remark}")
        del words[:together]
    if rng.random() < 0.15:
        lines += ["umask 022", "#SBATCH --nodes=9"]
    return Request(
        header="\n".join(lines) + "\n",
        arguments=arguments,
        variables=variables,
        fixed=fixed,
        cpus=has_cpus(options),
        memory=any(name.startswith("mem") for name in options),
        limit="time" in options,
    )


def cases() -> Iterator[Case]:
    for name, lines in RULES.items():
        yield Request(f"#!/bin/sh\n{lines}\n").case(f"header-{name}")
    for name, lines in FIRST_LINES.items():
        yield Request(lines).case(f"header-{name}")
    for seed in range(RANDOM_CASES):
        yield random_request(random.Random(seed)).case(f"random-{seed:03}")
