"""The same training with Lightning, on one worker or on several."""

import os
import signal
import threading
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader
from train import FEATURES, Batches, options


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(FEATURES, 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.001, momentum=0.5)

    def on_train_start(self) -> None:
        if self.global_step > 0:
            print(f"resumed at step {self.global_step}")

    def on_save_checkpoint(self, checkpoint: dict[str, object]) -> None:
        print(f"saved a checkpoint at step {self.global_step}")

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        if self.global_step % 10 == 0:
            print(f"step {self.global_step} loss {loss.item():.6f}")
        return loss


class SaveAtSigterm(lightning.Callback):
    """Lightning's own handler talks to the other ranks in the middle of a step, and can hang."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint, self.stop = checkpoint, threading.Event()

    def on_train_start(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self.stop.set())

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        if trainer.strategy.reduce_boolean_decision(self.stop.is_set(), all=False):
            trainer.save_checkpoint(self.checkpoint)
            raise SystemExit(0)


def main() -> None:
    args = options()
    loader = DataLoader(Batches(), batch_size=None, sampler=range(args.steps), num_workers=2)
    checkpoint = args.out / "last.ckpt"
    trainer = lightning.Trainer(
        callbacks=[SaveAtSigterm(checkpoint)],
        max_steps=args.steps,
        num_nodes=int(os.environ.get("ALLOT_WORKERS", "1")),
        use_distributed_sampler=False,
        strategy="ddp",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
