"""An idle operator with many tables. One serves, and the others' pods stay pending for want of machines."""

import json
import re
import time

import bucket
from cluster import OPERATOR_NAMESPACE, Table, apply, eventually, kubectl, leader, process_of

COUNT = 200
# Two rounds of the operator's polling.
IDLE_SECONDS = 35


def count_requests(name, verbs):
    """Has the API server count the operator's requests, in a flow of their own. Its lease is left out."""
    account = {
        "kind": "ServiceAccount",
        "serviceAccount": {"namespace": OPERATOR_NAMESPACE, "name": "embank-operator"},
    }
    groups = [
        "",
        "apps",
        "policy",
        "embank.dev",
        "networking.k8s.io",
        "events.k8s.io",
        "monitoring.coreos.com",
    ]
    rule = {
        "verbs": verbs,
        "apiGroups": groups,
        "resources": ["*"],
        "namespaces": ["*"],
        "clusterScope": True,
    }
    spec = {
        "matchingPrecedence": 500,
        "priorityLevelConfiguration": {"name": "workload-low"},
        "rules": [{"subjects": [account], "resourceRules": [rule]}],
    }
    apply("FlowSchema", name, version="flowcontrol.apiserver.k8s.io/v1", spec=spec)
    line = rf'apiserver_flowcontrol_dispatched_requests_total{{flow_schema="{name}".*}} (\d+)'
    return lambda: sum(map(int, re.findall(line, kubectl("get", "--raw", "/metrics"))))


def test_an_idle_operator_writes_nothing_and_stays_small():
    writes = count_requests("writes", ["create", "update", "patch", "delete", "deletecollection"])
    reads = count_requests("reads", ["get", "list"])
    serving = Table("serving").apply(checkpoints={"objectStore": bucket.object_store()}).wait_until_ready()
    serving.request("/checkpoints?wait=true", {"step": 1})
    spec = {"dimension": 64, "storage": {"storageClassName": "absent"}}
    head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable"}
    tables = [{**head, "metadata": {"name": f"many-{index}"}, "spec": spec} for index in range(COUNT)]
    kubectl("apply", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": tables}))
    eventually("every table to settle", lambda: kubectl("get", "etable").count("VolumeUnbound") == COUNT, 400)
    serving.wait_for("Checkpointed", "True", "CheckpointComplete")
    assert writes() > 10 * COUNT

    def reads_while_silent():
        """The last events follow their statuses, but an operator that writes at each poll never rests."""
        before = writes(), reads()
        time.sleep(IDLE_SECONDS)
        return writes() == before[0] and f"{reads() - before[1]} reads"

    # Spares most runs a second try.
    time.sleep(3)
    silence = eventually("the operator to write nothing", reads_while_silent)
    memory = (process_of(leader()) / "status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", memory)[1]) / 1024
    print(f"\nno writes and {silence}; at most {peak:.0f} MiB so far")
    assert peak < 100
