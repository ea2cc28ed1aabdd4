"""Times `allot exec` to a shell's prompt, and `logs --tail` on a long log beside a short one.

python bench/getting_in.py target/dist/allot
"""

import argparse
import os
import pty
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from processes import daemon, run, wait_until

ROUNDS = 30
LINE = "step 123456 loss 0.123456 lr 0.000100 tokens/s 123456"
PROMPT = b"ready> "


def to_prompt(command: list[str | Path]) -> float:
    keyboard, device = pty.openpty()
    began = time.perf_counter()
    with subprocess.Popen(command, stdin=device, stdout=device, start_new_session=True):
        screen = b""
        while PROMPT not in screen:
            screen += os.read(keyboard, 4096)
        took = time.perf_counter() - began
        os.write(keyboard, b"exit\r")
    os.close(keyboard)
    os.close(device)
    return took


def timed(command: list[str | Path]) -> float:
    began = time.perf_counter()
    run(command)
    return time.perf_counter() - began


def compare(cases: dict[str, Callable[[], float]]) -> None:
    """The cases take turns, so that each meets the same noise."""
    rounds = [[case() for case in cases.values()] for _ in range(ROUNDS)]
    columns = list(zip(*rounds, strict=True))
    for name, times in zip(cases, columns, strict=True):
        median, ratio = (
            statistics.median(times),
            statistics.median(times) / statistics.median(columns[0]),
        )
        print(
            f"{name}: median {median * 1e3:.1f} ms, worst {max(times) * 1e3:.1f} ms, ratio {ratio:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path)
    allot = parser.parse_args().allot.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["ALLOT_HOME"] = str(folder / "allot")
        (folder / "cluster.yaml").write_text("local: {log_limit: 10Gi}\n")
        serve: list[str | Path] = [
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--config",
            folder / "cluster.yaml",
        ]
        with daemon([allot, *serve]):
            wait_until((folder / "allot/server.json").exists, "allot")
            shell = ["env", f"PS1={PROMPT.decode()}", "sh", "-i"]
            job = run([allot, "submit", "--", "sleep", "600"]).strip()
            compare({"exec": lambda: to_prompt([allot, "exec", job, "--pty", "--", *shell])})
            run([allot, "cancel", job])

            tails: dict[str, Callable[[], float]] = {}
            for size in ("10kB", "500MB", "5GB"):
                script = f"yes {LINE} | head -c {size}"
                job = run([allot, "submit", "--", "sh", "-c", script]).strip()
                run([allot, "wait", job])
                tails[f"tail of {size}"] = partial(timed, [allot, "logs", "--tail", "100", job])
            compare(tails)


if __name__ == "__main__":
    main()
