"""`embank export`, read back by the packages of each format and by `embank import`."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from servers import PROGRAM, eventually, run

IDS = np.array([-(2**63), -3, -2, -1, 0, 2**53 + 1, 2**63 - 1])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")


def embank(node, *arguments):
    done = run(*arguments, "--url", node.url)
    assert done.returncode == 0, done.stderr
    return done


def read(path):
    """A file's arrays, in the order of their ids."""
    if path.endswith(".parquet"):
        table = pq.read_table(path)
        arrays = {name: np.array(list(table[name].to_numpy())) for name in table.column_names}
    else:
        arrays = load_file(path)
    return {name: array[np.argsort(arrays["ids"])] for name, array in arrays.items()}


def test_the_word_embeddings_of_minilm_come_back_bit_for_bit(serve):
    model = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    name = "embeddings.word_embeddings.weight"
    matrix, node = load_file(model)[name], serve(dimension=384, shards=2, caches={"memory": {"size": "4Mi"}})
    assert f'"{name}"' in run("import", "t", model, "--url", node.url).stderr
    embank(node, "import", "t", model, "--tensor", name)
    for path in ("words.safetensors", "words.parquet"):
        embank(node, "export", "t", path)
        assert np.array_equal(read(path)["ids"], np.arange(30_522))
        assert read(path)["values"].tobytes() == matrix.tobytes()
    embank(node, "export", "t", "words.npy")
    embank(node, "export", "t", "lone.safetensors", "--tensor", name)
    for exported in (np.load("words.npy"), load_file("lone.safetensors")[name]):
        assert (exported.shape, exported.tobytes()) == (matrix.shape, matrix.tobytes())


@pytest.mark.parametrize("path", ["rows.safetensors", "rows.parquet"])
@pytest.mark.parametrize(
    "spec",
    [
        {"optimizer": {"type": "sgd"}},
        {"optimizer": {"type": "rowwiseAdagrad"}},
        {"optimizer": {"type": "adam"}, "dtype": "bfloat16"},
        {"optimizer": {"type": "ftrl"}},
    ],
    ids=lambda spec: spec["optimizer"]["type"],
)
def test_a_copy_with_state_trains_as_the_original(cluster, serve, spec, path):
    nodes, random = [cluster(3, **spec)[2], serve(**spec)], np.random.default_rng(0)
    original, copy = (node.connect() for node in nodes)
    embank(nodes[0], "export", "t", path, "--state")
    assert len(read(path)["ids"]) == 0
    for _ in range(3):
        original.update(IDS, random.normal(size=(7, 2)))
    embank(nodes[0], "export", "t", path, "--state")
    assert np.array_equal(read(path)["ids"], IDS)
    embank(nodes[1], "import", "t", path, "--state")
    for table in (original, copy):
        table.update(IDS, np.ones((7, 2)))
    assert np.array_equal(copy.lookup(IDS), original.lookup(IDS))
    assert original.checkpoints() == []


def test_state_goes_only_where_it_fits(serve):
    first, second = (
        serve(optimizer={"type": "adagrad"}, dimension=1),
        serve(optimizer={"type": "rowwiseAdagrad"}, dimension=1),
    )
    first.connect().update([1], [[3]])
    embank(first, "export", "t", "rows.parquet", "--state")
    assert read("rows.parquet")["state"].tolist() == [[9]]
    assert (
        "has the state of adagrad"
        in run("import", "t", "rows.parquet", "--state", "--url", second.url).stderr
    )
    assert "is left out" in embank(second, "import", "t", "rows.parquet").stderr


