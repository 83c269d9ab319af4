"""Train with DistributedDataParallel. Kill it at any time and run it again, on any number of ranks.

python examples/train_ddp.py
torchrun --nproc-per-node 2 examples/train_ddp.py
"""

import os
import signal

import torch
import torch.distributed as dist
from toy import Denoiser, arguments, make_loader


def save(checkpoint, path):
    """A kill at any moment leaves the old checkpoint or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".partial").open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def train(args, rank, world_size, device):
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))

    torch.manual_seed(0)
    model = Denoiser().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = make_loader(args, world_size, device)
    parts, path = {"model": model, "optimizer": optimizer, "data": loader}, args.out / "checkpoint.pt"
    if path.exists():
        for name, state in torch.load(path, map_location="cpu").items():
            parts[name].load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    for epoch in range(loader.epoch, args.epochs):
        for batch in loader:
            loss = wrapped(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            stop = torch.tensor(len(signals), device=device)
            if world_size > 1:
                dist.all_reduce(stop)  # the signal reaches ranks at different times, and they must stop together
            if rank == 0 and (stop or loader.step % args.save_every == 0):  # one rank's state restores all
                save({name: part.state_dict() for name, part in parts.items()}, path)
            if stop:
                return
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    args = arguments("train_ddp", __doc__)
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, rank, world_size, device)
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()
