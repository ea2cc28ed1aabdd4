"""Prints the world that a library finds itself in."""

import os
import sys

import torch
import torch.distributed as dist


def report(rank: int, ranks: int) -> None:
    total = torch.tensor(1)
    if dist.is_initialized():
        dist.all_reduce(total)
    sys.stdout.write(f"rank {rank} of {ranks} met {total.item()}\n")


def with_lightning(nodes: int, devices: int) -> None:
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters())

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            report(self.global_rank, self.trainer.world_size)
            return self.layer(batch).sum()

    lightning.pytorch.utilities.rank_zero_only(print)("only once")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        num_nodes=nodes, devices=devices, strategy="ddp", max_steps=1, **quiet
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))


match sys.argv[1:]:
    case ["torch"]:
        if "RANK" in os.environ:
            assert int(os.environ["LOCAL_RANK"]) >= 0
            dist.init_process_group("gloo")
        report(*((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)))
    case ["accelerate"]:
        from accelerate import Accelerator

        accelerator = Accelerator()
        report(accelerator.process_index, accelerator.num_processes)
    case ["lightning", nodes, devices]:
        with_lightning(int(nodes), int(devices))
if dist.is_initialized():
    dist.destroy_process_group()
