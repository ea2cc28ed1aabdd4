"""Counts words. Each map runs on the node that has its file, and only counts cross the network.

    allot run --master --retries 2 -- python mapreduce.py run FOLDER n1=/data/a.txt n2=/data/b.txt

FOLDER must be one that all nodes share, such as the workspace's storage.
"""

import json
import re
import sys
import zlib
from collections import Counter
from pathlib import Path

import allot

REDUCERS = 2


def map_words(folder: Path, number: str, source: str) -> None:
    with Path(source).open(encoding="utf-8") as lines:
        counts = Counter(word for line in lines for word in re.findall(r"\w+", line.lower()))
    for part in range(REDUCERS):
        own = {
            word: n for word, n in counts.items() if zlib.crc32(word.encode()) % REDUCERS == part
        }
        (folder / f"map-{number}-{part}.json").write_text(json.dumps(own))


def reduce_counts(folder: Path, part: str, maps: str) -> None:
    total: Counter[str] = Counter()
    for number in range(int(maps)):
        total.update(json.loads((folder / f"map-{number}-{part}.json").read_text()))
    (folder / f"counts-{part}.json").write_text(json.dumps(total))


def run(folder: Path, *splits: str) -> None:
    master = allot.Master()
    folder.mkdir(parents=True, exist_ok=True)

    def start(step: str, number: int, argument: str, **keys: object) -> allot.Job:
        command = [sys.executable, __file__, step, str(folder), str(number), argument]
        return master.start(command, key=f"{step}-{number}", retries=1, **keys)

    def finish(children: list[allot.Job]) -> None:
        for child in master.as_ended(children):
            if child.state != "succeeded":
                sys.stderr.writelines(master.logs(child))
                sys.exit(f"{child.name}, job {child.id}, ended as {child.state}: {child.reason}")

    places = [split.split("=", 1) for split in splits]
    finish([start("map", n, file, nodes=[node]) for n, (node, file) in enumerate(places)])
    finish([start("reduce", part, str(len(splits))) for part in range(REDUCERS)])
    total: Counter[str] = Counter()
    for part in range(REDUCERS):
        total.update(json.loads((folder / f"counts-{part}.json").read_text()))
    for word, count in total.most_common(10):
        print(count, word)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["map", folder, number, source]:
            map_words(Path(folder), number, source)
        case ["reduce", folder, part, maps]:
            reduce_counts(Path(folder), part, maps)
        case ["run", folder, *splits] if splits:
            run(Path(folder), *splits)
        case _:
            sys.exit(__doc__)
