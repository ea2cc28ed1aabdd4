"""Trains with loader workers until it is told to stop, and then takes a while to save."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

received: list[int] = []
signal.signal(signal.SIGTERM, lambda number, _: received.append(number))


def train(rank: int, ranks: int) -> None:
    checkpoint = Path(f"checkpoint-{rank}")
    if checkpoint.exists():
        print(f"resumed at step {checkpoint.read_text()}")
        return
    if ranks > 1:
        dist.init_process_group("gloo", rank=rank, world_size=ranks)
    batches = iter(DataLoader(range(10**7), num_workers=2))
    for batch in batches:
        Path("ready").touch()
        votes = torch.tensor(len(received))
        if ranks > 1:
            dist.all_reduce(votes)
        if votes > 0:
            print("saving")
            # Rank 0 goes on saving after the others have left with an error.
            time.sleep(4 if rank == 0 else 1)
            for _ in range(10):
                next(batches)
            checkpoint.write_text(str(batch.item()))
            print(
                f"saved a checkpoint at step {batch.item()}\nrank {rank} had {len(received)} signal"
            )
            sys.exit(143)
        time.sleep(0.02)


if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(train, (2,), nprocs=2)
    else:
        train(int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))
