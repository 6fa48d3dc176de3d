"""The main job: apply a table, train on it, find its checkpoints in the bucket, and restore one."""

import signal

import bucket
import numpy as np
import pytest
from cluster import Table, eventually, get, held, install, kill, kubectl, leader
from load import Load, ratings

from recommender import DIMENSION, LEARNING_RATE, ReferenceTable, train

SPEC = {
    "dimension": DIMENSION,
    "optimizer": {"type": "adagrad", "learningRate": LEARNING_RATE},
    # Far fewer rows than a shard has, so that training evicts.
    "caches": {"memory": {"rows": 1000}},
}


class Training:
    """Trains a table on the cluster and a NumPy reference in step."""

    def __init__(self, resource, folder):
        self.ratings = ratings()
        self.resource = resource
        self.client = resource.connect(folder)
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


@pytest.fixture(scope="module")
def movies():
    checkpoints = {"objectStore": bucket.object_store()}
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


def test_a_requested_checkpoint_restores_onto_another_shard_count(training, tmp_path):
    training.advance()
    _, saved = training.resource.request("/checkpoints?wait=true", {"step": 7})
    assert saved.get("state") == "complete", saved
    assert bucket.manifests(bucket.prefix(training.resource))[saved["id"]]["checkpoint"]["step"] == 7
    ids, rows = training.ratings.ids, training.rows()
    training.advance()

    bucket.create_secret("restore-keys")
    source = {"objectStore": bucket.object_store("restore-keys"), "table": "movies", "checkpoint": "misspelt"}
    copy = Table("copy").apply(**SPEC, shards=3, restoreFrom=source)
    copy.wait_for_fault("RestoreFailed", "misspelt")
    copy.patch(restoreFrom={"checkpoint": saved["id"]})
    copy.wait_until_ready()
    client = copy.connect(tmp_path)
    assert len(client) == len(ids)
    np.testing.assert_array_equal(client.lookup(ids), rows)

    # The same epoch gives the same rows only if the optimiser's state came along.
    train(client, training.ratings)
    # A restart neither restores again nor needs the source's keys.
    kubectl("delete", "secret", "restore-keys")
    kubectl("delete", "pod", "copy-0")
    np.testing.assert_allclose(client.lookup(ids), training.rows(), rtol=0, atol=1e-6)
    copy.delete()


class Trainer:
    """Trains without a pause, on whole numbers, so that every row has exactly one right value."""

    def __init__(self, client):
        self.client, self.steps, self.random = client, 0, np.random.default_rng(0)
        self.reference = np.zeros((5000, 4), np.float32)

    def step(self):
        ids = self.random.integers(len(self.reference), size=200)
        rows = self.client.lookup(ids)
        np.testing.assert_array_equal(rows, self.reference[ids])
        gradients = (3 * rows + self.steps) % 7 - 3
        self.client.update(ids, gradients)
        np.subtract.at(self.reference, ids, gradients)
        self.steps += 1


def test_a_trainer_runs_through_rolls_and_kills_and_ends_with_exactly_the_reference(training, tmp_path):
    exact = {"initializer": {"type": "constant"}, "optimizer": {"learningRate": 1}}
    table = Table("steady").apply(**exact, shards=2, checkpoints={"objectStore": bucket.object_store()})
    trainer, auth = Trainer(table.wait_until_ready().connect(tmp_path)), table.auth()

    def last_exit():
        return get("pod", "steady-0")["status"]["containerStatuses"][0]["lastState"].get("terminated")

    def has_image(name):
        return [pod["spec"]["containers"][0]["image"].split(":")[0] for pod in table.owned("pods")] == [
            name
        ] * 2

    with Load(trainer.step) as load:
        try:
            load.goes_on()
            runs = table.runs()
            with held("steady-1"):
                table.patch(caches={"memory": {"rows": 500}}, checkpoints={"schedule": "* * * * *"})
                table.wait_for("Progressing", "True", "Updating", "steady-1 is stopping")
                kill(eventually("a leader", leader))
            table.wait_until_ready()
            assert not set(runs) & set(table.runs())
            assert all(s["caches"]["memory"]["capacityRows"] >= 500 for s in table.request("")[1]["shards"])
            load.goes_on()

            kill(get("pod", "steady-0"))
            assert eventually("the restart", last_exit)["exitCode"] == 128 + signal.SIGKILL
            load.goes_on()

            # Another name for the same image.
            install("image.repository=docker.io/library/embank")
            eventually("the new image", lambda: has_image("docker.io/library/embank"))
            table.wait_until_ready()
            load.goes_on()

            prefix = bucket.prefix(table)
            install("replicas=0")
            earlier = max(
                [checkpoint["id"] for checkpoint in table.request("/checkpoints")[1]["checkpoints"]],
                default="",
            )
            kubectl("delete", "pod", "steady-1")
            load.goes_on()
            eventually("a scheduled checkpoint", lambda: max(bucket.manifests(prefix), default="") > earlier)
        finally:
            install()
    print(f"\n{trainer.steps} steps")
    np.testing.assert_array_equal(trainer.client.lookup(np.arange(5000)), trainer.reference)
    assert table.auth() == auth
    # This table was rolled too. Its optimiser's state shows only in the next steps.
    training.advance()
