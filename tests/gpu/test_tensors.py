"""CUDA tensors through `embank.open`, against PyTorch. These need a GPU, and fail without one."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import embank
from recommender import DIMENSION, LEARNING_RATE, ReferenceTable, load_ratings, train

ROWS = 5000


@pytest.fixture(autouse=True)
def _seeded_gpu():
    assert torch.cuda.is_available(), "these tests need a GPU that PyTorch can use"
    torch.manual_seed(0)


@pytest.fixture
def table(manifest, tmp_path):
    spec = {"initializer": {"type": "constant"}, "optimizer": {"learningRate": 1}, "durability": "checkpoint"}
    with embank.open(manifest(dimension=8, caches={"gpu": {"size": "64Mi"}}, **spec), tmp_path) as table:
        yield table


def cuda(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="cuda")


@pytest.mark.parametrize("durability", ["journal", "checkpoint"])
@pytest.mark.parametrize(
    ("dimension", "cache", "most_ids"),
    [(64, {"size": "4Gi"}, 1 << 20), (7, {"rows": 5}, 20_000), (132, {"size": "1Mi"}, 20_000)],
)
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_training_matches_pytorch(manifest, tmp_path, durability, dimension, cache, most_ids, mode, weighted):
    optimizer = {"type": "adagrad", "learningRate": 0.1, "eps": 0.1}
    path = manifest(dimension=dimension, optimizer=optimizer, durability=durability, caches={"gpu": cache})
    ids = torch.randint(-(2**63), 2**63 - 1, (ROWS,), device="cuda")
    with embank.open(path, tmp_path) as table:
        dense = table.lookup(ids).double().requires_grad_()
        reference = torch.optim.Adagrad([dense], lr=0.1, eps=0.1)
        for step, count in enumerate([1, 300, most_ids] * 2):
            numbers = (torch.rand(count, device="cuda") ** 3 * ROWS).long()
            offsets = torch.cat(
                [cuda([0]), torch.randint(count + 1, (count // 9,), device="cuda").sort().values]
            )
            weights = (4 * torch.rand(count, device="cuda")).round() / 4 if weighted else None
            expected = functional.embedding_bag(
                numbers, dense, offsets, mode=mode, per_sample_weights=weights.double() if weighted else None
            )
            pooled = table.lookup(ids[numbers], offsets, mode, weights)
            torch.testing.assert_close(pooled, expected.float(), rtol=1e-4, atol=1e-4)
            # Eighths sum exactly, so that an id with 60,000 terms still allows a close check.
            gradients = (8 * torch.randn_like(pooled)).round() / 8
            table.update(ids[numbers], gradients, offsets, mode, weights)
            expected.backward(gradients.double())
            reference.step()
            reference.zero_grad()
            table.checkpoint(step, wait=False)
    with embank.open(path, tmp_path) as table:
        torch.testing.assert_close(table.lookup(ids), dense.float(), rtol=1e-4, atol=1e-4)


def test_work_is_ordered_with_the_callers_streams(table):
    ids, streams = torch.arange(1000, device="cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
    table.update(ids, torch.zeros(1000, 8, device="cuda"))
    torch.cuda.synchronize()
    seen = []
    for step in range(20):
        with torch.cuda.stream(streams[step % 2]):
            late_ids, gradients = torch.full_like(ids, -1), torch.zeros(1000, 8, device="cuda")
            torch.cuda._sleep(2_000_000)
            table.update(late_ids.copy_(ids), gradients.fill_(-1))
        with torch.cuda.stream(streams[1 - step % 2]):
            seen.append(table.lookup(ids).min())
    torch.cuda.synchronize()
    assert [least.item() for least in seen] == list(range(1, 21))
    assert len(table) == 1000


def test_tensors_stay_on_the_gpu(table, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    ids = cuda([[1, 2, 3], [4, 5, 6]], torch.int32).T
    table.update(ids, -ids[..., None].expand(3, 2, 8).half())
    assert torch.equal(table.lookup(ids), ids[..., None].expand(3, 2, 8).float())
    unaligned = torch.ones(9, device="cuda")[1:].view(1, 8)
    table.update(cuda([1]), unaligned)
    assert table.lookup(cuda([1, 2]), cuda([0, 0, 2])).tolist() == [[0] * 8, [2] * 8, [0] * 8]
    nothing = cuda([], torch.int64)
    assert table.lookup(nothing).shape == table.lookup(nothing, nothing).shape == (0, 8)
    assert table.lookup(nothing, cuda([0, 0]), "mean").tolist() == [[0] * 8] * 2


def test_other_libraries_arrays_come_in_by_dlpack(table):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    table.update(Foreign(cuda([3])), Foreign(torch.full((1, 8), -2.0, device="cuda")))
    found = table.lookup(Foreign(cuda([3])))
    assert found.is_cuda
    assert found.tolist() == [[2] * 8]


@pytest.mark.parametrize(
    ("offsets", "weights", "gradient", "message"),
    [
        ([1, 2], None, 1.0, "start at 0"),
        ([0, -5], None, 1.0, r"offsets\[1\]"),
        ([0, 2**40], None, 1.0, "last offset"),
        ([0, 1], [1.0, float("inf"), 1.0], 1.0, r"weights\[1\]"),
        ([0, 1], None, float("nan"), r"gradients\[0\]\[0\]"),
    ],
)
def test_an_invalid_request_is_explained_and_changes_nothing(table, offsets, weights, gradient, message):
    ids, bags = cuda([1, 1, 2]), {"offsets": cuda(offsets), "weights": weights and cuda(weights)}
    table.update(ids[:1], -torch.ones(1, 8, device="cuda"))
    with pytest.raises(embank.InvalidArgument, match=message):
        table.update(ids, torch.full((2, 8), gradient, device="cuda"), **bags)
    if gradient == 1:
        with pytest.raises(embank.InvalidArgument, match=message):
            table.lookup(ids, **bags)
    with pytest.raises(embank.NotFound):
        table.lookup(ids, missing="error")
    table.update(ids[:2], -torch.ones(2, 8, device="cuda"))
    assert (table.lookup(ids)[:, 0].tolist(), len(table)) == ([3, 3, 0], 1)


def test_a_cache_larger_than_the_card_is_refused(manifest, tmp_path):
    with pytest.raises(embank.InvalidArgument, match=r"MiB that are free on .* out of memory"):
        embank.open(manifest(dimension=1024, caches={"gpu": {"size": "4Ti"}}), tmp_path)


def test_the_recommender_trains_alike_with_and_without_the_gpu(manifest, tmp_path):
    ratings = load_ratings(Path(os.environ["RATINGS"]) if os.environ.get("RATINGS") else None)
    spec = {"dimension": DIMENSION, "optimizer": {"type": "adagrad", "learningRate": LEARNING_RATE}}
    rows = {}
    for name, caches in [("cpu", {}), ("gpu", {"gpu": {"rows": 1000}, "memory": {"rows": 2000}})]:
        with embank.open(manifest(name, caches=caches, **spec), tmp_path) as table:
            reference = ReferenceTable(ratings.ids, table.lookup(ratings.ids), LEARNING_RATE)
            train(table, ratings, epochs=3)
            rows[name] = table.lookup(ratings.ids)
            assert (table.status()["device"] == "cpu") == (name == "cpu")
    train(reference, ratings, epochs=3)
    print("largest difference:", np.abs(rows["gpu"] - rows["cpu"]).max())
    np.testing.assert_allclose(rows["gpu"], rows["cpu"], atol=1e-4)
    np.testing.assert_allclose(rows["gpu"], reference.rows, atol=1e-4)
