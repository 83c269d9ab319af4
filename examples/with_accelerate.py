"""Train with Accelerate. The loader stays out of `prepare`, and is registered for checkpoints instead.

python examples/with_accelerate.py
accelerate launch examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from toy import Denoiser, arguments, make_loader


def train(args, accelerator):
    torch.manual_seed(0)
    model = Denoiser()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    loader = make_loader(args, accelerator.num_processes, accelerator.device)
    accelerator.register_for_checkpointing(loader)
    if finished := sorted(args.out.glob("[0-9]*")):
        accelerator.load_state(finished[-1])  # with no skip_first_batches

    for epoch in range(loader.epoch, args.epochs):
        for batch in loader:
            loss = model(batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if loader.step % args.save_every == 0:
                accelerator.save_state(args.out / "partial")
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    (args.out / "partial").rename(args.out / f"{loader.epoch:04}-{loader.step:08}")
        accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    args, accelerator = arguments("with_accelerate", __doc__), Accelerator()
    train(args, accelerator)
    accelerator.end_training()
