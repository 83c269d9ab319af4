"""Train for a number of steps, with no loop over epochs. Run it again to resume.

python examples/with_forever.py
"""

from itertools import islice

import torch
from toy import Denoiser, arguments, make_loader
from train_ddp import save

if __name__ == "__main__":
    args = arguments("with_forever", __doc__, steps=5, accumulate=4)
    torch.manual_seed(0)
    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = make_loader(args, world_size=1)
    parts, path, done = {"model": model, "optimizer": optimizer, "data": loader}, args.out / "checkpoint.pt", 0
    if path.exists():
        done, states = torch.load(path)
        for name, state in states.items():
            parts[name].load_state_dict(state)

    batches = loader.forever()  # after the restore
    for step in range(done + 1, args.steps + 1):
        for batch in islice(batches, args.accumulate):  # these may come from two epochs
            loss = model(batch)
            (loss / args.accumulate).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % args.save_every == 0:
            save((step, {name: part.state_dict() for name, part in parts.items()}), path)
            print(f"step {step}: epoch {loader.epoch}, loss {loss.item():.4f}")
