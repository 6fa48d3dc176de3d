"""Real object stores on loopback, and a proxy that makes one unreliable."""

import base64
import hmac
import http.client
import json
import os
import random
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from servers import eventually, free_ports

TOOLS = Path(os.environ.get("EMBANK_CACHE", Path.home() / ".cache/embank"))
BUCKET = "models"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
AZURE_KEYS = {
    "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
    "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"dummy-secret").decode(),
}
GOOGLE_KEYS = {
    "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
        {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    )
}


def call(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()
    finally:
        connection.close()


@contextmanager
def running(command, variables, log, is_ready):
    assert command[0].exists(), f"{command[0]} is missing: run scripts/install-stores {TOOLS}"
    with log.open("w") as out, subprocess.Popen(command, env=variables, stdout=out, stderr=out) as process:

        def has_started():
            assert process.poll() is None, log.read_text()
            with suppress(ConnectionError):
                return is_ready()

        try:
            eventually(has_started)
            yield
        finally:
            process.kill()


@contextmanager
def minio(folder):
    """Gives the port of a MinIO with two buckets: `models` needs S3's keys, and `open` none."""
    (port,) = free_ports(1)
    user, password = S3_KEYS.values()

    def put(path, *options):
        signed = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{user}:{password}")
        unhashed = ("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD")
        command = ["curl", "-sf", "--noproxy", "*", "-X", "PUT", *signed, *unhashed, *options]
        return subprocess.run([*command, f"http://127.0.0.1:{port}/{path}"]).returncode == 0

    command = [TOOLS / "minio/bin/minio", "server", "--address", f"127.0.0.1:{port}", folder / "objects"]
    variables = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": folder}
    variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with running(command, variables, folder / "log", lambda: put(BUCKET)):
        everything = ["arn:aws:s3:::open", "arn:aws:s3:::open/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": everything}
        assert put("open")
        assert put("open?policy=", "--data", json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
        yield port


@contextmanager
def azurite(folder):
    """Gives the endpoint of Microsoft's emulator, with one container."""
    (port,) = free_ports(1)
    account, key = AZURE_KEYS.values()

    def create_container():
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        signed = "PUT" + "\n" * 12 + "".join(f"{name}:{value}\n" for name, value in headers.items())
        signed += f"/{account}/{account}/{BUCKET}\nrestype:container"
        signature = base64.b64encode(hmac.digest(base64.b64decode(key), signed.encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {account}:{signature}"
        status, _, body = call(port, "PUT", f"/{account}/{BUCKET}?restype=container", headers=headers)
        assert status == 201, body
        return True

    command = [TOOLS / "node/bin/node", TOOLS / "azurite/node_modules/.bin/azurite-blob"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", folder]
    command += ["--disableTelemetry", "--silent"]
    with running(command, {"AZURITE_ACCOUNTS": f"{account}:{key}"}, folder / "log", create_container):
        yield f"http://127.0.0.1:{port}/{account}"


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` chooses what happens to a request: `delay`, `refuse`, `lose_reply` or None."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.injected = lambda method, path: None, Counter()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def be_flaky(self, seed):
        chance = random.Random(seed)
        self.fault = lambda *_: chance.choice(["delay", "refuse", "lose_reply", None, None, None])

    def translate(self, headers):
        return headers

    def handle_error(self, *_):
        """Nodes are killed in the middle of their requests."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class GoogleStandIn(Proxy):
    """Google's XML API is S3's but for these headers. No emulator of GCS that is released speaks it."""

    def translate(self, headers):
        headers.pop("authorization", None)
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        return headers


class Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.server.injected[fault] += 1
        if fault == "refuse":
            return self.send_error(503)
        if fault == "delay":
            time.sleep(0.2)
        headers = self.server.translate({name.lower(): value for name, value in self.headers.items()})
        status, headers, body = call(self.server.target, self.command, self.path, body, headers)
        if fault == "lose_reply":
            return self.connection.shutdown(socket.SHUT_RDWR)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass
