"""examples/movielens.py beside plain PyTorch. RATINGS names a MovieLens ratings.csv."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from servers import free_ports

import embank
import movielens


@pytest.fixture(scope="module")
def batches():
    return movielens.load_batches(Path(os.environ["RATINGS"]) if os.environ.get("RATINGS") else None)


@pytest.mark.parametrize("served", [False, True], ids=["in process", "three shards"])
@pytest.mark.parametrize("optimizer", movielens.OPTIMIZERS)
def test_every_loss_of_an_epoch_matches_pytorch(batches, optimizer, served, start, tmp_path):
    spec = {"shards": 3, "caches": {"memory": {"rows": 4}}} if served else {}
    path = movielens.write_manifest(tmp_path / "tables.yaml", optimizer, **spec)
    if served:
        ports = free_ports(3)
        peers = ",".join(f"http://127.0.0.1:{port}" for port in ports)
        nodes = [
            start("-f", path, "--peers", peers, "--shard", at, port=port) for at, port in enumerate(ports)
        ]
        nodes = [node.wait_until_ready() for node in nodes]
    with ExitStack() as stack:
        tables = {
            name: stack.enter_context(
                nodes[0].connect(name) if served else embank.open(path, tmp_path, name=name)
            )
            for name in movielens.DIMENSIONS
        }
        ours, plain = movielens.compare(tables, batches)
        np.testing.assert_allclose(ours, plain, rtol=0, atol=1e-4)
        assert np.mean(ours[-20:]) < np.mean(ours[:20])
        assert len(tables["films"]) == len({film for batch in batches for film in batch.films.tolist()})
        assert not served or all(table.status()["caches"]["memory"]["evictions"] for table in tables.values())


def test_genres_are_read_from_beside_the_ratings(tmp_path):
    (ratings := tmp_path / "ratings.csv").write_text("userId,movieId,rating\n1,7,4\n")
    movies = 'movieId,title,genres\r\n5,Heat,Crime\r\n7,"Good, the Bad",Western|Crime\r\n'
    (tmp_path / "movies.csv").write_text(movies, encoding="utf-8-sig")
    assert movielens.load_batches(ratings)[0].genres.tolist() == [1, 0]
    (tmp_path / "movies.csv").write_text(movies.replace(",", ";"))
    with pytest.raises(ValueError, match=r"movies\.csv, line 2"):
        movielens.load_batches(ratings)
