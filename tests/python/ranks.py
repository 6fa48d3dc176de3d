"""One rank of test_torch_ranks.py, or the single process that the ranks must equal."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import embank
import embank.torch

IDS, STEPS, BAGS = 30, 10, 8
OVERFLOW, EMPTY, SKIPPED, SAVED = 2, 3, 4, 6


class Model(nn.Module):
    def __init__(self, bags, single):
        super().__init__()
        torch.manual_seed(0)
        self.bags, self.single = embank.torch.EmbeddingBag(bags), embank.torch.Embedding(single)
        self.head = nn.Linear(3, 1)

    def forward(self, ids, overflows):
        pooled = self.bags(ids)
        if overflows:
            # Only the table's gradient, so DistributedDataParallel doesn't spread it.
            pooled.register_hook(lambda gradient: gradient * torch.inf)
        return (self.head(pooled) - 1).square().sum()


def train(tables, folder, rank=0, ranks=1):
    model = Model(*tables)
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    sparse, dense = embank.torch.Optimizer(wrapped), torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu")

    def take_step(step):
        ids = torch.randint(IDS, (BAGS, 3), generator=torch.Generator().manual_seed(step))
        everything = ids if rank == 0 else ids[:0]
        own = everything if step == EMPTY else ids.chunk(ranks)[rank]
        loss = wrapped(own, step == OVERFLOW and rank == 0)
        if step != SKIPPED or rank == 0:
            loss = loss + model.single((everything if step == SKIPPED else own) - 15).sin().sum()
        loss = loss * ranks / BAGS
        dense.zero_grad()
        if step % 2:
            loss.backward()
            sparse.step()
            dense.step()
            return
        scaler.scale(loss).backward()
        if step != OVERFLOW:
            scaler.unscale_(sparse)
            scaler.unscale_(dense)
            nn.utils.clip_grad_norm_([*model.parameters(), *sparse.parameters()], 0.5)
        scaler.step(sparse)
        scaler.step(dense)
        scaler.update()

    for step in range(STEPS):
        if step == SAVED:
            embank.torch.save(folder / "run.pt", wrapped, sparse, dense, scaler, step=step)
        take_step(step)
    for step in range(embank.torch.load(folder / "run.pt", wrapped, sparse, dense, scaler), STEPS):
        take_step(step)

    # Lone ids with a stride, and a rank that has nothing new after every rank has read the gradient.
    for ids in torch.tensor([[1, 2], [3, 4]]).chunk(ranks)[rank].split(1):
        (model.single(ids[:, 0]).sum() * ranks).backward()
    assert len(sparse.parameters()[1].grad) == 2
    if rank == 0:
        (model.single(torch.tensor([5])).sum() * ranks).backward()
    sparse.step()

    (model.single(torch.tensor([rank])) * (torch.nan if rank == 0 else 1)).sum().backward()
    with pytest.raises(embank.InvalidArgument, match="finite"):
        sparse.step()
    # Only rank 0 writes, and the others must hear that it couldn't.
    with pytest.raises((FileNotFoundError, embank.EmbankError), match="No such file"):
        embank.torch.save(folder / "absent" / "run.pt", wrapped)
    rows = [table.lookup(torch.arange(-IDS, IDS)) for table in tables]
    return [*rows, model.head.weight.detach(), scaler.get_scale(), *map(len, tables)]


if __name__ == "__main__":
    rank, folder, url = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    with embank.open(folder / "single.yaml", folder / f"replica-{rank}") as replica:
        torch.save(train([embank.connect(url, "t"), replica], folder, rank, 2), folder / f"result-{rank}.pt")
    dist.destroy_process_group()
