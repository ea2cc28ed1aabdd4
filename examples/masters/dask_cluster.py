"""A Dask cluster whose workers are child jobs. It grows with its work, and shrinks when idle.

    pip install 'dask[distributed]'
    allot run --master -- python dask_cluster.py

Dask lets in whoever can reach its ports, unless it is given a `security`.
"""

import asyncio
import os
import sys
import time

import allot
from distributed import Client, Scheduler, SpecCluster
from distributed.deploy import ProcessInterface

MOST_WORKERS = 3
master = allot.Master()


class Child(ProcessInterface):  # type: ignore[misc]
    def __init__(self, scheduler: str, name: int) -> None:
        super().__init__()
        self.command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler]
        self.command += [f"--name={name}", "--nthreads=1", "--no-nanny", "--no-dashboard"]

    async def start(self) -> None:
        self.job = await asyncio.to_thread(master.start, self.command, name="dask-worker", cpus=1)
        await super().start()

    async def close(self) -> None:
        await asyncio.to_thread(master.release, self.job)
        await super().close()


def slow_square(number: int) -> int:
    time.sleep(0.2)
    return number * number


def main() -> None:
    # An earlier attempt's workers know only its Dask scheduler, which went with it.
    for orphan in master.children():
        master.release(orphan)
    options = {"host": os.environ["MASTER_ADDR"], "dashboard_address": "127.0.0.1:0"}
    scheduler, worker = {"cls": Scheduler, "options": options}, {"cls": Child, "options": {}}
    with SpecCluster(scheduler=scheduler, worker=worker) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=MOST_WORKERS, interval="200ms", target_duration="1s")
        total = sum(client.gather(client.map(slow_square, range(100))))
        workers = sum(bool(child.raw["attempts"]) for child in master.children(live=False))
        print(f"the sum is {total}, from {workers} workers", flush=True)
        for _ in master.as_ended(master.children()):
            pass
        print(f"idle, with {len(master.children())} workers", flush=True)


if __name__ == "__main__":
    main()
