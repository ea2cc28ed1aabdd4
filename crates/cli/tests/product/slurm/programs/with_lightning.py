"""Trains until there is a file `enough`. Saving, requeuing and resuming are left to Lightning."""

import time
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.first = 0

    def on_train_start(self) -> None:
        self.first = self.global_step
        self.print(f"world {self.trainer.world_size} begins at step {self.first}")

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        if self.global_step == self.first + 25:
            # Lightning's handler hangs if it finds one rank in a collective and another outside.
            self.trainer.strategy.barrier()
            print("it is training")
            while not Path("enough").exists() and not self.trainer.received_sigterm:
                time.sleep(0.05)
            self.trainer.should_stop = True
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=2,
        strategy="ddp",
        max_epochs=-1,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(100_000, 4), num_workers=1))
