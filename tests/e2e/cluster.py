"""Drives the test cluster as a user would, through kubectl and HTTPS."""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import embank

NAMESPACE = "tables"
OPERATOR_NAMESPACE = "embank-system"
ROOT = Path(__file__).resolve().parents[2]


class CommandFailed(Exception):
    pass


def run(*command, stdin=None, **options):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300, **options)
    if done.returncode != 0:
        raise CommandFailed(f"{command}: {done.stdout[-2000:]}{done.stderr}")
    return done.stdout


def kubectl(*arguments, stdin=None):
    return run("kubectl", "--namespace", NAMESPACE, *arguments, stdin=stdin)


def get(*what):
    return json.loads(kubectl("get", "--output=json", *what))


def eventually(what, check, seconds=150):
    """Returns the first true value of check()."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.5)
    return value


def apply(kind, name, *options, version="embank.dev/v1alpha1", **fields):
    manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
    kubectl("apply", "--filename=-", *options, stdin=json.dumps(manifest))


def patch(kind, name, *options, **fields):
    kubectl("patch", kind, name, "--type=merge", "--patch", json.dumps(fields), *options)


def exists(*what):
    return bool(kubectl("get", "--ignore-not-found", "--output=name", *what))


def uids(objects):
    return {item["metadata"]["uid"] for item in objects}


def secret(name):
    return {key: base64.b64decode(value).decode() for key, value in get("secret", name)["data"].items()}


def install(*values, chart=ROOT / "charts/embank"):
    """Installs or upgrades the chart, and gives its notes."""
    repository, tag = os.environ["EMBANK_E2E_IMAGE"].split(":")
    parts = [f"monitoring.{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]
    values = ",".join([f"image.repository={repository}", f"image.tag={tag}", *parts, *values])
    notes = run(
        *("helm", "upgrade", "--install", "embank", chart, "--namespace", OPERATOR_NAMESPACE),
        *("--set", values, "--wait", "--timeout=2m"),
    )
    wait_for_operators()
    return notes


def is_up(pod):
    ready = [c["status"] for c in pod["status"].get("conditions", []) if c["type"] == "Ready"]
    return ready == ["True"] and "deletionTimestamp" not in pod["metadata"]


def wait_for_operators():
    """Helm doesn't wait for the pods that a change replaces to go."""
    wanted = get("deployment/embank-operator", "--namespace", OPERATOR_NAMESPACE)["spec"]["replicas"]
    eventually("the operator's pods", lambda: [is_up(pod) for pod in operators()] == [True] * wanted)


def operators():
    return get("pods", "--namespace", OPERATOR_NAMESPACE)["items"]


def leader():
    """The pod that holds the lease, if it exists."""
    holder = get("lease/embank-operator", "--namespace", OPERATOR_NAMESPACE)["spec"].get("holderIdentity")
    return next((pod for pod in operators() if pod["metadata"]["name"] == holder), None)


def process_of(pod):
    """The folder in /proc of a pod's first process, and not of one that `kubectl exec` has left."""
    container = pod["status"]["containerStatuses"][0]["containerID"].split("//")[1]
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_first = re.search(r"^NSpid:.*\s1$", (process / "status").read_text(), re.MULTILINE)
            if is_first and container in (process / "cgroup").read_text():
                found.append(process)
    (process,) = found
    return process


def kill(pod):
    """No signal from inside a container can kill its first process, so this does it from outside."""
    os.kill(int(process_of(pod).name), signal.SIGKILL)


def evict(pod):
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
    kubectl(
        "create", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction", "-f", "-", stdin=eviction
    )


@contextmanager
def held(pod):
    """Once it is deleted, the pod stays stopped and gets no successor until the block ends."""
    patch("pod", pod, metadata={"finalizers": ["example.com/held"]})
    try:
        yield
    finally:
        patch("pod", pod, metadata={"finalizers": None})


