"""Changing the number of shards of a table that is being trained."""

import os
from pathlib import Path

import bucket
import numpy as np
from cluster import ROOT, Table, eventually, exists, kill, kubectl, leader, run
from load import Load, ratings
from safetensors.numpy import load_file

import embank
from recommender import DIMENSION

FAIL_POINT = "/var/lib/embank/fail-point"


class Trainer:
    """Trains a table in step with a twin that never moves. Whole gradients make Adagrad's sums exact."""

    def __init__(self, client, twin):
        self.client, self.twin, self.random = client, twin, np.random.default_rng(0)
        self.ids = ratings().ids
        self.squares = np.zeros((len(self.ids), DIMENSION), np.float32)

    def step(self):
        places = self.random.choice(len(self.ids), 200, replace=False)
        ids, gradients = (
            self.ids[places],
            self.random.choice([-2, -1, 1, 3], (200, DIMENSION)).astype(np.float32),
        )
        np.testing.assert_array_equal(self.client.lookup(ids), self.twin.lookup(ids))
        self.client.update(ids, gradients)
        self.twin.update(ids, gradients)
        self.squares[places] += gradients**2


def scale(table, shards):
    kubectl("scale", f"etable/{table.name}", f"--replicas={shards}")
    return table


def assert_has(table, shards):
    status = table.wait_until_ready().resource()["status"]
    assert (status["shards"], status.get("resharding"), len(table.owned("pods"))) == (shards, None, shards)
    assert len(table.request("")[1]["shards"]) == shards


def export(table, folder):
    program, file = Path(os.environ["EMBANK_BIN_DIR"]) / "embank", folder / "rows.safetensors"
    place = ("--url", table.url, "--ca", folder / f"{table.name}.crt")
    token = {"EMBANK_TOKEN": table.auth()["adminToken"]}
    run(program, "export", table.name, file, "--state", *place, env=os.environ | token)
    tensors = load_file(file)
    return [tensors[name][np.argsort(tensors["ids"])] for name in ("ids", "values", "state")]


def test_a_table_goes_from_2_to_3_to_1_shards_under_a_trainer_and_ends_with_exactly_the_reference(tmp_path):
    table = Table("ratings").apply_example(
        checkpoints={"objectStore": bucket.object_store()},
        deletionPolicy="Delete",
        pod={"env": [{"name": "EMBANK_FAIL_POINT", "value": FAIL_POINT}]},
    )
    manifest = tmp_path / "twin.yaml"
    manifest.write_text(
        (ROOT / "examples/kubernetes/ratings.yaml").read_text().partition("  checkpoints:")[0]
    )
    runs, reader = table.wait_until_ready().runs(), table.connect(tmp_path)
    trainer = Trainer(table.connect(tmp_path), embank.open(manifest, tmp_path / "twin"))

    def in_first_pod(script):
        return kubectl("exec", "ratings-0", "--", "sh", "-c", script)

    with trainer.twin:
        with Load(trainer.step) as load:
            load.goes_on()
            in_first_pod(f"echo 'pause 0 move copy' > {FAIL_POINT}")
            try:
                scale(table, 3).wait_for("Ready", "False", "Resharding", "from 2 to 3 shards: copying")
                eventually("the copy to pause", lambda: in_first_pod(f"ls {FAIL_POINT}.hit || true"))
                status = table.resource()["status"]
                assert (status["shards"], status["resharding"]["to"], status["readyShards"]) == (2, 3, 2)
                # Lookups go on. These ids are never trained, so the write that waits can't matter.
                unseen = -np.arange(1, 50)
                np.testing.assert_array_equal(reader.lookup(unseen), trainer.twin.lookup(unseen))
                kill(eventually("a leader", leader))
            finally:
                in_first_pod(f"rm -f {FAIL_POINT}*")
            assert_has(table, 3)
            assert table.runs()[:2] == runs
            load.goes_on()

            assert_has(scale(table, 1), 1)
            assert table.runs() == runs[:1]
            load.goes_on()
        print(f"\n{load.steps} steps")
        ids, rows, state = export(table, tmp_path)
        is_trained = trainer.squares.any(axis=1)
        np.testing.assert_array_equal(ids, trainer.ids[is_trained])
        np.testing.assert_array_equal(rows, trainer.twin.lookup(ids))
        np.testing.assert_array_equal(state, trainer.squares[is_trained])
    table.wait_for_event("Normal", "Resharding")
    table.wait_for_event("Normal", "Resharded")
    eventually("the volumes of the shards that went to go", lambda: len(table.owned("pvc")) == 1)


def test_a_move_that_fails_leaves_the_table_working_and_can_be_taken_back(tmp_path):
    no_bucket = bucket.object_store() | {"url": "s3://absent/embank"}
    table = Table("unmoved").apply(checkpoints={"objectStore": no_bucket}).wait_until_ready()
    client, ids = table.connect(tmp_path), list(range(20))
    rows = [[id, 0, 0, 1] for id in ids]
    table.patch(shards=2).wait_for_fault("ReshardFailed", "from 1 to 2 shards")
    client.put(ids, rows)
    assert (client.lookup(ids).tolist(), table.resource()["status"]["shards"]) == (rows, 1)

    assert_has(scale(table, 1), 1)
    table.wait_for_event("Normal", "VolumeRetained")
    assert len(table.owned("pvc")) == 2
    assert not exists("pod/unmoved-1")

    table.patch(shards=2, checkpoints={"objectStore": bucket.object_store()})
    assert_has(table, 2)
    table.wait_for_event("Normal", "VolumeReused")
    assert (client.lookup(ids).tolist(), len(client)) == (rows, len(ids))
