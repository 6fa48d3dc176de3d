"""A trainer, its table, and a serving table with two replicas that is read all the while."""

import time
from functools import partial

import bucket
import numpy as np
import pytest
from cluster import CommandFailed, Table, apply, eventually, evict, get, held, is_up, kill, kubectl, uids
from load import Load, ratings

from recommender import train


class Pipeline:
    """Publishes checkpoints, and checks that each lookup gives exactly the rows of the one that it names."""

    def __init__(self, source, folder):
        self.ratings, self.trained = ratings(), source.connect(folder)
        # Of every shard. Each epoch changes all of their rows.
        self.ids = np.random.default_rng(0).choice(self.ratings.ids, 500)
        self.versions, self.first_served, self.replies = {}, {}, set()
        self.last_version, self.slowest = None, 0

    def publish(self):
        train(self.trained, self.ratings)
        rows = self.trained.lookup(self.ids).astype(np.float16).astype(np.float32)
        version = self.trained.checkpoint(step=len(self.versions)).id
        self.versions[version] = rows
        return version

    def look_up(self, client):
        started = time.monotonic()
        rows, version = client.lookup_with_version(self.ids)
        self.slowest = max(self.slowest, time.monotonic() - started)
        self.first_served.setdefault(version, time.monotonic())
        # Checked later, since a version may be served before the trainer has been told its id.
        self.replies.add((version, rows.tobytes()))
        self.last_version = version

    def check(self):
        assert self.replies
        for version, rows in self.replies:
            np.testing.assert_array_equal(np.frombuffer(rows, np.float32), self.versions[version].ravel())


@pytest.fixture(scope="module")
def table():
    store = {"objectStore": bucket.object_store()}
    source = Table("ratings").apply_example(checkpoints=store).resource()["metadata"]
    # Another module's table of that name has left checkpoints in the bucket.
    which = {"namespace": source["namespace"], "uid": source["uid"]}
    return Table("ratings-serving").apply_example(follow=store | which)


@pytest.fixture(scope="module")
def pipeline(table, tmp_path_factory):
    pipeline = Pipeline(Table("ratings").wait_until_ready(), tmp_path_factory.mktemp("ratings"))
    table.wait_for_fault("CannotFollow", "ratings")
    pipeline.publish()
    table.wait_until_ready()
    return pipeline


@pytest.fixture
def load(table, pipeline, tmp_path):
    pipeline.slowest = 0
    with Load(partial(pipeline.look_up, table.connect(tmp_path, table.auth()["readToken"]))) as load:
        load.goes_on()
        yield load
        load.goes_on()
    pipeline.check()
    print(f"\n{load.steps} lookups, the slowest in {pipeline.slowest:.2f} s")


def wait_until_served(table, pipeline, load, version):
    load.until(f"version {version}", lambda: pipeline.last_version == version)
    eventually(
        "the status to show it", lambda: table.resource()["status"].get("version", {}).get("id") == version
    )


def publish(pipeline, load):
    version, complete = pipeline.publish(), time.monotonic()
    load.until(f"version {version}", lambda: pipeline.last_version == version)
    print(
        f"\ncheckpoint {version} was served {pipeline.first_served[version] - complete:.1f} s after complete"
    )
    return version


def test_each_checkpoint_is_served_also_while_a_replica_is_dead(table, pipeline, load):
    def allowed_evictions():
        return get("pdb", table.name)["status"]["disruptionsAllowed"]

    publish(pipeline, load)
    publish(pipeline, load)
    eventually("the budget", lambda: allowed_evictions() == 1)
    # Clients retry for minutes, so only a replica that stays away shows that they fail over.
    with held("ratings-serving-0"):
        kill(get("pod", "ratings-serving-0"))
        kubectl("delete", "pod", "ratings-serving-0", "--wait=false")
        eventually("the budget to be spent", lambda: allowed_evictions() == 0)
        with pytest.raises(CommandFailed, match="disruption budget"):
            evict("ratings-serving-2")
        newest = publish(pipeline, load)
        table.wait_for("Ready", "False", "Updating", "ratings-serving-0 is stopping")
        assert table.resource()["status"]["readyShards"] == 2
    table.wait_until_ready()
    wait_until_served(table, pipeline, load, newest)
    assert newest in kubectl("get", "etable", table.name).split()


def test_a_pin_rolls_back_without_a_restart(table, pipeline, load):
    runs, newest, oldest = table.runs(), publish(pipeline, load), min(pipeline.versions)
    table.patch(follow={"checkpoint": "misspelt"}).wait_for_fault("CannotFollow", "misspelt")
    load.goes_on()
    assert pipeline.last_version == newest

    table.patch(follow={"checkpoint": "step=0"}).wait_until_ready()
    load.goes_on()
    assert pipeline.last_version == table.resource()["status"]["version"]["id"] == oldest
    table.patch(follow={"checkpoint": "latest"}).wait_until_ready()
    wait_until_served(table, pipeline, load, newest)
    assert table.runs() == runs


def test_a_roll_waits_for_a_replica_that_is_away(table, load):
    before = table.owned("pods")
    with held("ratings-serving-0"):
        kubectl("delete", "pod", "ratings-serving-0", "--wait=false")
        table.wait_for("Ready", "False", "Updating", "ratings-serving-0 is stopping")
        table.patch(caches={"memory": {"size": "32Mi"}}).wait_for("Ready", "False", "Updating")
        eventually(
            "the replica to stop", lambda: get("pod", "ratings-serving-0")["status"]["phase"] != "Running"
        )
        load.goes_on()
        assert uids(filter(is_up, table.owned("pods"))) == uids(before[1:])
    assert not uids(table.wait_until_ready().owned("pods")) & uids(before)


def test_shards_and_replicas_change_under_load(table, pipeline, load):
    def names(kind):
        return [item["metadata"]["name"].partition("ratings-serving-")[2] for item in table.owned(kind)]

    # The old pods serve for as long as the new ones can't.
    table.patch(shards=1, replicas=1, pod={"nodeSelector": {"pool": "none"}}).wait_for_fault("Unschedulable")
    assert table.request("/lookup", {"ids": [1]})[0] == 200
    assert table.resource()["status"]["shards"] == 2
    table.patch(pod=None).wait_until_ready()
    assert (names("pods"), table.resource()["status"]["shards"]) == (["b-0"], 1)
    eventually("the old volumes to go", lambda: names("pvc") == ["b-0"])
    load.goes_on()

    table.patch(replicas=2).wait_until_ready()
    assert names("pods") == ["b-0", "b-1"]
    publish(pipeline, load)


def test_a_serving_table_takes_no_checkpoint(table):
    apply("EmbeddingCheckpoint", "of-a-follower", spec={"table": table.name})
    kubectl("wait", "echeckpoint/of-a-follower", "--for=jsonpath={.status.phase}=Failed", "--timeout=150s")
    assert "name its source" in get("echeckpoint", "of-a-follower")["status"]["conditions"][0]["message"]

    table.patch(deletionPolicy="Delete")
    eventually("the finalizer", lambda: table.resource()["metadata"].get("finalizers"))
    table.delete()
    eventually("the volumes to go", lambda: not table.owned("pvc"))
    assert not [key for key in bucket.objects() if f"/{table.name}/" in key]
