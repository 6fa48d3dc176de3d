"""A running table: its objects, and what happens when they or its spec change."""

import time

import bucket
import pytest
from cluster import (
    CommandFailed,
    Table,
    apply,
    eventually,
    evict,
    exists,
    get,
    held,
    kill,
    kubectl,
    patch,
    uids,
)

IDS, ROWS = list(range(20)), [[id, 0, 0, 1] for id in range(20)]


@pytest.fixture(scope="module")
def table():
    kubectl("create", "serviceaccount", "uploader")
    pod = {"serviceAccountName": "uploader", "metadata": {"labels": {"azure.workload.identity/use": "true"}}}
    started = time.monotonic()
    table = Table("changing").apply(shards=2, caches={}, pod=pod, deletionPolicy="Delete").wait_until_ready()
    print(f"\nReady {time.monotonic() - started:.1f} s after kubectl apply")
    assert table.request("/put", {"ids": IDS, "values": ROWS})[0] == 200
    return table


def assert_whole(table):
    assert table.wait_until_ready().request("/lookup", {"ids": IDS}) == (200, {"values": ROWS})


def test_a_pod_has_what_it_needs_and_no_more(table):
    pod = get("pod", "changing-0")
    spec, (node,) = pod["spec"], pod["spec"]["containers"]
    assert 1024 + 768 < int(node["resources"]["requests"]["memory"].removesuffix("Mi")) < 4096
    assert spec["terminationGracePeriodSeconds"] >= 40
    assert node["startupProbe"]["failureThreshold"] * node["startupProbe"]["periodSeconds"] >= 86400
    assert spec["topologySpreadConstraints"][0]["topologyKey"] == "kubernetes.io/hostname"
    assert (spec["serviceAccountName"], pod["metadata"]["labels"]["azure.workload.identity/use"]) == (
        "uploader",
        "true",
    )
    files = kubectl("exec", "changing-0", "--", "sh", "-c", "ls /etc/embank-tls; cat /proc/mounts")
    assert "tls.key" in files
    assert "ca.key" not in files
    assert "serviceaccount" not in files
    table.wait_for_event("Normal", "Serving")
    assert all(kind == "Normal" for kind, _ in table.events())


def test_the_network_policy_selects_the_pods_and_follows_the_spec(table):
    def admitted():
        return get("networkpolicy", "changing")["spec"]["ingress"][0]["from"]

    selector = get("networkpolicy", "changing")["spec"]["podSelector"]["matchLabels"]
    assert selector.items() <= get("pod", "changing-1")["metadata"]["labels"].items()
    assert {"podSelector": {}} in admitted()
    trainers = {"podSelector": {"matchLabels": {"role": "trainer"}}}
    table.patch(access={"from": [trainers]}).wait_until_ready()
    assert admitted()[2:] == [trainers]
    table.patch(access={"networkPolicy": False}).wait_until_ready()
    assert not exists("networkpolicy", "changing")
    table.patch(access=None).wait_until_ready()


def test_only_one_shard_can_be_evicted_at_a_time(table):
    eventually("the budget", lambda: get("pdb", "changing")["status"]["disruptionsAllowed"] == 1)
    with held("changing-0"):
        evict("changing-0")
        eventually("the eviction to show", lambda: table.resource()["status"]["readyShards"] == 1)
        with pytest.raises(CommandFailed, match="disruption budget"):
            evict("changing-1")
    assert_whole(table)


def test_drift_is_repaired_and_takes_no_volume_with_it(table):
    eventually("the marker", lambda: "created" in get("configmap", "changing-manifest")["data"])
    manifest, claims = get("configmap", "changing-manifest")["data"], table.owned("pvc")
    patch("configmap", "changing-manifest", data=dict.fromkeys(manifest, "edited"))
    patch("service", "changing", spec={"selector": {"app": "other"}})
    kubectl("label", "networkpolicy", "changing", "embank.dev/uid-")
    kubectl("delete", "pdb/changing", "service/changing-shards")
    kubectl("scale", "statefulset", "changing", "--replicas=3")
    eventually("the replicas", lambda: get("statefulset", "changing")["spec"]["replicas"] == 2)
    eventually("the manifest", lambda: get("configmap", "changing-manifest")["data"] == manifest)
    eventually("the selector", lambda: "app" not in get("service", "changing")["spec"]["selector"])
    eventually("the label", lambda: "embank.dev/uid" in get("netpol", "changing")["metadata"]["labels"])
    eventually("what was deleted", lambda: exists("pdb/changing") and exists("service/changing-shards"))

    old = uids(table.owned("pods"))
    kubectl("delete", "statefulset", "changing")
    eventually("the old pods to go", lambda: not old & uids(table.owned("pods")))
    assert_whole(table)
    assert uids(claims) <= uids(table.owned("pvc"))


def test_a_bad_edit_stops_at_one_pod_and_heals_unaided_once_it_is_taken_back(table):
    def first():
        return get("pod", "changing-0")

    healthy = first()["metadata"]["uid"]
    table.patch(pod={"image": "localhost:1/absent:0"}, caches={"gpu": {"rows": 100}})
    table.wait_for_fault("CannotStart", "absent:0")

    # With the new manifest this pod would fail too, for want of a GPU.
    files = ("exec", "changing-0", "--", "ls", "/etc/embank")
    eventually("the new manifest to reach it", lambda: kubectl(*files).count(".yaml") == 2)
    kill(first())
    eventually(
        "its restart",
        lambda: [c for c in first()["status"]["containerStatuses"] if c["restartCount"] and c["ready"]],
    )
    assert first()["metadata"]["uid"] == healthy
    assert_whole(table.patch(pod={"image": None}, caches={"gpu": None}))