def test_a_checkpoint_is_exported_with_or_without_a_server(serve, tmp_path):
    node = serve(shards=2, checkpoints={"objectStore": {"url": (tmp_path / "bucket").as_uri()}})
    table = node.connect()
    for step in (1, 2):
        table.put(IDS, np.full((7, 2), step))
        table.checkpoint(step)
    table.delete(IDS)
    embank(node, "export", "t", "served.parquet", "--checkpoint", "step=1")
    node.stop()
    embank(node, "export", tmp_path / "data-0", "folder.parquet")
    embank(node, "export", (tmp_path / "bucket").as_uri(), "bucket.parquet", "--checkpoint", "step=1")
    found = [read(f"{place}.parquet")["values"].tolist() for place in ("served", "folder", "bucket")]
    assert found == [[[step, step]] * 7 for step in (1, 2, 1)]


def peak_mebibytes(node, *arguments):
    """A child starts from its parent's peak, so a small one starts the command."""
    program = (
        "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, PROGRAM, *arguments, "--url", node.url])
    assert output.startswith((b"imported", b"exported"))
    return int(output.split()[-1]) / 1024


def test_a_file_larger_than_the_memory_used_comes_back(serve):
    rows, width, node = 200_000, 1024, serve(dimension=1024, caches={"memory": {"size": "16Mi"}})
    matrix = np.lib.format.open_memmap("in.npy", "w+", "float32", (rows, width))
    matrix[:, ::255] = np.arange(rows)[:, None]
    assert peak_mebibytes(node, "import", "t", "in.npy") < 0.7 * matrix.nbytes / 2**20
    assert peak_mebibytes(node, "export", "t", "out.npy") < 0.5 * matrix.nbytes / 2**20
    assert np.array_equal(np.load("out.npy", mmap_mode="r"), matrix)


def test_a_live_table_is_exported_as_of_one_moment(serve):
    node, ids, stop = serve(dimension=4096), np.arange(5000), threading.Event()
    table = node.connect()
    table.put(ids, np.zeros((5000, 4096)))

    def train():
        while not stop.is_set():
            table.update(ids[::50], -np.ones((100, 4096)), learning_rate=1)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        eventually(lambda: table.lookup([0])[0, 0] > 0)
        embank(node, "export", "t", "rows.npy")
    finally:
        stop.set()
        trainer.join()
    (steps,) = np.unique(np.load("rows.npy")[::50])
    assert 0 < steps < table.lookup([0])[0, 0]


def test_a_failed_export_leaves_the_old_file_and_no_checkpoint(serve):
    node = serve()
    node.connect().put([0, 5], np.ones((2, 2)))
    np.save("old.npy", [7])
    for arguments, message in [
        (["t", "old.npy"], "needs the ids 0 to 1, but the table has 5"),
        (["t", "old.npy", "--state"], "no room for --state"),
        (["t", "old.npy", "--checkpoint", "absent"], 'no checkpoint "absent"'),
        (["absent", "old.npy"], 'no table "absent"'),
        (["t", "rows.csv"], "must end in"),
        (["t", "absent/rows.npy"], "No such file"),
    ]:
        done = run("export", *arguments, "--url", node.url)
        assert done.returncode == 1
        assert message in done.stderr
    assert (os.listdir(), np.load("old.npy").tolist(), node.connect().checkpoints()) == (["old.npy"], [7], [])


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGHUP, None], ids=["Ctrl-C", "hang-up", "slow bucket"]
)
def test_an_export_outlasts_its_checkpoint(start, manifest, fail_point, tmp_path, stop):
    path = manifest(checkpoints={"objectStore": {"url": (tmp_path / "bucket").as_uri()}})
    node = start("-f", path, **fail_point.variables).wait_until_ready()
    node.connect().put([0], [[1, 2]])
    fail_point.arm("pause", f"rename {tmp_path}/data-0/t/shard-0/checkpoints" if stop else "/files/")
    command = [PROGRAM, "export", "t", "rows.npy", "--url", node.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as export:
        try:
            eventually(fail_point.reached)
            if stop:
                export.send_signal(stop)
            assert "waiting to delete" in export.stderr.readline()
            assert os.listdir() == ([] if stop else ["rows.npy"])
        finally:
            fail_point.disarm()
        assert export.wait(60) == (1 if stop else 0)
    assert node.connect().checkpoints() == []
