"""The main job: apply a table, train on it, find its checkpoints in the bucket, and restore one."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import bucket
import numpy as np
import pytest
from cluster import NAMESPACE, Table, eventually, get, kubectl

import embank
from recommender import DIMENSION, LEARNING_RATE, ReferenceTable, load_ratings, train

SPEC = {
    "dimension": DIMENSION,
    "optimizer": {"type": "adagrad", "learningRate": LEARNING_RATE},
    # Far fewer rows than a shard has, so that training evicts.
    "caches": {"memory": {"rows": 1000}},
}


class Training:
    """Trains a table on the cluster and a NumPy reference in step."""

    def __init__(self, resource, folder):
        path = os.environ.get("RATINGS")
        self.ratings = load_ratings(Path(path) if path else None)
        self.resource = resource
        self.client = connect(resource, folder)
        self.reference = ReferenceTable(self.ratings.ids, self.rows(), LEARNING_RATE)

    def rows(self):
        return self.client.lookup(self.ratings.ids)

    def advance(self, epochs=1):
        losses = train(self.client, self.ratings, epochs)
        train(self.reference, self.ratings, epochs)
        difference = np.abs(self.rows() - self.reference.lookup(self.ratings.ids)).max()
        print(f"\nloss {losses[-1]:.4f}; rows differ from the reference by at most {difference:.2e}")
        assert difference <= 1e-4
        return losses


def connect(resource, folder):
    auth = resource.auth()
    ca = folder / "ca.crt"
    ca.write_text(auth["ca.crt"])
    return embank.connect(resource.url, resource.name, token=auth["adminToken"], ca=ca)


def uploaded(resource):
    """The manifests of a table's checkpoints in the bucket, by id. Checks that their files are there."""
    prefix = f"embank/{NAMESPACE}/{resource.name}/{resource.resource()['metadata']['uid']}"
    keys = [key for key in bucket.objects() if key.startswith(f"{prefix}/checkpoints/")]
    manifests = {Path(key).stem: json.loads(bucket.request("GET", f"/{key}")) for key in keys}
    files = {
        f"{prefix}/files/{f['hash']}" for m in manifests.values() for shard in m["shards"] for f in shard
    }
    assert files <= bucket.objects()
    return manifests


@pytest.fixture(scope="module")
def movies():
    checkpoints = {"schedule": "* * * * *", "keep": 100, "objectStore": bucket.object_store()}
    return Table("movies").apply(**SPEC, shards=2, checkpoints=checkpoints).wait_until_ready()


@pytest.fixture(scope="module")
def training(movies, tmp_path_factory):
    return Training(movies, tmp_path_factory.mktemp("movies"))


def test_training_matches_the_reference(training):
    first, second = training.advance(epochs=2)
    assert second < first
    assert len(training.client) == len(training.ratings.ids)
    shards = training.resource.request("")[1]["shards"]
    assert [shard["caches"]["memory"]["evictions"] > 0 for shard in shards] == [True, True]


def test_each_token_opens_only_its_own_routes(movies):
    def statuses(path, body):
        return [movies.request(path, body, token)[0] for token in (None, "readToken", "writeToken")]

    assert statuses("/lookup", {"ids": [1]}) == [401, 200, 200]
    assert statuses("/delete", {"ids": []}) == [401, 403, 200]


def test_a_deleted_pod_loses_nothing(training):
    training.advance()
    before, old_pod = training.rows(), get("pod", "movies-1")["metadata"]["uid"]
    kubectl("delete", "pod", "movies-1")
    np.testing.assert_array_equal(training.rows(), before)
    assert get("pod", "movies-1")["metadata"]["uid"] != old_pod
    # The optimiser's state shows only in the next steps.
    training.advance()


def kill_node(resource, shard):
    """No signal from inside a container can kill its first process, so this looks for it from outside."""
    marks = {f"--uid={resource.resource()['metadata']['uid']}".encode(), f"--shard={shard}".encode()}
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if marks <= set((process / "cmdline").read_bytes().split(b"\0")):
                found.append(int(process.name))
    (pid,) = found
    os.kill(pid, signal.SIGKILL)


def test_a_killed_pod_loses_nothing(training):
    def last_exit():
        return get("pod", "movies-0")["status"]["containerStatuses"][0]["lastState"].get("terminated")

    training.advance()
    before = training.rows()
    kill_node(training.resource, shard=0)
    assert eventually("the restart", last_exit)["exitCode"] == 128 + signal.SIGKILL
    np.testing.assert_array_equal(training.rows(), before)
    training.advance()


def test_an_edit_rolls_the_pods_and_keeps_rows_and_secrets(training):
    movies = training.resource
    training.advance()
    auth, before = movies.auth(), training.rows()
    movies.patch(caches={"memory": {"rows": 500}})
    movies.wait_until_ready()
    resource = movies.resource()
    assert resource["status"]["observedGeneration"] == resource["metadata"]["generation"] == 2
    assert movies.auth() == auth
    np.testing.assert_array_equal(training.rows(), before)
    assert all(s["caches"]["memory"]["capacityRows"] < 1000 for s in movies.request("")[1]["shards"])


def test_a_scheduled_checkpoint_reaches_the_bucket_and_the_status(movies):
    def last():
        return movies.resource()["status"].get("lastCheckpoint")

    def scheduled():
        return [m for m in uploaded(movies).values() if m["checkpoint"].get("step") is None]

    assert len(eventually("a scheduled checkpoint", scheduled)[0]["shards"]) == 2
    assert eventually("status.lastCheckpoint", last)["id"] in uploaded(movies)


def test_a_requested_checkpoint_restores_onto_another_shard_count(training, tmp_path):
    training.advance()
    _, saved = training.resource.request("/checkpoints?wait=true", {"step": 7})
    assert saved.get("state") == "complete", saved
    assert uploaded(training.resource)[saved["id"]]["checkpoint"]["step"] == 7
    ids, rows = training.ratings.ids, training.rows()
    training.advance()

    bucket.create_secret("restore-keys")
    source = {"objectStore": bucket.object_store("restore-keys"), "table": "movies", "checkpoint": "misspelt"}
    copy = Table("copy").apply(**SPEC, shards=3, restoreFrom=source)
    assert "misspelt" in copy.wait_for_reason("ShardFailed")
    copy.patch(restoreFrom={"checkpoint": saved["id"]})
    copy.wait_until_ready()
    client = connect(copy, tmp_path)
    assert len(client) == len(ids)
    np.testing.assert_array_equal(client.lookup(ids), rows)

    # The same epoch gives the same rows only if the optimiser's state came along.
    train(client, training.ratings)
    # A restart neither restores again nor needs the source's keys.
    kubectl("delete", "secret", "restore-keys")
    kubectl("delete", "pod", "copy-0")
    np.testing.assert_allclose(client.lookup(ids), training.rows(), rtol=0, atol=1e-6)
