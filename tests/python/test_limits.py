"""Clients that are slow, send too much or come in too great a number, and files that are renewed."""

import contextlib
import http.client
import json
import re
import select
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from servers import eventually, run

import embank

MIB = 1 << 20
BUDGET = 768 * MIB


def head(route, length, content_type="application/x-safetensors"):
    lines = [f"POST /v1/tables/t/{route} HTTP/1.1", "Host: t", f"Content-Type: {content_type}"]
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


@pytest.fixture
def dial():
    with contextlib.ExitStack() as sockets:
        yield lambda node: sockets.enter_context(socket.create_connection(("127.0.0.1", node.port), 60))


def answer(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def peak_memory(node):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1]) << 10


@pytest.fixture
def impatient(start, manifest):
    return start("-f", manifest(dimension=4096), "--client-timeout", 1).wait_until_ready()


def test_a_connection_that_never_finishes_its_headers_is_closed(impatient, dial):
    silent, first, later = (dial(impatient) for _ in range(3))
    first.sendall(b"GET /healthz HTTP/1.1\r\n")
    later.sendall(b"GET /healthz HTTP/1.1\r\nHost: t\r\n\r\n")
    assert answer(later).read()
    later.sendall(b"GET /healthz HTTP/1.1\r\n")
    assert [connection.recv(1) for connection in (silent, first, later)] == [b""] * 3


def test_a_body_that_trickles_is_refused(impatient, dial):
    connection = dial(impatient)
    connection.sendall(head("put", 1000))
    for _ in range(999):
        if select.select([connection], [], [], 0.1)[0]:
            break
        connection.sendall(b" ")
    else:
        pytest.fail("the node took the whole trickle")
    assert "slower than" in json.load(answer(connection))["detail"]


def test_replies_that_nobody_reads_give_their_memory_back(impatient, dial):
    # Pooled, so that the 200 MiB of each reply are made at once.
    body = safetensors.numpy.save({"ids": np.int64([]), "offsets": np.zeros(12_800, np.int64)})

    def ask():
        connection = dial(impatient)
        connection.sendall(head("lookup", len(body)) + body)
        return answer(connection)

    # The budget has room for three, and none of these is ever read.
    granted = []
    eventually(lambda: granted.extend(reply for reply in [ask()] if reply.status == 200) or len(granted) > 3)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        granted[0].read()


def test_too_many_bytes_are_refused_within_the_budget(serve, dial):
    node = serve()
    before, refused = peak_memory(node), 0
    connections = [dial(node) for _ in range(12)]
    for connection in connections:
        connection.sendall(head("put", 250 * MIB))
        try:
            connection.sendall(bytes(200 * MIB))
        except ConnectionError:
            refused += 1
            assert answer(connection).status == 429
    assert refused == 12 - BUDGET // (200 * MIB)
    assert peak_memory(node) - before < 1.15 * BUDGET
    assert node.post("lookup", {"ids": [1]}).status == 200


def test_an_oversized_head_or_unannounced_body_is_refused(serve, dial):
    node = serve()
    assert node.request("GET", "/healthz", Padding="x" * 300_000).status == 431
    connection = dial(node)
    connection.sendall(b"POST /v1/tables/t/put HTTP/1.1\r\nHost: t\r\nTransfer-Encoding: chunked\r\n\r\n")
    with contextlib.suppress(ConnectionError):
        for _ in range(300):
            connection.sendall(b"100000\r\n" + bytes(MIB) + b"\r\n")
    assert answer(connection).status == 413


def test_too_many_connections_are_refused_but_probes_are_answered(start, manifest, dial):
    node = start("-f", manifest(), "--max-connections", 4).wait_until_ready()
    held = []

    def hold_one_more():
        connection = dial(node)
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: t\r\n\r\n")
        if answer(connection).headers["Connection"] != "close":
            held.append(connection)
        return len(held) == 4

    eventually(hold_one_more)
    assert node.post("lookup").problem == (429, "Busy")
    assert node.request("GET", "/healthz").status == 200
    crowd = [dial(node) for _ in range(70)]
    assert select.select(crowd, [], [], 10)[0][0].recv(1) == b""
    for connection in held + crowd:
        connection.close()
    assert node.connect().lookup([1]).shape == (1, 2)


def test_tokens_are_renewed_without_a_restart(start, manifest, tmp_path):
    for role in ("admin", "write", "read"):
        (tmp_path / f"{role}Token").write_text(f"old-{role}\n")
    node = start("-f", manifest(), "--token-dir", tmp_path, EMBANK_TOKEN="peer").wait_until_ready()

    def status(token):
        return node.post("delete", {"ids": []}, Authorization=f"Bearer {token}").status

    assert [status(token) for token in ("peer", "old-write", "old-read", "new")] == [200, 200, 403, 401]
    (tmp_path / "writeToken").write_text("")
    eventually(lambda: "keeping the old tokens" in node.log.read_text())
    assert [status(token) for token in ("", "old-write")] == [401, 200]
    (tmp_path / "writeToken").write_text("new")
    eventually(lambda: status("new") == 200)
    assert status("old-write") == 401


def test_tls_is_checked_and_renewed_without_a_restart(start, manifest, tmp_path):
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=t"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    for name in ("old", "new"):
        files = ["-out", f"{name}.crt", "-keyout", f"{name}.key"]
        subprocess.run(request + files, cwd=tmp_path, check=True, capture_output=True)

    def install(name):
        (tmp_path / "tls").with_suffix(Path(name).suffix).write_bytes((tmp_path / name).read_bytes())

    install("old.crt")
    install("old.key")
    node = start("-f", manifest(), "--tls-cert", tmp_path / "tls.crt", "--tls-key", tmp_path / "tls.key")

    def lookup(ca):
        return embank.connect(node.url.replace("http", "https"), "t", ca=tmp_path / ca).lookup([1]).shape

    assert lookup("old.crt") == (1, 2)
    install("new.crt")
    eventually(lambda: "keeping the old certificate" in node.log.read_text())
    assert lookup("old.crt") == (1, 2)
    install("new.key")
    eventually(lambda: "reloaded the certificate" in node.log.read_text())
    assert lookup("new.crt") == (1, 2)
    with pytest.raises(embank.InvalidArgument, match="certificate"):
        lookup("old.crt")


def test_a_json_log_is_json_to_its_last_line(tmp_path):
    done = run("serve", "-f", tmp_path / "absent.yaml", "--data-dir", tmp_path, "--log-format", "json")
    (line,) = map(json.loads, done.stderr.splitlines())
    assert (done.returncode, line["level"]) == (1, "ERROR")
    assert "absent.yaml" in line["message"]
