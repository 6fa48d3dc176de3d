"""Trains one PyTorch model twice, on Embank tables and on PyTorch's own modules, and compares the losses.

It predicts a MovieLens rating from the user's row, the film's, and the mean of its genres' rows.
"""

import argparse
import csv
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import embank
import embank.torch
from recommender import FILM, load_ratings

DIMENSIONS = {"users": 16, "films": 16, "genres": 8}
#: Each optimiser's class in PyTorch, and a learning rate that suits it.
OPTIMIZERS: dict[str, tuple[Any, float]] = {
    "sgd": (torch.optim.SGD, 2.0),
    "adagrad": (torch.optim.Adagrad, 0.05),
    "adam": (torch.optim.SparseAdam, 0.01),
}
BATCH = 512
TOLERANCE = 1e-4


class Batch(NamedTuple):
    users: Tensor
    films: Tensor
    genres: Tensor
    #: Where each film's genres start.
    offsets: Tensor
    stars: Tensor


class Model(nn.Module):
    def __init__(self, users: nn.Module, films: nn.Module, genres: nn.Module) -> None:
        super().__init__()
        self.users, self.films, self.genres = users, films, genres
        torch.manual_seed(0)
        self.mlp = nn.Sequential(nn.Linear(sum(DIMENSIONS.values()), 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, batch: Batch) -> Tensor:
        parts = [self.users(batch.users), self.films(batch.films), self.genres(batch.genres, batch.offsets)]
        return nn.functional.mse_loss(self.mlp(torch.cat(parts, dim=1))[:, 0], batch.stars)


def on_embank(tables: Mapping[str, embank.Table]) -> tuple[Model, torch.optim.Optimizer]:
    model = Model(
        embank.torch.Embedding(tables["users"]),
        embank.torch.Embedding(tables["films"]),
        embank.torch.EmbeddingBag(tables["genres"], mode="mean"),
    )
    return model, embank.torch.Optimizer(model)


def on_pytorch(
    tables: Mapping[str, embank.Table], batches: list[Batch]
) -> tuple[Model, torch.optim.Optimizer]:
    """The same model, starting from the tables' rows."""
    sizes = {name: max(int(getattr(batch, name).max()) for batch in batches) + 1 for name in tables}
    rows = {name: table.lookup(torch.arange(sizes[name])) for name, table in tables.items()}
    model = Model(
        nn.Embedding.from_pretrained(rows["users"], freeze=False, sparse=True),
        nn.Embedding.from_pretrained(rows["films"], freeze=False, sparse=True),
        nn.EmbeddingBag.from_pretrained(rows["genres"], freeze=False, mode="mean", sparse=True),
    )
    spec = tables["users"].spec["optimizer"]
    weights = [module.weight for module in (model.users, model.films, model.genres)]
    return model, OPTIMIZERS[spec["type"]][0](weights, lr=spec["learningRate"])


def train(model: Model, sparse: torch.optim.Optimizer, batches: list[Batch]) -> Iterator[float]:
    dense = torch.optim.Adam(model.mlp.parameters(), lr=0.005)
    for batch in batches:
        dense.zero_grad()
        sparse.zero_grad()
        loss = model(batch)
        loss.backward()
        dense.step()
        sparse.step()
        yield loss.item()


def compare(tables: Mapping[str, embank.Table], batches: list[Batch]) -> tuple[list[float], list[float]]:
    """The loss of each step of an epoch, on Embank and on plain PyTorch."""
    with torch.sparse.check_sparse_tensor_invariants(False):
        plain = list(train(*on_pytorch(tables, batches), batches))
    return list(train(*on_embank(tables), batches)), plain


def load_genres(path: Path) -> dict[int, list[int]]:
    """Numbers the genres of a MovieLens `movies.csv`, and lists those of each film."""
    numbers: dict[str, int] = {}
    films = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        try:
            for line in filter(lambda line: any(line.values()), reader):
                names = filter(None, line["genres"].strip().split("|"))
                films[int(line["movieId"])] = [numbers.setdefault(name, len(numbers)) for name in names]
        except (AttributeError, KeyError, ValueError) as error:
            raise ValueError(
                f"{path}, line {reader.line_num}: expected UTF-8 with the comma-separated columns"
                f" movieId and genres ({type(error).__name__}: {error})"
            ) from None
    if not any(films.values()):
        raise ValueError(f"{path} holds no genres")
    return films


def load_batches(path: Path | None) -> list[Batch]:
    """One shuffled epoch of a MovieLens `ratings.csv` and the genres beside it, or of made-up ones."""
    ratings = load_ratings(path)
    users, films = torch.from_numpy(ratings.users), torch.from_numpy(ratings.films - FILM)
    stars = torch.from_numpy(ratings.stars - ratings.stars.mean())
    if path is None:
        genres = {film: [film * step % 19 for step in range(film % 5)] for film in set(films.tolist())}
    else:
        short = path.with_name("genres.csv")
        genres = load_genres(short if short.exists() else path.with_name("movies.csv"))
    batches = []
    for picked in torch.randperm(len(stars), generator=torch.Generator().manual_seed(0)).split(BATCH):
        bags = [genres.get(film, []) for film in films[picked].tolist()]
        lengths = torch.tensor([len(bag) for bag in bags])
        ids = torch.tensor([genre for bag in bags for genre in bag], dtype=torch.int64)
        batches.append(Batch(users[picked], films[picked], ids, lengths.cumsum(0) - lengths, stars[picked]))
    return batches


def write_manifest(path: Path, optimizer: str, **more: Any) -> Path:
    """The three tables, as one file. `more` goes into each spec."""
    head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable"}
    rule = {"type": optimizer, "learningRate": OPTIMIZERS[optimizer][1]}
    documents = []
    for seed, (name, dimension) in enumerate(DIMENSIONS.items()):
        spec = {"dimension": dimension, "optimizer": rule, "initializer": {"seed": seed}}
        spec |= {"caches": {"memory": {"size": "32Mi"}}, **more}
        documents.append(json.dumps({**head, "metadata": {"name": name}, "spec": spec}))
    path.write_text("\n---\n".join(documents))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, help="a ratings.csv beside its movies.csv; made up otherwise")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    arguments = parser.parse_args()
    try:
        batches = load_batches(arguments.ratings)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="embank-movielens-")))
        manifest = write_manifest(folder / "tables.yaml", arguments.optimizer)
        tables = {name: stack.enter_context(embank.open(manifest, folder, name=name)) for name in DIMENSIONS}
        ours, plain = compare(tables, batches)
    print("step    Embank   PyTorch")
    for step in range(0, len(batches), max(1, len(batches) // 8)):
        print(f"{step + 1:4}  {ours[step]:.6f}  {plain[step]:.6f}")
    difference = max(abs(one - other) for one, other in zip(ours, plain, strict=True))
    print(f"largest difference in {len(batches)} steps of {arguments.optimizer}: {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