def test_volumes_grow_or_are_clearly_refused(table):
    runs = table.runs()
    table.patch(storage={"size": "20Gi"})
    table.wait_for_fault("VolumeCannotGrow", "can't grow to 20Gi")
    table.patch(storage={"size": "10Gi"}).wait_until_ready().wait_for("Degraded", "False", "Healthy")

    patch("storageclass", "standard", allowVolumeExpansion=True)
    table.patch(storage={"size": "20Gi"}).wait_for("Progressing", "True", "VolumeGrowing")
    # The API server may refuse a claim until it has seen the class change.
    table.wait_for("Degraded", "False", "Healthy")
    claims = table.wait_until_ready().owned("pvc")[:2]
    (template,) = get("statefulset", "changing")["spec"]["volumeClaimTemplates"]
    assert [claim["spec"]["resources"]["requests"] for claim in (*claims, template)] == [
        {"storage": "20Gi"}
    ] * 3

    def play_the_driver(**status):
        """This cluster has none that grows volumes."""
        for claim in claims:
            patch("pvc", claim["metadata"]["name"], "--subresource=status", status=status)

    play_the_driver(conditions=[{"type": "ControllerResizeError", "status": "True", "message": "over quota"}])
    table.wait_for_fault("VolumeCannotGrow", "over quota")
    play_the_driver(conditions=None, capacity={"storage": "20Gi"})
    table.wait_for("Degraded", "False", "Healthy")
    table.wait_for("Progressing", "False", "Idle")
    with pytest.raises(CommandFailed, match="can't shrink"):
        table.patch(storage={"size": "15Gi"})
    assert table.runs() == runs

    # The scaling by hand, above, may have made a third.
    table.delete()
    eventually("every claim to go", lambda: not table.owned("pvc"))


def test_a_checkpoint_resource_reports_its_result():
    def status(name, phase):
        kubectl("wait", f"echeckpoint/{name}", f"--for=jsonpath={{.status.phase}}={phase}", "--timeout=150s")
        return get("echeckpoint", name)["status"]

    apply("EmbeddingCheckpoint", "early", spec={"table": "saved", "step": 7})
    assert "no table saved" in status("early", "Pending")["conditions"][0]["message"]
    table = Table("saved").apply(checkpoints={"objectStore": bucket.object_store()}).wait_until_ready()
    status("early", "Complete")
    table.request("/put", {"ids": IDS, "values": ROWS})
    apply("EmbeddingCheckpoint", "filled", spec={"table": "saved"})
    kubectl("wait", "echeckpoint/filled", "--for=condition=Ready", "--timeout=150s")
    taken = status("filled", "Complete")["checkpoint"]
    assert taken["rows"] == len(IDS)

    kubectl("delete", "echeckpoint", "early")
    apply("EmbeddingCheckpoint", "early", spec={"table": "saved"})
    assert "already named" in status("early", "Failed")["conditions"][0]["message"]
    stored = [manifest["checkpoint"] for manifest in bucket.manifests(bucket.prefix(table)).values()]
    assert sorted((c["name"], c["step"]) for c in stored) == [("early", 7), ("filled", None)]
    eventually("the table's status", lambda: table.resource()["status"].get("lastCheckpoint") == taken)
    table.wait_for("Checkpointed", "True", "CheckpointComplete")


def test_new_bucket_keys_reach_the_pods():
    bucket.create_secret("rotated-keys")
    table = Table("rekeyed").apply(checkpoints={"objectStore": bucket.object_store("rotated-keys")})
    (old,) = table.wait_until_ready().owned("pods")
    patch("secret", "rotated-keys", stringData={"AWS_ACCESS_KEY_ID": "next"})
    eventually("a roll", lambda: old["metadata"]["uid"] not in kubectl("get", "pods", "--output=json"))
    table.wait_until_ready()
    assert "AWS_ACCESS_KEY_ID=next" in kubectl("exec", "rekeyed-0", "--", "env")


@pytest.mark.parametrize("blocked", [False, True], ids=["io_uring-allowed", "io_uring-blocked"])
def test_the_ssd_tier_serves_from_its_own_volume(blocked, tmp_path):
    if blocked and get("nodes")["items"][0]["metadata"]["name"] != "kube-lab":
        pytest.skip("only kube-lab has the profile")
    profile = {"type": "Localhost", "localhostProfile": "no-io-uring.json"} if blocked else None
    ssd = {"size": "64Mi", "storageClassName": "standard", "directory": "/etc"}
    table = Table(f"ssd-{blocked}".lower())
    table.apply(
        caches={"memory": {"rows": 100}, "ssd": ssd}, pod={"seccompProfile": profile}
    ).wait_until_ready()
    client, ids = table.connect(tmp_path), list(range(20_000))
    rows = [[id, 0, 0, 1] for id in ids]
    client.put(ids, rows)

    def hits():
        assert client.lookup(ids).tolist() == rows
        return table.request("")[1]["caches"]["ssd"]["hits"]

    client.checkpoint()
    eventually("the SSD tier to be used", hits)
    path = table.request("")[1]["shards"][0]["paths"]["ssd"]
    print(f"\n{path}")
    assert "threads" in path or not blocked
    assert ".cache" in kubectl("exec", f"{table.name}-0", "--", "find", "/var/cache/embank")
    assert exists("pvc", f"{table.name}-0-ssd")
