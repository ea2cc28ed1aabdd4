"""A tiny language model under Hugging Face's Trainer, which can save at SIGTERM by itself."""

import time

import torch
import transformers
from train import options
from transformers.trainer_utils import get_last_checkpoint


class Texts:
    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        time.sleep(0.005)  # Real data takes at least this long to load.
        tokens = (index + torch.arange(8)) % 32
        return {"input_ids": tokens, "labels": tokens}


class Report(transformers.TrainerCallback):
    def on_train_begin(
        self, _: object, state: transformers.TrainerState, *__: object, **___: object
    ) -> None:
        if state.global_step > 0:
            print(f"resumed at step {state.global_step}")

    def on_step_end(
        self, _: object, state: transformers.TrainerState, *__: object, **___: object
    ) -> None:
        if state.global_step % 10 == 0:
            print(f"step {state.global_step} loss")


def main() -> None:
    args = options()
    args.out.mkdir(exist_ok=True)
    shape = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(shape)
    usual = {"max_steps": args.steps, "dataloader_num_workers": 2, "disable_tqdm": True}

    settings = transformers.TrainingArguments(str(args.out), enable_jit_checkpoint=True, **usual)
    trainer = transformers.Trainer(model, settings, train_dataset=Texts(), callbacks=[Report()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
    print(f"ended at step {trainer.state.global_step}")


if __name__ == "__main__":
    main()
