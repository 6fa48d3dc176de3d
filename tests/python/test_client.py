"""The Python package, in process and against nodes."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import embank
from embank._table import Batch, lookup_all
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
            (lambda: table.update([1], [[0, 0]], step=-1), "step is -1"),
            (lambda: embank.open(manifest(), tmp_path, threads=0), "threads"),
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


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_write_through_their_parents_table(cluster):
    table = cluster(2, initializer={"type": "constant"})[0].connect()

    def train(*_):
        for _ in range(20):
            table.update([1, 2, 3], -np.ones((3, 2)), learning_rate=1)

    # Children that repeated the parent's idempotency keys would have their writes taken for retries.
    train()
    children = [multiprocessing.get_context("fork").Process(target=train) for _ in range(3)]
    for child in children:
        child.start()
    train()
    for child in children:
        child.join(60)
        assert child.exitcode == 0
    assert table.lookup([1, 2, 3]).tolist() == [[100, 100]] * 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_living_child_does_not_keep_a_closed_table_locked(manifest, tmp_path):
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    with embank.open(manifest(), tmp_path) as table:
        table.put([1], [[1, 2]])
        child.start()
    try:
        with embank.open(manifest(), tmp_path) as table:
            assert len(table) == 1
    finally:
        child.kill()


def test_a_pickle_is_the_same_client(start, manifest, open_table, monkeypatch):
    monkeypatch.setenv("EMBANK_TOKEN", token := "a-token-that-is-long-enough")
    node = start("-f", manifest(), EMBANK_TOKEN=token).wait_until_ready()
    table = node.connect()
    saved, pickled = table.checkpoint(), pickle.dumps(table)
    assert token.encode() not in pickled
    node.kill()
    copy = pickle.loads(pickled)
    node.start()
    copy.put([1], [[1, 2]])
    assert table.lookup([1]).tolist() == [[1, 2]]

    table.restore(saved.id)
    for stale in (copy, pickle.loads(pickled)):
        with pytest.raises(embank.RolledBack, match=saved.id) as raised:
            stale.lookup([1])
        stale.reconnect()
        assert len(stale) == 0
    assert pickle.loads(pickle.dumps(raised.value)).code == "RolledBack"
    monkeypatch.delenv("EMBANK_TOKEN")
    assert len(pickle.loads(pickle.dumps(node.connect(token=token)))) == 0
    with pytest.raises(TypeError, match="runs in this process"):
        pickle.dumps(open_table())


def test_a_deadline_ends_a_call_to_a_node_that_hangs(serve):
    node = serve()
    table = node.connect(timeout=3)
    node.process.send_signal(signal.SIGSTOP)
    with pytest.raises(embank.DeadlineExceeded, match="within 3s"):
        table.lookup([1])
    with pytest.raises(TimeoutError):
        node.connect(timeout=0.01)
    node.process.send_signal(signal.SIGCONT)
    assert len(table) == 0


@pytest.mark.parametrize("tables", [1, 3])
def test_ctrl_c_ends_a_call_that_waits_without_the_gil(serve, tables):
    node = serve()
    requests = [(node.connect(), Batch([1])) for _ in range(tables)]
    node.process.send_signal(signal.SIGSTOP)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    # This thread can run only if the call has released the GIL.
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        lookup_all(requests)
    signal.signal(signal.SIGINT, before)
    node.process.send_signal(signal.SIGCONT)
    assert len(lookup_all(requests)) == tables


def test_calls_ride_out_a_restart_of_every_node(cluster):
    nodes = cluster(2, initializer={"type": "constant"})
    table = nodes[0].connect()
    roll = threading.Thread(target=lambda: [node.kill().start().wait_until_ready() for node in nodes])
    roll.start()
    steps = 0
    while roll.is_alive():
        table.update(range(8), -np.ones((8, 2)), learning_rate=1)
        steps += 1
        assert table.lookup(range(8)).tolist() == [[steps, steps]] * 8
    assert steps > 0


def test_a_large_write_is_retried_whole_or_told_why_not(start, manifest):
    tokens = {"EMBANK_TOKEN": "the-token-of-the-admin", "EMBANK_READ_TOKEN": "the-token-of-a-reader"}
    node = start("-f", manifest(dimension=1024), **tokens).wait_until_ready()
    admin, stale, reader = (
        node.connect(token=tokens[name], patience=20) for name in ["EMBANK_TOKEN", *tokens]
    )
    ids, values = np.arange(10_000), np.random.default_rng(0).random((10_000, 1024), "float32")
    admin.restore(admin.checkpoint().id)
    # A node refuses these before it has read the body.
    for table, error in [(reader, embank.PermissionDenied), (stale, embank.RolledBack)]:
        with pytest.raises(error):
            table.put(ids, values)
    node.kill().start()
    admin.put(ids, values)
    assert np.array_equal(admin.lookup(ids), values)
