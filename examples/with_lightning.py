"""Train with Lightning, which saves and restores the loader by itself. Run it again to resume.

python examples/with_lightning.py
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from toy import Denoiser, arguments, make_loader


class Diffusion(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Denoiser()

    def training_step(self, batch):
        loss = self.model(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    args = arguments("with_lightning", __doc__, steps=6, accumulate=4)
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_steps=args.steps,
        accumulate_grad_batches=args.accumulate,  # the loader takes this from the trainer
        callbacks=ModelCheckpoint(args.out / "checkpoints", every_n_train_steps=args.save_every),
        logger=False,
    )
    last = max(args.out.glob("checkpoints/*.ckpt"), key=lambda path: path.stat().st_mtime, default=None)
    trainer.fit(Diffusion(), make_loader(args, trainer.world_size), ckpt_path=last)
