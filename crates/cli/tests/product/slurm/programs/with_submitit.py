"""Runs jobs through submitit, which finds Slurm by itself."""

import os
import socket
import sys
import time
from pathlib import Path

import submitit
from submitit.helpers import Checkpointable, TorchDistributedEnvironment


def square(number: int) -> int:
    print("squaring", number)
    return number * number


def place() -> tuple[int, int, int]:
    world = TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    socket.gethostbyname(world.master_addr)
    return world.rank, world.local_rank, world.world_size


class Counter(Checkpointable):
    """It ends only in an attempt that began with what an earlier one had counted."""

    count = 0

    def __call__(self) -> int:
        while self.count == 0 or "SLURM_RESTART_COUNT" not in os.environ:
            assert "SLURM_RESTART_COUNT" not in os.environ
            self.count += 1
            Path("counted").touch()
            time.sleep(0.05)
        return self.count


def main() -> None:
    executor = submitit.AutoExecutor(folder="logs/%j")
    assert executor.cluster == "slurm"
    executor.update_parameters(timeout_min=60, gpus_per_node=1, slurm_array_parallelism=2)
    if sys.argv[1] == "evicted":
        assert executor.submit(Counter()).result() > 0
    else:
        jobs = executor.map_array(square, range(5))
        assert [job.result() for job in jobs] == [0, 1, 4, 9, 16]
        assert "squaring 3" in jobs[3].stdout()
        executor.update_parameters(nodes=2, tasks_per_node=2, cpus_per_task=2, mem_gb=4)
        job = executor.submit(place)
        assert job.results() == [(0, 0, 4), (1, 1, 4), (2, 0, 4), (3, 1, 4)]
        assert jobs[0].get_info(mode="force")["State"] == "COMPLETED"
    print("fine")


if __name__ == "__main__":
    main()
