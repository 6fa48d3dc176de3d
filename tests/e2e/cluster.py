"""Drives the test cluster as a user would, through kubectl and HTTPS."""

import base64
import json
import os
import signal
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import suppress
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


def secret(name):
    return {key: base64.b64decode(value).decode() for key, value in get("secret", name)["data"].items()}


def install(*values, chart=ROOT / "charts/embank"):
    """Installs or upgrades the chart, and gives its notes."""
    repository, tag = os.environ["EMBANK_E2E_IMAGE"].split(":")
    parts = [f"monitoring.{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]
    values = ",".join([f"image.repository={repository}", f"image.tag={tag}", *parts, *values])
    return run(
        *("helm", "upgrade", "--install", "embank", chart, "--namespace", OPERATOR_NAMESPACE),
        *("--set", values, "--wait", "--timeout=2m"),
    )


def operators():
    return get("pods", "--namespace", OPERATOR_NAMESPACE)["items"]


def leader():
    """The pod that holds the lease, if it exists."""
    holder = get("lease/embank-operator", "--namespace", OPERATOR_NAMESPACE)["spec"].get("holderIdentity")
    return next((pod for pod in operators() if pod["metadata"]["name"] == holder), None)


def process_of(pod):
    """The folder in /proc of a pod's only process."""
    container = pod["status"]["containerStatuses"][0]["containerID"].split("//")[1]
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if container in (process / "cgroup").read_text():
                found.append(process)
    (process,) = found
    return process


def kill(pod):
    """No signal from inside a container can kill its first process, so this does it from outside."""
    os.kill(int(process_of(pod).name), signal.SIGKILL)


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

    def wait_for(self, kind, status, reason):
        """Returns the message of a condition, once that describes the present spec."""

        def messages():
            resource = self.resource()
            wanted = (kind, status, reason, resource["metadata"]["generation"])
            conditions = resource.get("status", {}).get("conditions", [])
            return [
                c["message"]
                for c in conditions
                if (c["type"], c["status"], c["reason"], c["observedGeneration"]) == wanted
            ]

        return eventually(f"{self.name} to report {reason}", messages)[0]

    def wait_until_ready(self):
        kubectl("wait", f"embeddingtable/{self.name}", "--for=condition=Ready", "--timeout=150s")
        return self

    def wait_for_fault(self, reason):
        return self.wait_for("Degraded", "True", reason)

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
        try:
            reply = urllib.request.urlopen(request, context=tls, timeout=60)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, json.loads(reply.read() or "null")
