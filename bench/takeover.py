"""Times how long submissions wait when the leader of two servers on PostgreSQL is killed or frozen.

python bench/takeover.py target/dist/allot
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

from processes import daemon, run, wait_until

SCRIPT = Path(__file__).resolve().parent.parent / "scripts/test-postgres"
ROUNDS = 5


def takeover(allot: Path, database: str, folder: Path, harm: signal.Signals) -> float:
    def server(name: str) -> list[str | Path]:
        (folder / name / "server.json").unlink(missing_ok=True)
        variables = [f"ALLOT_HOME={folder / name}", f"ALLOT_DATABASE={database}"]
        return ["env", *variables, allot, "serve", "--listen=127.0.0.1:0"]

    def info(name: str) -> dict[str, str]:
        wait_until((path := folder / name / "server.json").exists, f"the {name} server")
        return dict(json.loads(path.read_text()))

    with daemon(server("first")) as leader:
        first = info("first")
        with daemon(server("second")):
            urls = f"{first['url']},{info('second')['url']}"
            # At any point between two renewals of the lease.
            time.sleep(1 + random.random())
            os.kill(leader, harm)
            began = time.monotonic()
            variables = [f"ALLOT_URL={urls}", f"ALLOT_TOKEN={first['token']}"]
            run(["env", *variables, allot, "run", "--", "true"])
            waited = time.monotonic() - began
            os.kill(leader, signal.SIGKILL)
            return waited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    allot = parser.parse_args().allot.resolve()
    with tempfile.TemporaryDirectory() as postgres, tempfile.TemporaryDirectory() as homes:
        database = run([SCRIPT, "up", postgres]).strip()
        try:
            for harm in (signal.SIGKILL, signal.SIGSTOP):
                waits = [takeover(allot, database, Path(homes), harm) for _ in range(ROUNDS)]
                print(f"{harm.name}: median {median(waits):.1f} s, longest {max(waits):.1f} s")
        finally:
            run([SCRIPT, "stop", postgres])


if __name__ == "__main__":
    main()
