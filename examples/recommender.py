"""A small recommender that trains through an Embank table, and the same table in plain NumPy.

Users and films share one table. A rating is predicted as the mean rating plus the dot product of the
user's row and the film's.
"""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

DIMENSION = 16
LEARNING_RATE = 0.05
BATCH = 1024
#: Keeps films' ids apart from users'.
FILM = 1 << 40

Ids = NDArray[np.int64]
Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Ratings:
    users: Ids
    films: Ids
    stars: Rows

    @property
    def ids(self) -> Ids:
        """Every distinct id, sorted."""
        return np.unique(np.concatenate([self.users, self.films]))


def load_ratings(path: Path | None) -> Ratings:
    """Reads a MovieLens `ratings.csv`, or makes up 100,000 ratings."""
    if path is None:
        return _generate_ratings()
    users, films, stars = [], [], []
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        try:
            for line in reader:
                if any(line.values()):
                    users.append(int(line["userId"]))
                    films.append(int(line["movieId"]) + FILM)
                    stars.append(float(line["rating"]))
                    if not math.isfinite(stars[-1]):
                        raise ValueError("the rating isn't finite")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path}, line {reader.line_num}: expected UTF-8 with the comma-separated columns"
                f" userId, movieId and rating ({type(error).__name__}: {error})"
            ) from None
    if not stars:
        raise ValueError(f"{path} holds no ratings")
    return Ratings(np.array(users), np.array(films), np.array(stars, dtype=np.float32))


def _generate_ratings(users: int = 700, films: int = 9000, count: int = 100_000) -> Ratings:
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(users, 4)), random.normal(size=(films, 4))
    popularity = 1 / (np.arange(films) + 20)
    user = random.integers(users, size=count)
    film = random.choice(films, size=count, p=popularity / popularity.sum())
    stars = 3.5 + 0.5 * (tastes[user] * traits[film]).sum(axis=1) + random.normal(scale=0.3, size=count)
    return Ratings(user, film + FILM, stars.clip(0.5, 5).astype(np.float32))


class Trainable(Protocol):
    def lookup(self, ids: Ids, /) -> Rows: ...
    def update(self, ids: Ids, gradients: Rows, /) -> None: ...


def train(table: Trainable, ratings: Ratings, epochs: int = 1) -> list[float]:
    """Gives the mean squared error of each epoch."""
    targets = ratings.stars - ratings.stars.mean()
    random = np.random.default_rng(1)
    losses = []
    for _ in range(epochs):
        order = random.permutation(len(targets))
        squared_error = 0.0
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            ids = np.concatenate([ratings.users[batch], ratings.films[batch]])
            users, films = np.split(table.lookup(ids), 2)
            errors = ((users * films).sum(axis=1) - targets[batch])[:, None]
            table.update(ids, np.concatenate([errors * films, errors * users]))
            squared_error += float(np.square(errors).sum())
        losses.append(squared_error / len(order))
    return losses


class ReferenceTable:
    """Adagrad over a dense array, to check a real table against. `ids` are sorted."""

    def __init__(self, ids: Ids, rows: Rows, learning_rate: float) -> None:
        self.ids, self.rows, self.learning_rate = ids, rows.copy(), learning_rate
        self.squares = np.zeros_like(rows)

    def lookup(self, ids: Ids) -> Rows:
        return self.rows[np.searchsorted(self.ids, ids)]

    def update(self, ids: Ids, gradients: Rows) -> None:
        touched, position = np.unique(np.searchsorted(self.ids, ids), return_inverse=True)
        summed = np.zeros((len(touched), self.rows.shape[1]), dtype=np.float32)
        np.add.at(summed, position, gradients)
        self.squares[touched] += summed * summed
        self.rows[touched] -= self.learning_rate * (summed / (np.sqrt(self.squares[touched]) + 1e-10))
