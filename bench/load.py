"""Times 200 clients on a server that has a million jobs, and watches its memory.

python bench/load.py target/release/allot [--minutes 20]
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import resource
import signal
import sqlite3
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

from api import Api, scratch_server
from processes import run, wait_until

USERS, TEAMS, SAMPLE, STORED, WAITING, CROWD = 200, 20, 5000, 1_000_000, 100_000, 3000
CLUSTER = {
    "nodes": [{"name": "n", "count": 100, "gpus": 8}],
    "allocations": [
        {
            "name": "main",
            "nodes": "all",
            "price": {"currency": "EUR", "gpu_hour": 2},
            "workspaces": [f"team{number}" for number in range(TEAMS)],
        }
    ],
}
# As `allot jobs` asks, and as the dashboard does.
LISTS = {
    "list own live": "live=true&user=USER&limit=50",
    "list newest": "newest_first=true&limit=50",
    "list own failed": "state=failed&user=USER&newest_first=true&limit=50",
}
# Each doubles the jobs, or nearly. An id has 24 bits below its serial.
COPIES = """
    INSERT INTO submissions SELECT serial + :n, name || '-' || :n, user_name, workspace, allocation,
        queue, json_set(spec, '$.name', name || '-' || :n), request, idempotency_key || :n, parent,
        copy_of, command, notifies, snapshot, detach_timeout
        FROM submissions WHERE serial <= :more;
    INSERT INTO secrets SELECT serial + :n, stated, inherited FROM secrets WHERE serial <= :more;
    INSERT INTO jobs SELECT id + (:n << 24), serial + :n, state, ended_at,
        json_set(job, '$.id', id + (:n << 24)) FROM jobs WHERE serial <= :more;
    UPDATE leader SET last_serial = :n + :more"""


def home() -> Path:
    return Path(os.environ["ALLOT_HOME"])


def memory() -> str:
    status = Path(f"/proc/{Api().call('GET', '/server')['pid']}/status").read_text()
    return f"{int(status.split('VmRSS:')[1].split()[0]) / 1024:.0f}"


class Client:
    """One user on one connection."""

    def __init__(self, number: int, token: str) -> None:
        self.user, self.token, self.dice = f"user{number}", token, random.Random(number)
        self.streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.last_asked = 0.0

    async def ask(self, line: str, body: str = "", header: str = "") -> int:
        # The server closes a connection that has been idle for 10 s.
        if time.monotonic() - self.last_asked > 8:
            self.close()
        self.last_asked = time.monotonic()
        if not self.streams:
            url = urlsplit(json.loads((home() / "server.json").read_text())["url"])
            self.streams = await asyncio.open_connection(url.hostname, url.port)
        reader, writer = self.streams
        header += f"Authorization: Bearer {self.token}\r\nContent-Length: {len(body)}"
        writer.write(f"{line} HTTP/1.1\r\n{header}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        if head[9:12] != b"200":
            self.close()
        return int(head[9:12])

    async def submit(self) -> int:
        program = "false" if self.dice.random() < 0.05 else "true"
        job = {"name": f"run-{self.dice.getrandbits(40):x}", "command": [program], "gpus": 1}
        key = f"Idempotency-Key: {os.urandom(16).hex()}\r\n"
        return await self.ask("POST /api/v1/jobs", json.dumps(job), key)

    async def do(self, what: str) -> int:
        if what in LISTS:
            return await self.ask(f"GET /api/v1/jobs?{LISTS[what].replace('USER', self.user)}")
        return await (self.submit() if what == "submit" else self.ask("GET /healthz"))

    def close(self) -> None:
        if self.streams:
            self.streams[1].close()
        self.streams = None


def show(title: str, times: dict[str, list[float]]) -> None:
    print(title)
    for what, found in sorted(times.items()):
        found.sort()
        middle, tail, worst = (
            found[int(part * (len(found) - 1))] * 1000 for part in (0.5, 0.99, 1)
        )
        print(
            f"  {what:24}{len(found):7}, median {middle:.1f}, p99 {tail:.1f}, worst {worst:.0f} ms"
        )


async def steady(title: str, clients: list[Client], minutes: int) -> None:
    """Each asks once a second, at random moments. Time counts from when a request was due."""
    times: dict[str, list[float]] = defaultdict(list)
    end, sizes = time.monotonic() + 60 * minutes, [memory()]

    async def work(client: Client) -> None:
        due = time.monotonic()
        while (due := due + client.dice.expovariate(1)) < end:
            await asyncio.sleep(due - time.monotonic())
            what = client.dice.choices(["submit", *LISTS, "health"], [9, 3, 3, 3, 2])[0]
            status = await client.do(what)
            times[what if status == 200 else f"{what}: {status}"].append(time.monotonic() - due)
        client.close()

    async def watch() -> None:
        for _ in range(minutes):
            await asyncio.sleep(60)
            sizes.append(await asyncio.to_thread(memory))

    await asyncio.gather(watch(), *map(work, clients))
    show(f"{title}; MiB each minute: {' '.join(sizes)}", times)


async def flat_out(title: str, clients: list[Client], each: int) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    began = time.monotonic()

    async def work(client: Client) -> None:
        await client.do("health")
        for _ in range(each):
            asked, status = time.monotonic(), await client.submit()
            times[f"submit: {status}"].append(time.monotonic() - asked)
        client.close()

    await asyncio.gather(*map(work, clients))
    rate = len(times["submit: 200"]) / (time.monotonic() - began)
    show(f"{title}: {rate:.0f} taken a second, {memory()} MiB", times)


def count(table: str) -> int:
    with contextlib.closing(sqlite3.connect(home() / "allot.db")) as database:
        return int(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0])


def wait_for_ledger() -> None:
    wait_until(lambda: not count("unsettled"), "the ledger", every=2, seconds=1200)


def multiply(allot: Path) -> None:
    """Copies the rows of jobs that have really run, and lets the server add them to the bills."""
    wait_until(lambda: not Api().call("GET", "/server")["jobs"], "the sample's end", seconds=600)
    run([allot, "server", "stop"])
    with contextlib.closing(sqlite3.connect(home() / "allot.db")) as database, database:
        database.execute("PRAGMA cache_size = -1000000")
        have = SAMPLE
        while more := min(have, STORED - have):
            for statement in COPIES.split(";"):
                database.execute(statement, {"n": have, "more": more})
            have += more
    run([allot, "server", "start"])
    wait_for_ledger()
    run([allot, "server", "stop"])
    run([allot, "server", "start"])
    print(f"{count('jobs')} jobs in {(home() / 'allot.db').stat().st_size >> 20} MiB")


def restart(allot: Path) -> None:
    os.kill(Api().call("GET", "/server")["pid"], signal.SIGKILL)
    began, lock = time.monotonic(), os.open(home() / "server.lock", os.O_WRONLY)
    os.lockf(lock, os.F_LOCK, 0)
    os.close(lock)
    run([allot, "server", "start"])
    jobs = Api().call("GET", "/server")["jobs"]
    print(f"restart with {jobs} waiting: {time.monotonic() - began:.2f} s, {memory()} MiB")


def measure(allot: Path, minutes: int) -> None:
    api, tokens = Api(), []
    for number in range(USERS):
        user = {"workspaces": [f"team{number % TEAMS}"], "shared_account": True}
        api.call("PUT", f"/users/user{number}", user)
        tokens.append(api.call("POST", "/tokens", {"user": f"user{number}"})["token"])
    clients = [Client(number, token) for number, token in enumerate(tokens)]
    asyncio.run(flat_out("the sample", clients, SAMPLE // USERS))
    multiply(allot)
    asyncio.run(steady("a million stored", clients, minutes))

    for number in range(1, 101):
        Api().call("PATCH", f"/nodes/n-{number}", {"drained": True})
    asyncio.run(flat_out("200 clients flat out", clients, WAITING // USERS))
    for _ in range(3):
        restart(allot)
    asyncio.run(steady("100,000 waiting too", clients, 2))
    crowd = [Client(number, tokens[number % USERS]) for number in range(CROWD)]
    asyncio.run(flat_out(f"{CROWD} clients flat out", crowd, 10))
    Api().call("POST", "/jobs/cancel?live=true")
    wait_for_ledger()

    bill: list[str | Path] = [allot, "--json", "usage", "--by", "user", "--from", "2020-01-01"]
    before, stored = json.loads(run(bill)), count("jobs")
    Api().call("POST", "/apply", {"retention": {"jobs": "1s"}})
    asyncio.run(steady("while jobs expire", clients, 1))
    sums = [[it["gpu_hours_used"] for it in rows] for rows in (before, json.loads(run(bill)))]
    print(f"  {stored - count('jobs')} fewer jobs; the bills are the same: {sums[0] == sums[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allot", type=Path, help="the release binary")
    parser.add_argument("--minutes", type=int, default=20, help="of the soak")
    arguments = parser.parse_args()
    if os.geteuid() == 0:
        parser.error("a server that is root runs only users with accounts; run this as another")
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (2 * CROWD, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with scratch_server(arguments.allot, CLUSTER):
        measure(arguments.allot, arguments.minutes)


if __name__ == "__main__":
    main()
