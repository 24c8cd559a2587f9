"""Trains a small language model under FSDP2, and saves in the background. Kill it, and start it on 1 to 4 ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --dir runs/fsdp2
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from restitch_checkpoint import Checkpointer

VOCABULARY, WIDTH, BATCH, LENGTH = 31, 22, 12, 8


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 45), nn.GELU(), nn.Linear(45, WIDTH)) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ((3 * tokens + 1) % VOCABULARY).flatten())


def report(step: int, loss: float) -> None:
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss!r}", flush=True)


def train(folder: str, steps: int, save_every: int, device: str = "cpu") -> None:
    torch.manual_seed(0)
    model = Model()
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=200)
    # Every rank draws the whole batch, so this is shared state. A rank's own would go under "extra_state".
    data = torch.Generator().manual_seed(1)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data}

    with Checkpointer(folder, keep=3) as checkpointer:
        done = checkpointer.load(state).iteration if checkpointer.can_resume() else 0
        for step in range(done + 1, steps + 1):
            batch = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=data)
            loss = model(batch.chunk(dist.get_world_size())[dist.get_rank()].to(device))
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            total = loss.detach()
            dist.all_reduce(total)
            report(step, total.item() / dist.get_world_size())
            if step % save_every == 0:
                checkpointer.save_async(state, iteration=step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=10)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(args.dir, args.steps, args.save_every, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
