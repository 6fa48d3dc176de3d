"""What the API server refuses, and how the operator handles tables that can't run or go away."""

import re

import bucket
import pytest
from cluster import ROOT, CommandFailed, Table, eventually, get, kubectl


def test_the_examples_are_accepted():
    accepted = kubectl("apply", "--dry-run=server", "--filename", ROOT / "examples/kubernetes")
    assert accepted.count("embeddingtable.embank.dev/") == 3


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        pytest.param("a" * 53, {}, "at most 52 characters", id="long-name"),
        ("my.table", {}, "no dots"),
        ("1st", {}, "start with a letter"),
        ("typo", {"dimensions": 4}, "unknown field"),
        ("no-keys", {"checkpoints": {"objectStore": {"url": "s3://b"}}}, "credentialsSecret"),
        ("no-keys", {"restoreFrom": {"objectStore": {"url": "gs://b"}, "table": "t"}}, "credentialsSecret"),
        ("folder", {"checkpoints": {"objectStore": {"url": "file:///b"}}}, "share no folder"),
    ],
)
def test_a_table_that_cannot_work_is_refused(name, spec, message):
    with pytest.raises(CommandFailed, match=message):
        Table(name).apply("--dry-run=server", **spec)


@pytest.fixture(scope="module")
def invalid():
    """Passes the CRD's schema, but can't even be parsed. It stays while the other tests run."""
    return Table("invalid").apply(caches={"memory": {"size": "9000Pi"}})


def test_an_invalid_spec_is_explained(invalid):
    assert "9000Pi" in invalid.wait_for_reason("InvalidSpec")
    assert invalid.owned("statefulsets") == []


@pytest.mark.parametrize(
    ("field", "edit"),
    [
        ("dimension", {"dimension": 8}),
        ("initializer", {"initializer": {"low": -1}}),
        ("optimizer.type", {"optimizer": {"type": "adagrad"}}),
        ("shards", {"shards": 2}),
        ("storage", {"storage": {"storageClassName": "fast"}}),
    ],
)
def test_a_fixed_field_cannot_change(invalid, field, edit):
    with pytest.raises(CommandFailed, match=re.escape(f"{field} can't change")):
        invalid.patch(**edit)


def test_an_object_of_someone_else_is_left_alone():
    kubectl("create", "secret", "generic", "taken-auth", "--from-literal=password=theirs")
    before = get("secret", "taken-auth")
    table = Table("taken").apply()
    assert "Secret taken-auth" in table.wait_for_reason("NameTaken")
    table.delete()
    assert get("secret", "taken-auth") == before


def test_a_stuck_table_says_why_and_heals_when_edited():
    checkpoints = {"objectStore": bucket.object_store(secret="misspelt")}
    table = Table("stuck").apply(shards=2, checkpoints=checkpoints, pod={"nodeSelector": {"pool": "none"}})
    assert "selector" in table.wait_for_reason("Unschedulable")
    table.patch(pod={"nodeSelector": None})
    assert 'secret "misspelt" not found' in table.wait_for_reason("CannotStart")
    table.patch(checkpoints=None, caches={"gpu": {"rows": 100}})
    assert "spec.caches.gpu" in table.wait_for_reason("ShardFailed")

    # The node's GPUs are fake, so this is a GPU that doesn't work.
    table.patch(caches={"gpu": {"optional": True}})
    table.wait_until_ready()
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in table.owned("pods")]
    assert limits == [{"nvidia.com/gpu": "1"}] * 2
    assert table.request("")[1]["device"] == "cpu"
    table.delete()


def test_a_recreated_table_neither_adopts_nor_deletes_retained_volumes():
    # The longest name, which everything made from it has to fit.
    table = Table("r" * 52)

    def claims():
        return {claim["metadata"]["uid"] for claim in table.owned("pvc")}

    table.apply().wait_until_ready()
    assert table.request("/put", {"ids": [1], "values": [[1, 2, 3, 4]]})[0] == 200
    retained = claims()
    table.delete()
    assert table.owned("statefulsets,pods,services,configmaps,secrets") == []

    table.apply(deletionPolicy="Delete").wait_until_ready()
    assert table.request("")[1]["rows"] == 0
    assert (len(retained), len(claims())) == (1, 2)
    table.delete()
    eventually("only the retained claim to be left", lambda: claims() == retained)


def test_a_shard_that_lost_its_volume_does_not_start_empty():
    table = Table("unlucky").apply().wait_until_ready()
    assert table.request("/put", {"ids": [1], "values": [[1, 2, 3, 4]]})[0] == 200
    eventually("the marker", lambda: "created" in get("configmap", "unlucky-manifest")["data"])
    kubectl("delete", "pvc", "--selector=embank.dev/table=unlucky", "--wait=false")
    kubectl("delete", "pod", "unlucky-0")
    assert "has lost its data" in table.wait_for_reason("ShardFailed")
    table.delete()
