"""Stored data of each version keeps opening, and that of a newer one is refused.

`python tests/python/test_formats.py` writes the fixture of a new version. Never rewrite an old one.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
from servers import Server, free_ports, run
from training import contents

import embank

FIXTURE = Path(__file__).parent.parent / "fixtures/version-1.tar.gz"
IDS = [0, -1, 7, 2**53 + 1, -(2**63), 2**63 - 1, *range(100, 110)]
UNSEEN = [12345, -54321]
CACHES = {"memory": {"rows": 4}, "ssd": {"rows": 16}}
#: Between them, every type of number, optimiser and initialiser.
TABLES = {
    "sgd": {"shards": 2},
    "adagrad": {"dtype": "float16", "initializer": {"type": "normal"}},
    "rowwise": {"dtype": "bfloat16", "initializer": {"type": "truncatedNormal"}},
    "adam": {"initializer": {"type": "constant"}},
    "ftrl": {},
}


def write_manifest(root, name):
    optimizer = {"type": "rowwiseAdagrad" if name == "rowwise" else name}
    checkpoints = {"objectStore": {"url": (root / "bucket").as_uri()}}
    spec = {"dimension": 3, "optimizer": optimizer, "caches": CACHES, "checkpoints": checkpoints}
    head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable", "metadata": {"name": name}}
    path = root / f"{name}.yaml"
    path.write_text(json.dumps({**head, "spec": spec | TABLES[name]}))
    return path


def train(table, seed):
    table.update(IDS, np.random.default_rng(seed).normal(size=(len(IDS), 3)))


KEYED_UPDATE = {"ids": IDS, "offsets": [0, 5], "gradients": [[1, 2, 3], [-3, -2, -1]], "learningRate": 0.5}


def write_table(root, name):
    """Leaves a folder that was stopped cleanly, one that was killed, and a bucket."""
    path = write_manifest(root, name)
    node = Server(*free_ports(1), ("-f", path, "--data-dir", root / "killed"), {}, root / "log")
    try:
        table = node.connect(name)
        train(table, 0)
        table.checkpoint(1, "first")
        expected = {"saved": contents(root / "killed" / name), "unseen": table.lookup(UNSEEN).tolist()}
        train(table, 1)
        node.request("POST", f"/v1/tables/{name}/update", KEYED_UPDATE, Idempotency_Key="before")
        for _ in range(3):
            expected["stopped"] = table.lookup(IDS).tolist()
        node.stop()
        shutil.copytree(root / "killed" / name, root / "stopped" / name)
        node.start().wait_until_ready()
        table.put(IDS[:2], np.ones((2, 3)))
        node.request("POST", f"/v1/tables/{name}/import", {"ids": [7], "values": [[4, 5, 6]]})
        node.request("POST", f"/v1/tables/{name}/update", KEYED_UPDATE, Idempotency_Key="after")
        table.delete(IDS[-1:])
        return expected | {"killed": table.lookup(IDS).tolist()}
    finally:
        node.kill()
        path.unlink()


def write_fixture():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "expected.json").write_text(json.dumps({name: write_table(root, name) for name in TABLES}))

        def is_needed(member):
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            return None if member.name.endswith((".reserve", "/live")) else member

        with tarfile.open(FIXTURE, "x:gz") as archive:
            for name in ("expected.json", "bucket", "stopped", "killed"):
                archive.add(root / name, name, filter=is_needed)


@pytest.fixture
def root(tmp_path):
    with tarfile.open(FIXTURE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "fixture")
    return tmp_path / "fixture"


@pytest.mark.parametrize("name", TABLES)
def test_the_fixture_opens_whole(root, name):
    expected = json.loads((root / "expected.json").read_text())[name]
    saved = {int(id): tuple(row) for id, row in expected["saved"].items()}
    for place in (root / "bucket/default" / name, root / "stopped" / name):
        assert contents(place, "first") == saved
        assert run("inspect", place, "--verify").returncode == 0

    for folder, keys in (("stopped", ["before"]), ("killed", ["before", "after"])):
        arguments = ("-f", write_manifest(root, name), "--data-dir", root / folder)
        node = Server(*free_ports(1), arguments, {}, root / "log")
        try:
            table = node.wait_until_ready().connect(name)
            if folder == "stopped":
                assert table.lookup(IDS).tolist() == expected[folder]
                assert table.status()["caches"]["ssd"]["hits"] > 0
            for key in keys:
                reply = node.request("POST", f"/v1/tables/{name}/update", KEYED_UPDATE, Idempotency_Key=key)
                assert reply.status == 200
            # A replay may sum in another order on another CPU.
            np.testing.assert_allclose(table.lookup(IDS), expected[folder], rtol=1e-5)
            assert table.lookup(UNSEEN).tolist() == expected["unseen"]
            table.restore("first")
            assert table.lookup(IDS).tolist() == [list(saved[id][:3]) for id in IDS]
        finally:
            node.kill()


@pytest.mark.parametrize(
    ("files", "opened"),
    [
        ("killed/adam/shard-0/state.json", "table"),
        ("killed/adam/shard-0/base-*/embank.json", "table"),
        ("killed/adam/shard-0/journal/format.json", "table"),
        ("killed/adam/checkpoints.json", "table"),
        ("killed/adam/shard-0/checkpoints/*/embank.json", "killed/adam"),
        ("killed/adam/shard-0/checkpoints/*/contents.json", "killed/adam"),
        ("bucket/default/adam/*/checkpoints/*.json", "bucket/default/adam"),
    ],
)
def test_a_newer_version_is_refused(root, files, opened):
    (path,) = root.glob(files)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2, "new": True}))
    if opened == "table":
        with pytest.raises(embank.InvalidArgument) as refusal:
            embank.open(write_manifest(root, "adam"), root / "killed")
        message = str(refusal.value)
    else:
        message = run("inspect", root / opened, "--verify").stderr
    assert f"{path.name}: it has format version 2, but this Embank reads version 1" in message


if __name__ == "__main__":
    write_fixture()
