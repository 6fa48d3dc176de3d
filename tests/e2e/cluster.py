"""Drives the test cluster as a user would, through kubectl and HTTPS."""

import base64
import json
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

NAMESPACE = "tables"
ROOT = Path(__file__).resolve().parents[2]


class CommandFailed(Exception):
    pass


def run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300)
    if done.returncode != 0:
        raise CommandFailed(f"{command}: {done.stderr}")
    return done.stdout


def kubectl(*arguments, stdin=None):
    return run("kubectl", "--namespace", NAMESPACE, *arguments, stdin=stdin)


def get(*what):
    return json.loads(kubectl("get", "--output=json", *what))


def eventually(what, check, seconds=90):
    """Returns the first true value of check()."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.5)
    return value


class Table:
    """An EmbeddingTable resource."""

    def __init__(self, name):
        self.name = name
        self.url = f"https://{name}.{NAMESPACE}.svc:7400"

    def apply(self, *options, **spec):
        manifest = {
            "apiVersion": "embank.dev/v1alpha1",
            "kind": "EmbeddingTable",
            "metadata": {"name": self.name},
            "spec": {"dimension": 4, "caches": {"memory": {"rows": 100}}, **spec},
        }
        kubectl("apply", "--filename=-", *options, stdin=json.dumps(manifest))
        return self

    def patch(self, **spec):
        kubectl("patch", "embeddingtable", self.name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def delete(self):
        kubectl("delete", "embeddingtable", self.name, "--cascade=foreground")

    def resource(self):
        return get("embeddingtable", self.name)

    def owned(self, kind):
        return get(kind, f"--selector=embank.dev/table={self.name}")["items"]

    def wait_until_ready(self):
        kubectl("wait", f"embeddingtable/{self.name}", "--for=condition=Ready", "--timeout=120s")
        return self

    def wait_for_reason(self, reason):
        """Returns the message that explains why the table isn't ready."""

        def explained():
            conditions = self.resource().get("status", {}).get("conditions", [])
            return [c["message"] for c in conditions if (c["status"], c["reason"]) == ("False", reason)]

        return eventually(f"{self.name} to report {reason}", explained)[0]

    def auth(self):
        entries = get("secret", f"{self.name}-auth")["data"]
        return {key: base64.b64decode(value).decode() for key, value in entries.items()}

    def request(self, path, body=None, token="adminToken"):
        """Returns the status and JSON reply of a route below /v1/tables/{name}."""
        auth = self.auth()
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
