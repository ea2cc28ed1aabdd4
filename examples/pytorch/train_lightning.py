"""The same training with Lightning, which catches SIGTERM itself and stops after the step."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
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


def main() -> None:
    args = options()
    loader = DataLoader(Batches(), batch_size=None, sampler=range(args.steps), num_workers=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}

    saver = ModelCheckpoint(args.out, "last", save_on_exception=True, enable_version_counter=False)
    trainer = lightning.Trainer(max_steps=args.steps, callbacks=[saver], **quiet)
    checkpoint = args.out / "last.ckpt"
    trainer.fit(Regression(), loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
