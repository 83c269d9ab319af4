"""The kind of loop that diffusers' example scripts have: epochs, accumulation and a schedule, under Accelerate.

python examples/with_diffusers_loop.py
accelerate launch examples/with_diffusers_loop.py
"""

import math

import torch
from accelerate import Accelerator
from toy import Denoiser, arguments, make_loader

from latentpipes.integrations import prepare_loader


def train(args, accelerator):
    torch.manual_seed(0)
    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = prepare_loader(accelerator, make_loader(args, accelerator.num_processes, accelerator.device))

    # len(loader) counts one rank's batches already, so it is not divided by the number of ranks.
    updates = args.epochs * math.ceil(len(loader) / args.accumulate)
    ticks = updates * accelerator.num_processes  # a prepared schedule moves once for each rank
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 - tick / ticks)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    global_step = 0
    if finished := sorted(args.out.glob("checkpoint-*")):
        accelerator.load_state(finished[-1])  # with no skip_first_batches
        global_step = int(finished[-1].name.removeprefix("checkpoint-"))

    for epoch in range(loader.epoch, args.epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(batch)
                accelerator.backward(loss)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            global_step += 1
            if global_step % args.save_every == 0:
                accelerator.save_state(args.out / "partial")
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    (args.out / "partial").rename(args.out / f"checkpoint-{global_step:08}")
        accelerator.print(f"epoch {epoch}: update {global_step} of {updates}, loss {loss.item():.4f}")


if __name__ == "__main__":
    args = arguments("with_diffusers_loop", __doc__, accumulate=4)
    accelerator = Accelerator(gradient_accumulation_steps=args.accumulate)
    train(args, accelerator)
    accelerator.end_training()
