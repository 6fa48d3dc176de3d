"""What the API server refuses and fills in, and what a stuck table says."""

import re

import bucket
import pytest
from cluster import ROOT, CommandFailed, Table, apply, get, kubectl


def test_the_examples_are_accepted():
    folder = ROOT / "examples/kubernetes"
    accepted = kubectl("apply", "--dry-run=server", "--filename", folder)
    assert accepted.count(".embank.dev/") == len(list(folder.iterdir()))


def store(**fields):
    return {"checkpoints": {"objectStore": {"url": "s3://b", "credentialsSecret": "keys", **fields}}}


FOLLOW = {"follow": {"table": "t", **store()["checkpoints"]}}


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        pytest.param("a" * 53, {}, "at most 52 characters", id="long-name"),
        ("my.table", {}, "no dots"),
        ("1st", {}, "start with a letter"),
        ("typo", {"dimensions": 4}, "unknown field"),
        ("no-keys", store(credentialsSecret=None), "credentialsSecret"),
        ("no-keys", {"restoreFrom": {"objectStore": {"url": "gs://b"}, "table": "t"}}, "credentialsSecret"),
        ("folder", store(url="file:///b"), "share no folder"),
        ("plain", store(endpoint="http://minio"), "allowHttp"),
        ("password", store(endpoint="https://me:word@minio"), "not in a URL"),
        ("path", store(credentialsSecret="../other/keys"), "name of a Secret"),
        ("six-fields", {"checkpoints": {"schedule": "0 0 3 * * *"}}, "five fields"),
        ("no-hour", {"checkpoints": {"schedule": "0 24 * * *"}}, "five fields"),
        ("keeps-none", {"checkpoints": {"keep": 0}}, "at least 1"),
        ("both", {"caches": {"ssd": {"size": "1Gi", "rows": 5}}}, "not both"),
        ("empty", {"caches": {"gpu": {"size": 0}}}, "above 0"),
        ("huge", {"storage": {"size": "9000Pi"}}, "at most 8Pi"),
        ("copies", {"replicas": 2}, "with follow can have replicas"),
        ("coarse", {"dtype": "int8"}, "with follow can have dtype int8"),
        pytest.param("a" * 51, FOLLOW, "at most 50 characters", id="long-follower"),
        ("crowd", FOLLOW | {"shards": 600, "replicas": 2}, "1024 at most"),
        ("restored", FOLLOW | {"restoreFrom": FOLLOW["follow"]}, "can't have restoreFrom"),
        ("scheduled", FOLLOW | {"checkpoints": {"schedule": "@daily"}}, "can't have checkpoints.schedule"),
        ("expiring", FOLLOW | {"expireAfter": "1d"}, "can't have expireAfter"),
        ("choosy", FOLLOW | {"admission": {"minUpdates": 2}}, "can't have admission"),
        ("no-keys", {"follow": {"objectStore": {"url": "gs://b"}, "table": "t"}}, "credentialsSecret"),
        ("two-units", {"expireAfter": "1h30m"}, "one unit"),
        ("never", {"admission": {"minUpdates": 0}}, "minUpdates"),
        ("few-counts", {"admission": {"minUpdates": 2, "size": "1Ki"}}, "at least 16Ki"),
    ],
)
def test_a_table_that_cannot_work_is_refused(name, spec, message):
    with pytest.raises(CommandFailed, match=message):
        Table(name).apply("--dry-run=server", **spec)


@pytest.mark.parametrize("schedule", ["0 3 * * *", "*/15 0-6,22 1,15 JAN-mar mon-FRI", "@daily"])
def test_a_cron_jobs_schedule_is_accepted(schedule):
    Table("scheduled").apply("--dry-run=server", checkpoints={"schedule": schedule})


@pytest.fixture(scope="module")
def stuck():
    """All at once, since some take a while to be sure of."""
    kubectl("create", "secret", "generic", "taken-auth", "--from-literal=password=theirs")
    specs = {
        "unbound": {"storage": {"storageClassName": "absent"}},
        "invalid": {"checkpoints": {"schedule": "0 0 30 2 *"}},
        "cramped": {"pod": {"resources": {"limits": {"memory": "16Mi"}}}},
        "greedy": {"caches": {"gpu": {"rows": 100}}, "pod": {"resources": {"limits": {"nvidia.com/gpu": 9}}}},
        "misplaced": {"pod": {"nodeSelector": {"pool": "none"}}},
        "keyless": {"checkpoints": {"objectStore": bucket.object_store(secret="late-keys")}},
        "sourceless": {"restoreFrom": {"objectStore": bucket.object_store(), "table": "misspelt"}},
        "taken": {},
        "podless": {"pod": {"serviceAccountName": "absent"}},
        "mislabelled": {"pod": {"metadata": {"labels": {"not a": "label"}}}},
        "cardless": {"caches": {"gpu": {"rows": 100}, "memory": {"rows": 100}}},
    }
    return {name: Table(name).apply(**spec) for name, spec in specs.items()}


