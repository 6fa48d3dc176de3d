"""Real `embank serve` processes on loopback, and plain HTTP to them."""

import http.client
import json
import os
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import embank

PROGRAM = Path(os.environ.get("EMBANK_BIN_DIR", "target/release")) / "embank"


def run(*arguments, **variables):
    """Runs the command with only these variables, so that it can't find anyone's cloud keys."""
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], env=variables, capture_output=True, text=True, timeout=120
    )


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def problem(self):
        assert self.headers["Content-Type"] == "application/problem+json"
        return self.status, self.json["code"]


class Server:
    def __init__(self, port, arguments, variables, log):
        self.port, self.url, self.log = port, f"http://127.0.0.1:{port}", log
        self.command = [PROGRAM, "serve", "--listen", f"127.0.0.1:{port}", *map(str, arguments)]
        self.variables = variables
        self.start()

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, env=self.variables, stderr=log)
        return self

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log.read_text()
            try:
                return self.request("GET", "/readyz").status == 200
            except ConnectionError:
                return False

        eventually(is_ready)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log.read_text()
        return self

    def request(self, method, path, body=None, **headers):
        """A dict is sent as JSON. In a header's name, write `_` for `-`."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def post(self, route, body=None, **headers):
        return self.request("POST", f"/v1/tables/t/{route}", body, **headers)

    def connect(self, name="t", **options):
        return embank.connect(self.url, name, **options)
