"""Checkpoints in a local bucket. tests/e2e runs the same against MinIO."""

import json
import shutil

import numpy as np
import pytest
from servers import eventually

import embank

IDS = np.concatenate([np.arange(-100, 100), [2**53 + 1, -(2**63), 2**63 - 1]])
ADAGRAD = {"optimizer": {"type": "adagrad"}, "caches": {"memory": {"rows": 10}}}


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "a bucket"


@pytest.fixture
def store(bucket):
    return {"url": bucket.as_uri()}


def step(table, seed):
    table.update(IDS, np.random.default_rng(seed).normal(size=(len(IDS), 2)))


def stored(bucket, what):
    return {path.name.removesuffix(".json") for path in bucket.glob(f"default/t/*/{what}/*")}


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_a_checkpoint_restores_from_the_bucket_alone(cluster, store, tmp_path, shards):
    nodes = cluster(2, checkpoints={"objectStore": store}, **ADAGRAD)
    source = nodes[1].connect()
    step(source, 0)
    source.delete(IDS[:5])
    reply = nodes[1].post("checkpoints", {"step": 1})
    assert (reply.status, reply.json["state"]) == (202, "pending")
    step(source, 1)
    eventually(lambda: source.checkpoints()[0].state == "complete")
    expected = source.lookup(IDS)
    for number, node in enumerate(nodes):
        node.kill()
        shutil.rmtree(tmp_path / f"data-{number}")

    nodes = cluster(shards, restoreFrom={"objectStore": store, "table": "t"}, **ADAGRAD)
    copy = nodes[0].connect()
    assert len(copy) == len(IDS) - 5
    # The same step gives the same rows only if the optimiser's state came along.
    step(copy, 1)
    nodes[-1].kill().start()
    np.testing.assert_array_equal(copy.lookup(IDS), expected)


def test_a_bad_source_is_refused_and_leaves_nothing(manifest, bucket, store, tmp_path):
    with embank.open(manifest(checkpoints={"objectStore": store}), tmp_path) as table:
        step(table, 0)
        table.checkpoint(name="best so far/1")
        expected = table.lookup(IDS)
        step(table, 1)
        table.checkpoint()

    def restore(dimension=2, **source):
        source = {"objectStore": store, "table": "t", "checkpoint": "best so far/1"} | source
        return embank.open(manifest("copy", dimension=dimension, restoreFrom=source), tmp_path)

    with pytest.raises(embank.NotFound, match="no checkpoint of a table named other"):
        restore(table="other")
    with pytest.raises(embank.NotFound, match='no checkpoint "worst"'):
        restore(checkpoint="worst")
    with pytest.raises(embank.InvalidArgument, match="dimension 2, but the table has 3"):
        restore(dimension=3)
    files = json.loads(min(bucket.glob("*/*/*/checkpoints/*")).read_text())["shards"][0]
    victim = next(bucket.glob("*/*/*/files/" + next(f["hash"] for f in files if f["name"].endswith(".sst"))))
    whole = victim.read_bytes()
    for damage in (lambda: victim.write_bytes(whole[:-1] + b"?"), victim.unlink):
        damage()
        with pytest.raises(embank.EmbankError, match=victim.name):
            restore()
    victim.write_bytes(whole)
    shutil.copytree(bucket / "default", bucket / "staging")
    with pytest.raises(embank.InvalidArgument, match="add namespace and uid"):
        restore()
    with restore(namespace="default") as copy:
        np.testing.assert_array_equal(copy.lookup(IDS), expected)


