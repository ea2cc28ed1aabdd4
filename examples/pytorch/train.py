"""Data-parallel training on CPUs that survives eviction.

allot sets the variables that a bare `torchrun train.py` needs. On SIGTERM the
workers agree on a step, save a checkpoint and exit; the next attempt loads it.
"""

import argparse
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FEATURES = 16


def batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same in every attempt, so eviction does not change the result."""
    seed = step * dist.get_world_size() + rank
    inputs = torch.randn(64, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs @ torch.linspace(-1, 1, FEATURES).unsqueeze(1)


def any_worker(flag: bool) -> bool:
    """Workers get the signal at different moments, and must stop at one step."""
    votes = torch.tensor(int(flag))
    dist.all_reduce(votes)
    return bool(votes.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps

    evicted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: evicted.set())
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.5)
    # A job keeps its id across attempts, and two copies have different ones.
    checkpoint = Path(f"checkpoint-{os.environ.get('ALLOT_JOB_ID', 'local')}.pt")
    first = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
        print(f"resumed at step {first}", flush=True)

    parallel = DistributedDataParallel(model)
    for step in range(first, steps):
        if any_worker(evicted.is_set()):
            if rank == 0:
                # Renamed into place, so a kill cannot leave half a checkpoint.
                partial = checkpoint.with_suffix(".partial")
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, partial)
                partial.replace(checkpoint)
                print(f"saved a checkpoint at step {step}", flush=True)
            break
        inputs, targets = batch(step, rank)
        loss = torch.nn.functional.mse_loss(parallel(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step} loss {loss.item():.6f}", flush=True)
        time.sleep(0.02)  # A real model's step would take at least this long.
    else:
        print(f"finished with weight sum {model.weight.abs().sum().item():.6f}", flush=True)
        if rank == 0:
            checkpoint.unlink(missing_ok=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
