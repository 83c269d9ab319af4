"""Train with Lightning, which saves and restores the loader by itself. Run it again to resume.

python examples/with_lightning.py
"""

import lightning
import torch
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
        max_steps=args.steps, accumulate_grad_batches=args.accumulate, default_root_dir=args.out, logger=False
    )
    # The default ModelCheckpoint saves at the end of each epoch, and where max_steps stops the run.
    last = max(args.out.glob("checkpoints/*.ckpt"), key=lambda path: path.stat().st_mtime, default=None)
    trainer.fit(Diffusion(), make_loader(args, trainer.world_size), ckpt_path=last)