@pytest.mark.parametrize(
    ("field", "edit"),
    [
        ("dimension", {"dimension": 8}),
        ("dtype", {"dtype": "float16"}),
        ("initializer", {"initializer": {"low": -1}}),
        ("optimizer.type", {"optimizer": {"type": "adagrad"}}),
        ("storageClassName", {"storage": {"storageClassName": "fast"}}),
    ],
)
def test_a_fixed_field_cannot_change(stuck, field, edit):
    with pytest.raises(CommandFailed, match=re.escape(f"{field} can't change")):
        stuck["invalid"].patch(**edit)


def test_shards_change_only_with_a_bucket(stuck):
    with pytest.raises(CommandFailed, match=r"without checkpoints\.objectStore"):
        stuck["invalid"].patch(shards=2)
    with pytest.raises(CommandFailed, match=r"without checkpoints\.objectStore"):
        kubectl("scale", "etable/invalid", "--replicas=2")
    stuck["invalid"].patch("--dry-run=server", shards=2, **store())


def test_a_table_cannot_begin_to_follow(stuck):
    with pytest.raises(CommandFailed, match="follow can't be added"):
        stuck["taken"].patch(**FOLLOW)


@pytest.mark.parametrize(
    ("name", "reason", "words"),
    [
        ("invalid", "InvalidSpec", "names no day"),
        ("cramped", "InvalidSpec", "limits memory to 16Mi"),
        ("keyless", "MissingSecret", "Secret late-keys"),
        ("taken", "NameTaken", "Secret taken-auth"),
        ("mislabelled", "ApiRefused", "not a"),
        ("greedy", "NoGpu", "nvidia.com/gpu"),
        ("misplaced", "Unschedulable", "selector"),
        ("sourceless", "RestoreFailed", "misspelt"),
        ("cardless", "ShardFailed", "spec.caches.gpu"),
        ("podless", "CannotStart", "events of StatefulSet podless"),
        ("unbound", "VolumeUnbound", "storage class absent"),
    ],
)
def test_a_stuck_table_says_why(stuck, name, reason, words):
    stuck[name].wait_for_fault(reason, words)
    stuck[name].wait_for("Ready", "False", reason, words)
    stuck[name].wait_for_event("Warning", reason)


def test_defaults_and_columns_show(stuck):
    spec = stuck["invalid"].resource()["spec"]
    assert (spec["shards"], spec["checkpoints"]["keep"], spec["deletionPolicy"]) == (1, 10, "Retain")
    stuck["invalid"].wait_for_fault("InvalidSpec")
    head, row = kubectl("get", "etable", "invalid").splitlines()
    assert head.split()[:7] == ["NAME", "DIMENSION", "SHARDS", "UP", "READY", "REASON", "DEGRADED"]
    assert row.split()[:7] == ["invalid", "4", "1", "0", "False", "InvalidSpec", "True"]


def test_an_object_of_someone_else_is_left_alone(stuck):
    stuck["taken"].wait_for_fault("NameTaken")
    stuck["taken"].delete("--cascade=foreground")
    theirs = get("secret", "taken-auth")
    assert (list(theirs["data"]), theirs["metadata"].get("labels")) == (["password"], None)


def test_the_version_that_the_operator_creates_with_cannot_change_an_object():
    """What keeps the operator off an object that appears just after it has looked."""
    manifest = (
        '{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "raced", "resourceVersion": "1"}}'
    )
    create = ("apply", "--server-side", "--force-conflicts", "--filename=-")
    kubectl(*create, stdin=manifest)
    with pytest.raises(CommandFailed, match="has been modified"):
        kubectl(*create, stdin=manifest)


def test_a_stuck_table_heals_once_its_cause_is_gone(stuck):
    bucket.create_secret("late-keys")
    stuck["misplaced"].patch(pod={"nodeSelector": None})
    # The node's GPUs are fake, so this is a GPU that doesn't work.
    stuck["cardless"].patch(caches={"gpu": {"optional": True}})
    for name in ("misplaced", "cardless", "keyless"):
        stuck[name].wait_until_ready().wait_for("Degraded", "False", "Healthy")
    (pod,) = stuck["cardless"].owned("pods")
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert stuck["cardless"].request("")[1]["device"] == "cpu"


def test_a_checkpoint_resource_is_checked_and_cannot_change():
    with pytest.raises(CommandFailed, match=r"spec\.step"):
        apply("EmbeddingCheckpoint", "fixed", spec={"table": "one", "step": 10**20})
    apply("EmbeddingCheckpoint", "fixed", spec={"table": "one"})
    with pytest.raises(CommandFailed, match="can't change"):
        apply("EmbeddingCheckpoint", "fixed", spec={"table": "another"})
