"""Scores forecasts on the traces that name users, and sets `shortest` beside `fifo` on them.

python bench/predictions.py target/dist/allot DATA
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from replays import VENUS_TEAMS, divided
from simulate import arguments

Json = dict[str, Any]


def alike(count: int, cpus: int) -> Json:
    return {"nodes": [{"name": "n", "count": count, "cpus": cpus}]}


# Eagle had 2,114 nodes and the sample is two days long, so on all of them nothing would wait.
TRACES = {
    "Venus": ("helios-venus-slice/helios_venus_2vc_sept.csv", divided(VENUS_TEAMS)),
    "HPC2N": ("swf/HPC2N-2002-excerpt.swf", alike(120, 2)),
    "NREL": ("nrel-eagle-sample/sample_eagle_data.csv", alike(400, 1)),
}
# It played no part in choosing any constant. Its submit times are really starts, so hardly any job waits.
UNSEEN = {"NASA": ("swf/NASA-iPSC-1993-3.1-cln.swf", alike(128, 1))}


def sim(allot: Path, verb: str, cluster: Json, *flags: str | Path) -> Json:
    command = [allot, "sim", verb, "-", "--json", *flags]
    done = subprocess.run(
        command, input=json.dumps(cluster), capture_output=True, text=True, check=True
    )
    return dict(json.loads(done.stdout))


def main() -> None:
    args = arguments(__doc__).parse_args()
    for name, (file, cluster) in (TRACES | UNSEEN).items():
        trace = ["--trace", args.data / file]
        found = sim(args.allot, "backtest", cluster, *trace)
        print(name)
        for key in ("against_time_limit", "against_last_two"):
            if found[key]["jobs"]:
                print(
                    f"  {key}: {{ours:.2f}} to {{baseline:.2f}}, {{jobs}} jobs".format_map(
                        found[key]
                    )
                )
        for key in ("run_times", "waits"):
            text = (
                "{held:.1%} held, {below:.0%} below, {above:.0%} above; {jobs} jobs, {unknown} unknown; "
                "median width {width}, error {median_error:.0f} s, truth {median_truth:.0f} s"
            )
            seconds = found[key]["median_width"]
            width = "unbounded" if seconds is None else f"{seconds:.0f} s"
            print(f"  {key}: {text.format(width=width, **found[key])}")
        for run in sim(args.allot, "compare", cluster, *trace, "--vary", "order=fifo,shortest")[
            "runs"
        ]:
            waits = "mean wait {mean_wait:.0f} s, longest {max_wait:.0f} s".format_map(
                run["summary"]
            )
            print(f"  {run['name']}: {waits}")


if __name__ == "__main__":
    main()
