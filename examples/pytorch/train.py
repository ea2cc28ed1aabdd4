"""Training that survives eviction, as `python train.py` or under a bare `torchrun`.

On SIGTERM the ranks agree on a step, save a checkpoint and exit. The next attempt loads it.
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
from torch.utils.data import DataLoader

FEATURES = 16


class Batches:
    """Each is the same in every attempt, so eviction does not change the result."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(0.04)  # Real data takes at least this long to load.
        inputs = torch.randn(64, FEATURES, generator=torch.Generator().manual_seed(index))
        return inputs, inputs @ torch.linspace(-1, 1, FEATURES).unsqueeze(1)


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(fromfile_prefix_chars="@")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path("run"), help="one folder for each run")
    return parser.parse_args()


def any_rank(flag: bool) -> bool:
    """Ranks get the signal at different moments, and must stop at one step."""
    votes = torch.tensor(int(flag))
    if dist.is_initialized():
        dist.all_reduce(votes)
    return bool(votes.item())


def main() -> None:
    args = options()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.manual_seed(0)
    model = network = torch.nn.Linear(FEATURES, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.5)
    if ranks > 1:
        dist.init_process_group("gloo")
        network = DistributedDataParallel(model)

    checkpoint, first = args.out / "checkpoint.pt", 0
    args.out.mkdir(exist_ok=True)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
        print(f"resumed at step {first}")

    def save(step: int) -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        # It is renamed into place, so that a kill cannot leave half a checkpoint.
        torch.save(state, args.out / "partial.pt")
        (args.out / "partial.pt").replace(checkpoint)
        print(f"saved a checkpoint at step {step}")

    own_batches = range(first * ranks + rank, args.steps * ranks, ranks)
    loader = DataLoader(Batches(), batch_size=None, sampler=own_batches, num_workers=2)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    for step, (inputs, targets) in enumerate(loader, first):
        if any_rank(stop.is_set()):
            if rank == 0:
                save(step)
            break
        loss = torch.nn.functional.mse_loss(network(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.6f}")
    else:
        print(f"finished with weight sum {model.weight.abs().sum().item():.9f}")
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
