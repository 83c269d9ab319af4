"""Train with Ray Train on a cluster of its own on this machine. Run it again to resume, with any number of ranks.

python examples/with_ray.py --ranks 2 --epochs 1
python examples/with_ray.py --ranks 1
"""

import contextlib
import os
import site
import socket
import tempfile
from pathlib import Path

import torch


def train(config):
    import ray.train.torch
    from toy import Denoiser, make_loader

    args, context = config["args"], ray.train.get_context()
    torch.manual_seed(0)
    model = Denoiser()
    wrapped = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = make_loader(args, context.get_world_size(), ray.train.torch.get_device())  # no prepare_data_loader
    parts, updates = {"model": model, "optimizer": optimizer, "data": loader}, 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            updates, states = torch.load(Path(folder, "checkpoint.pt"), map_location="cpu")
        for name, state in states.items():
            parts[name].load_state_dict(state)

    for _ in range(loader.epoch, args.epochs):
        for batch in loader:
            loss = wrapped(batch)
            (loss / args.accumulate).backward()
            if loader.step % args.accumulate:  # it is 0 after an epoch's last batch
                continue
            optimizer.step()
            optimizer.zero_grad()
            updates += 1
            if updates % args.save_every == 0:
                with tempfile.TemporaryDirectory() as folder:
                    checkpoint = None
                    if context.get_world_rank() == 0:  # one rank's state restores all
                        states = {name: part.state_dict() for name, part in parts.items()}
                        torch.save((updates, states), Path(folder, "checkpoint.pt"))
                        checkpoint = ray.train.Checkpoint.from_directory(folder)
                    ray.train.report({"loss": loss.item()}, checkpoint=checkpoint)


def fit(function, args):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    run = RunConfig(name=args.out.name, storage_path=str(args.out.resolve().parent))  # the same name resumes
    scaling = ScalingConfig(num_workers=args.ranks)
    return TorchTrainer(function, train_loop_config={"args": args}, scaling_config=scaling, run_config=run).fit()


@contextlib.contextmanager
def local_cluster(cpus):
    """Ray on loopback, calling no other host. It reads these settings as it is imported."""
    with tempfile.TemporaryDirectory() as home, socket.socket() as no_dashboard:
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too; else 127.0.0.1 becomes the public address
        no_dashboard.bind(("127.0.0.1", 0))  # Ray Train polls the dashboard's port even when there is none
        os.environ["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{no_dashboard.getsockname()[1]}"
        import ray

        sizes = {"num_cpus": cpus, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 10**8}
        with ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, log_to_driver=False, **sizes):
            yield


if __name__ == "__main__":
    from toy import arguments

    args = arguments("with_ray", __doc__, ranks=2, accumulate=4)
    args.data_dir = args.data_dir and os.path.abspath(args.data_dir)  # Ray's workers run in another folder
    with local_cluster(cpus=args.ranks):  # on your own cluster: with ray.init()
        print(fit(train, args).metrics)
