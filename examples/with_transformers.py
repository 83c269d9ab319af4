"""Train with Hugging Face's Trainer, which takes the loader as its dataset. Run it again to resume.

python examples/with_transformers.py
torchrun --nproc-per-node 2 examples/with_transformers.py
"""

import os

import torch
from toy import Denoiser, arguments, make_loader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from latentpipes.integrations import TrainerMixin


class DiffusionTrainer(TrainerMixin, Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(inputs)


if __name__ == "__main__":
    args = arguments("with_transformers", __doc__, accumulate=4)
    if not torch.cuda.is_available():
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # else ranks call it "cpu:0", to which the Trainer cannot load
    settings = TrainingArguments(
        str(args.out),
        num_train_epochs=args.epochs,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=1e-2,
        save_steps=args.save_every,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    torch.manual_seed(0)
    loader = make_loader(args, settings.world_size, settings.device)
    trainer = DiffusionTrainer(Denoiser(), settings, train_dataset=loader)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
    trainer.accelerator.end_training()