def test_retention_keeps_the_newest_and_the_named(manifest, bucket, store, tmp_path):
    with embank.open(
        manifest(checkpoints={"objectStore": store, "keep": 3, "keepLocal": 1}), tmp_path
    ) as table:
        saved = []
        for number in range(6):
            step(table, number)
            saved.append(table.checkpoint(number, "first" if number == 0 else None).id)
        assert [(c.step, c.local) for c in table.checkpoints()] == [
            (0, False),
            (3, False),
            (4, False),
            (5, True),
        ]
        with pytest.raises(embank.EmbankError, match="already named"):
            table.checkpoint(name="first")
        table.delete_checkpoint("first")
        assert stored(bucket, "checkpoints") == set(saved[3:])
        manifests = [json.loads(path.read_text()) for path in bucket.glob("*/*/*/checkpoints/*")]
        assert stored(bucket, "files") == {file["hash"] for m in manifests for file in m["shards"][0]}
        assert [path.name for path in tmp_path.glob("t/shard-0/checkpoints/*")] == saved[5:]


def test_a_broken_bucket_stops_no_training_and_the_upload_goes_on_later(manifest, bucket, store, tmp_path):
    with embank.open(manifest(checkpoints={"objectStore": store, "keep": 1}), tmp_path) as table:
        good = table.checkpoint()
        manifests = next(bucket.glob("default/t/*/checkpoints"))
        manifests.rename(tmp_path / "away")
        manifests.touch()
        pending = table.checkpoint(wait=False)
        eventually(lambda: table.checkpoints()[-1].state == "local")
        step(table, 0)
        assert table.status()["lastCheckpoint"]["id"] == good.id
    # The upload goes on after a restart, once the bucket works again.
    manifests.unlink()
    (tmp_path / "away").rename(manifests)
    with embank.open(tmp_path / "t.yaml", tmp_path) as table:
        eventually(lambda: stored(bucket, "checkpoints") == {pending.id})
        assert [(c.id, c.rows) for c in table.checkpoints()] == [(pending.id, 0)]


def test_a_missed_schedule_is_made_up_once(serve, tmp_path):
    node = serve(checkpoints={"schedule": "0 3 1 1 *", "timeZone": "Europe/Paris"}).stop()
    path = tmp_path / "data-0/t/checkpoints.json"
    catalog = json.loads(path.read_text())
    assert catalog["entries"] == []
    path.write_text(json.dumps(catalog | {"scheduledUntil": "2001-01-01T00:00:00Z"}))
    table = node.start().wait_until_ready().connect()
    eventually(lambda: table.status()["lastCheckpoint"])
    table.checkpoint(step=1)
    assert [checkpoint.step for checkpoint in table.checkpoints()] == [None, 1]


def test_a_retried_request_takes_one_checkpoint(serve):
    node = serve()
    first, again = (
        node.post("checkpoints?wait=true", {"name": "a/b ?"}, Idempotency_Key="k").json for _ in range(2)
    )
    assert first == again == node.request("GET", "/v1/tables/t/checkpoints/a%2Fb%20%3F").json
    assert node.post("checkpoints", {"name": "latest"}).problem == (400, "InvalidRequest")
    assert len(node.connect().checkpoints()) == 1


def test_a_second_table_of_one_name_keeps_its_checkpoints_apart(manifest, store, tmp_path):
    for folder, keys in (("first", [1, 2]), ("second", [3])):
        with embank.open(manifest(checkpoints={"objectStore": store, "keep": 1}), tmp_path / folder) as table:
            table.put(keys, np.ones((len(keys), 2)))
            uid = table.checkpoint().url.split("/")[-3]
    source = {"objectStore": store, "table": "t"}
    with pytest.raises(embank.InvalidArgument, match="several tables named t"):
        embank.open(manifest("copy", restoreFrom=source), tmp_path)
    with embank.open(manifest("copy", restoreFrom=source | {"uid": uid}), tmp_path) as copy:
        assert len(copy) == 1


def test_a_damaged_manifest_does_not_stop_retention(manifest, bucket, store, tmp_path):
    with embank.open(manifest(checkpoints={"objectStore": store, "keep": 1}), tmp_path) as table:
        named = table.checkpoint(name="old")
        next(bucket.glob("*/*/*/checkpoints/*")).write_text("{")
        newest = [table.checkpoint() for _ in range(3)][-1]
        eventually(lambda: stored(bucket, "checkpoints") == {named.id, newest.id})
