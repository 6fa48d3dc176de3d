"""The Python package, in process and against nodes."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import embank
from recommender import DIMENSION, LEARNING_RATE, ReferenceTable, load_ratings, train

TINY = {"caches": {"memory": {"rows": 3}}}


@pytest.fixture(params=["one shard here", "three shards here", "direct", "forwarded"])
def make_table(request, manifest, cluster, tmp_path):
    def make(**spec):
        if request.param.endswith("here"):
            return embank.open(manifest(shards=1 if "one" in request.param else 3, **spec), tmp_path)
        return cluster(3, **spec)[1].connect(direct=request.param == "direct")

    return make


def test_shards_and_routes_are_invisible(make_table, manifest, tmp_path):
    spec = {"dimension": 5, "optimizer": {"type": "rowwiseAdagrad", "eps": 0.1}}
    random = np.random.default_rng(0)
    pool = random.integers(-(2**63), 2**63 - 1, 200)
    with make_table(**spec, **TINY) as table, embank.open(manifest("plain", **spec), tmp_path) as plain:
        for _ in range(150):
            ids = random.choice(pool, random.choice([0, 1, 9, 300, 8000]))
            bags = {}
            if random.random() < 0.6:
                offsets = np.sort(np.append(random.integers(len(ids) + 1, size=len(ids) // 5 + 1), 0))
                weights = random.normal(size=len(ids)) if random.random() < 0.5 else None
                bags = {"offsets": offsets, "pooling": random.choice(["sum", "mean"]), "weights": weights}
            missing = random.choice(["init", "zeros"])
            found = table.lookup(ids, **bags, missing=missing)
            np.testing.assert_allclose(found, plain.lookup(ids, **bags, missing=missing), atol=1e-4)
            gradients, values = random.normal(size=found.shape), random.normal(size=(len(ids[:9]), 5))
            for each in (table, plain):
                each.update(ids, gradients, **bags, learning_rate=0.1)
                each.prefetch(ids)
                each.put(ids[:9], values)
                each.delete(ids[5:20])
            assert len(table) == len(plain)


def test_the_recommender_matches_numpy(make_table):
    ratings = load_ratings(None)
    optimizer = {"type": "adagrad", "learningRate": LEARNING_RATE}
    with make_table(dimension=DIMENSION, optimizer=optimizer, caches={"memory": {"rows": 500}}) as table:
        reference = ReferenceTable(ratings.ids, table.lookup(ratings.ids), LEARNING_RATE)
        assert train(table, ratings, 2) == pytest.approx(train(reference, ratings, 2))
        np.testing.assert_allclose(table.lookup(ratings.ids), reference.rows, atol=1e-4)


def test_arrays_of_any_layout_are_taken_and_bad_ones_named(manifest, tmp_path):
    with embank.open(manifest(), tmp_path) as table:
        ids = np.arange(12, dtype=np.int32).reshape(3, 4)[:, ::2]
        values = np.asfortranarray(np.arange(12.0).reshape(3, 2, 2))
        table.put(ids, values)
        np.testing.assert_array_equal(table.lookup(ids.astype(">u2")), values)
        assert (table.lookup(2).tolist(), table.lookup([]).shape) == ([2, 3], (0, 2))
        unaligned = np.frombuffer(b"\0" + np.int64([2]).tobytes(), np.int64, offset=1)
        assert table.lookup(unaligned).tolist() == [[2, 3]]
        table.put([], [])
        for call, message in [
            (lambda: table.lookup([1.0]), "ids must be integers"),
            (lambda: table.lookup([2**63]), "above int64"),
            (lambda: table.lookup([[1], [2, 3]]), "ids: "),
            (lambda: table.lookup([[1]], [0]), "one dimension"),
            (lambda: table.lookup([1], [0], "max"), "pooling"),
            (lambda: table.put([1], [1, 2]), r"shape \(2,\), but must have \(1, 2\)"),
            (lambda: table.update([1], [[0, np.inf]]), r"gradients\[0\]\[1\]"),
        ]:
            with pytest.raises(embank.InvalidArgument, match=message):
                call()
        with pytest.raises(embank.NotFound, match="id 1 has no row"):
            table.lookup([2, 1], missing="error")
        assert len(table) == 6
    with pytest.raises(embank.InvalidArgument, match="closed"):
        table.lookup([1])


def test_a_program_that_forgets_to_close_loses_nothing(manifest, tmp_path):
    path = manifest(durability="checkpoint")
    program = "import embank, sys; t = embank.open(*sys.argv[1:]); t.put([1], [[1, 2]])"
    subprocess.run([sys.executable, "-c", program, path, tmp_path], check=True)
    with embank.open(path, tmp_path) as table:
        assert table.lookup([1]).tolist() == [[1, 2]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_disturb_the_table(manifest, tmp_path):
    with embank.open(manifest(), tmp_path) as table:
        if (child := os.fork()) == 0:
            try:
                table.put([1], [[1, 2]])
            except embank.InvalidArgument:
                table.close()
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(embank.EmbankError, match="already open"):
            embank.open(manifest(), tmp_path)
        table.put([2], [[1, 2]])
        assert len(table) == 1


def test_a_buffer_that_changes_during_a_write_cannot_damage_the_journal(manifest, tmp_path):
    program = """
import embank, numpy, os, sys, threading
table, values = embank.open(*sys.argv[1:]), numpy.ones((10_000, 64), "float32")
def scribble():
    while True:
        values[:] += 1
threading.Thread(target=scribble).start()
for _ in range(20):
    table.put(numpy.arange(10_000), values)
os._exit(0)
"""
    path = manifest(dimension=64)
    subprocess.run([sys.executable, "-c", program, path, tmp_path], check=True, timeout=60)
    with embank.open(path, tmp_path) as table:
        assert len(table) == 10_000


def test_a_signal_handler_may_use_the_table_that_it_interrupts(cluster):
    first, second = cluster(2)
    table, seen = first.connect(), []
    second.kill()

    def on_alarm(*_):
        seen.append(table.checkpoints())
        table.close()

    before = signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(embank.InvalidArgument, match="closed"):
        table.lookup(range(20))
    signal.signal(signal.SIGALRM, before)
    assert seen == [[]]
