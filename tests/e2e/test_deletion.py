"""Deleting and recreating tables, and losing their volumes."""

import bucket
import pytest
from cluster import Table, eventually, exists, get, kubectl, uids

import embank

IDS = list(range(20))


def rows(value):
    return [[id, value, 0, 1] for id in IDS]


def claims(table):
    return uids(table.owned("pvc"))


def wait_until_gone(table):
    kinds = "statefulsets,pods,services,configmaps,secrets,pdb,networkpolicies,podmonitors"
    eventually("the table's objects to go", lambda: not table.owned(kinds))


def lose_volume(table, shard):
    eventually("the marker", lambda: "created" in get("configmap", f"{table.name}-manifest")["data"])
    (volume,) = [
        v for v in get("pod", f"{table.name}-{shard}")["spec"]["volumes"] if "persistentVolumeClaim" in v
    ]
    kubectl("delete", "pvc", volume["persistentVolumeClaim"]["claimName"], "--wait=false")
    kubectl("delete", "pod", f"{table.name}-{shard}")


@pytest.fixture(scope="module")
def tables():
    """All at once, to share the wait."""
    saved = {"checkpoints": {"objectStore": bucket.object_store()}, "deletionPolicy": "Delete"}
    no_bucket = bucket.object_store() | {"url": "s3://absent/embank"}
    doomed = saved | {"checkpoints": {"objectStore": no_bucket}}
    specs = {
        # The longest name, which everything made from it has to fit.
        "r" * 52: {},
        "reborn": saved | {"shards": 2},
        "foreground": saved,
        "orphaned": saved,
        "late": doomed | {"finalCheckpoint": {"deadlineSeconds": 5}},
        "skipped": doomed,
    }
    tables = {name: Table(name).apply(**spec) for name, spec in specs.items()}
    for table in tables.values():
        assert table.wait_until_ready().request("/put", {"ids": IDS, "values": rows(1)})[0] == 200
    return tables


def test_a_recreated_table_neither_adopts_nor_deletes_retained_volumes(tables):
    table = tables["r" * 52]
    retained = claims(table)
    table.delete()
    table.apply(deletionPolicy="Delete").wait_until_ready()
    assert table.request("")[1]["rows"] == 0
    assert (len(retained), len(claims(table))) == (1, 2)

    # With no bucket to come back from.
    lose_volume(table, 0)
    table.wait_for_fault("ShardFailed", "has lost its data")
    table.delete()
    wait_until_gone(table)
    eventually("only the retained claim to be left", lambda: claims(table) == retained)


def test_a_table_comes_back_from_its_final_checkpoint_and_then_from_its_own(tables, tmp_path):
    table = tables["reborn"]
    old, uid = bucket.prefix(table), table.resource()["metadata"]["uid"]
    table.delete()
    assert ("Normal", "FinalCheckpoint") in table.events()
    eventually("the volumes to go", lambda: not claims(table))
    before = {key for key in bucket.objects() if key.startswith(old)}, bucket.manifests(old)

    source = {"objectStore": bucket.object_store(), "table": "reborn", "uid": uid}
    checkpoints = {"keep": 1, "objectStore": bucket.object_store()}
    client = (
        table.apply(shards=2, restoreFrom=source, checkpoints=checkpoints)
        .wait_until_ready()
        .connect(tmp_path)
    )
    assert client.lookup(IDS).tolist() == rows(1)
    for value in (2, 3):
        client.put(IDS, rows(value))
        _, newest = table.request("/checkpoints?wait=true", {})

    lose_volume(table, 0)
    with pytest.raises(embank.RolledBack, match=newest["id"]):
        client.lookup(IDS)
    assert table.wait_until_ready().connect(tmp_path).lookup(IDS).tolist() == rows(3)
    assert ({key for key in bucket.objects() if key.startswith(old)}, bucket.manifests(old)) == before


def test_a_foreground_deletion_takes_the_final_checkpoint_too(tables):
    table = tables["foreground"]
    prefix = bucket.prefix(table)
    table.delete("--cascade=foreground")
    assert [manifest["checkpoint"]["rows"] for manifest in bucket.manifests(prefix).values()] == [len(IDS)]
    wait_until_gone(table)


def test_an_orphaning_deletion_leaves_everything_running(tables):
    table = tables["orphaned"]
    table.delete("--cascade=orphan")
    assert [claim["metadata"].get("deletionTimestamp") for claim in table.owned("pvc")] == [None]
    assert table.request("/lookup", {"ids": IDS}) == (200, {"values": rows(1)})
    kubectl("delete", "statefulset", "orphaned")


def test_a_missed_deadline_keeps_the_volumes(tables):
    table = tables["late"]
    table.delete()
    assert ("Warning", "FinalCheckpointMissed") in table.events()
    assert [claim["metadata"].get("deletionTimestamp") for claim in table.owned("pvc")] == [None]


def test_the_final_checkpoint_can_be_skipped(tables):
    table = tables["skipped"]
    table.delete("--wait=false")
    table.wait_for("Checkpointed", "False", "CheckpointFailing")
    table.wait_for("Ready", "False", "Deleting", "skip-final-checkpoint")
    kubectl("annotate", "embeddingtable", "skipped", "embank.dev/skip-final-checkpoint=true")
    eventually("the table and its volume to go", lambda: not exists("etable/skipped") and not claims(table))


def test_a_table_does_not_hold_up_its_namespace():
    kubectl("create", "namespace", "brief")
    keys = [f"--from-literal={key}=dummy" for key in bucket.KEYS]
    kubectl("create", "secret", "generic", "s3-keys", *keys, "--namespace=brief")
    Table("brief").apply("--namespace=brief", checkpoints={"objectStore": bucket.object_store()})
    kubectl("wait", "etable/brief", "--for=condition=Ready", "--timeout=150s", "--namespace=brief")
    kubectl("delete", "namespace", "brief", "--timeout=150s")