class Table:
    """An EmbeddingTable resource."""

    def __init__(self, name):
        self.name = name
        self.url = f"https://{name}.{NAMESPACE}.svc:7400"

    def apply(self, *options, **spec):
        apply(
            "EmbeddingTable",
            self.name,
            *options,
            spec={"dimension": 4, "caches": {"memory": {"rows": 100}}, **spec},
        )
        return self

    def apply_example(self, **changes):
        """Applies the manifest of this name in examples/kubernetes."""
        file = ROOT / f"examples/kubernetes/{self.name}.yaml"
        edit = ("--local", "--type=merge", "--patch", json.dumps({"spec": changes}), "--output=json")
        kubectl("apply", "--filename=-", stdin=kubectl("patch", "--filename", file, *edit))
        return self

    def patch(self, *options, **spec):
        patch("embeddingtable", self.name, *options, spec=spec)
        return self

    def delete(self, *options):
        kubectl("delete", "embeddingtable", self.name, *options)

    def resource(self):
        return get("embeddingtable", self.name)

    def owned(self, kind):
        return get(kind, f"--selector=embank.dev/table={self.name}")["items"]

    def runs(self):
        """Changes whenever a node starts again."""
        return [pod["status"]["containerStatuses"][0]["containerID"] for pod in self.owned("pods")]

    def events(self):
        found = get(
            "events", f"--field-selector=involvedObject.kind=EmbeddingTable,involvedObject.name={self.name}"
        )
        return {(event["type"], event["reason"]) for event in found["items"]}

    def wait_for(self, kind, status, reason, words=""):
        """Waits for a condition that describes the present spec. It must be one that lasts."""

        def messages():
            resource = self.resource()
            wanted = (kind, status, reason, resource["metadata"]["generation"])
            conditions = resource.get("status", {}).get("conditions", [])
            return [
                c["message"]
                for c in conditions
                if (c["type"], c["status"], c["reason"], c["observedGeneration"]) == wanted
                and words in c["message"]
            ]

        eventually(f"{self.name} to report {reason} {words}", messages)

    def wait_until_ready(self):
        """After a change that isn't the spec's, `Ready` may be from before. So this looks at the pods too."""
        kubectl("wait", f"embeddingtable/{self.name}", "--for=condition=Ready", "--timeout=150s")
        eventually(f"the pods of {self.name}", self.has_settled)
        return self

    def has_settled(self):
        found = self.owned("statefulsets,pods")
        sets, pods = ([item for item in found if item["kind"] == kind] for kind in ("StatefulSet", "Pod"))
        if len(sets) != 1 or sets[0]["status"].get("observedGeneration") != sets[0]["metadata"]["generation"]:
            return False
        revisions = [is_up(pod) and pod["metadata"]["labels"]["controller-revision-hash"] for pod in pods]
        return revisions == [sets[0]["status"]["updateRevision"]] * sets[0]["spec"]["replicas"]

    def wait_for_fault(self, reason, words=""):
        self.wait_for("Degraded", "True", reason, words)

    def wait_for_event(self, severity, reason):
        eventually(f"the event {reason}", lambda: (severity, reason) in self.events())

    def auth(self):
        return secret(f"{self.name}-auth")

    def connect(self, folder, token=None):
        auth, ca = self.auth(), folder / f"{self.name}.crt"
        ca.write_text(auth["ca.crt"])
        return embank.connect(self.url, self.name, token=token or auth["adminToken"], ca=ca)

    def request(self, path, body=None, token="adminToken", auth=None):
        """Returns the status and JSON reply of a route below /v1/tables/{name}."""
        auth = auth or self.auth()
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {auth[token]}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1/tables/{self.name}{path}", data, headers)
        tls = ssl.create_default_context(cadata=auth["ca.crt"])
        # The default from Python 3.13 on.
        tls.verify_flags |= ssl.VERIFY_X509_STRICT

        def attempt():
            """The Service's routes follow the pods with a delay, so every client has to retry."""
            try:
                reply = urllib.request.urlopen(request, context=tls, timeout=60)
            except urllib.error.HTTPError as refusal:
                reply = refusal
            except urllib.error.URLError as failure:
                if isinstance(failure.reason, ssl.SSLCertVerificationError):
                    raise
                return None
            with reply:
                return reply.status != 503 and (reply.status, json.loads(reply.read() or "null"))

        return eventually(f"an answer from {request.full_url}", attempt)
