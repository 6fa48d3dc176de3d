"""Tokens, certificates, and the way in from outside."""

import json
import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

import bucket
import pytest
from cluster import NAMESPACE, OPERATOR_NAMESPACE, Table, apply, eventually, kubectl, patch, run, secret

IDS = list(range(20))


@pytest.fixture(scope="module")
def table():
    return (
        Table("guarded")
        .apply(shards=2, checkpoints={"objectStore": bucket.object_store()})
        .wait_until_ready()
    )


def serves(table, certificate):
    hosts = [pod["status"]["podIP"] for pod in table.owned("pods")]
    return all(ssl.get_server_certificate((host, 7400)).split() == certificate.split() for host in hosts)


def issue(folder, hosts):
    """Signs a certificate for one day with ca.crt and ca.key in the folder, and gives a Secret's entries."""
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", "/CN=table"),
        *("-CA", "ca.crt", "-CAkey", "ca.key", "-keyout", "tls.key", "-out", "tls.crt"),
        *("-addext", "basicConstraints=CA:FALSE"),
        *("-addext", "subjectAltName=" + ",".join(f"DNS:{host}.{NAMESPACE}.svc" for host in hosts)),
        cwd=folder,
    )
    return {name: (folder / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")}


def test_each_token_opens_only_its_own_routes(table):
    def statuses(path, body):
        return [
            table.request(path, body, token)[0] for token in (None, "readToken", "writeToken", "adminToken")
        ]

    assert statuses("/lookup", {"ids": IDS}) == [401, 200, 200, 200]
    assert statuses("/checkpoints?wait=true", {}) == [401, 403, 200, 200]
    assert statuses("/checkpoints/latest/verify", {}) == [401, 403, 403, 200]


def test_an_ageing_certificate_and_a_removed_token_are_replaced_without_a_restart(table, tmp_path):
    runs, old, tls = table.runs(), table.auth(), secret("guarded-tls")
    for name in ("ca.crt", "ca.key"):
        (tmp_path / name).write_text(tls[name])
    ageing = issue(tmp_path, ["guarded", "*.guarded-shards"])
    patch("secret", "guarded-tls", stringData=ageing)
    patch("secret", "guarded-auth", data={"writeToken": None})
    eventually(
        "a renewal", lambda: secret("guarded-tls")["tls.crt"] not in (tls["tls.crt"], ageing["tls.crt"])
    )
    eventually("the pods to serve it", lambda: serves(table, secret("guarded-tls")["tls.crt"]))

    def reloads():
        return [kubectl("logs", f"guarded-{shard}").count("reloaded the tokens") for shard in (0, 1)]

    eventually("the pods to take the token", lambda: all(reloads()))
    assert table.request("/delete", {"ids": IDS}, "writeToken")[0] == 200
    assert table.request("/delete", {"ids": IDS}, "writeToken", old)[0] == 401
    assert table.request("/lookup", {"ids": IDS}, "readToken", old)[0] == 200
    assert table.runs() == runs


def test_users_bring_their_own_secrets(tmp_path):
    authority = [
        "-subj",
        "/CN=ours",
        "-addext",
        "keyUsage=keyCertSign",
        "-keyout",
        "ca.key",
        "-out",
        "ca.crt",
    ]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *authority, cwd=tmp_path)
    tokens = {f"{role}Token": f"our-{role}" for role in ("admin", "write", "read")}
    apply("Secret", "our-tokens", version="v1", stringData=tokens)
    apply("Secret", "own-tls", version="v1", stringData=issue(tmp_path, ["own"]))
    table = Table("own").apply(shards=2, access={"tokensSecret": "our-tokens", "tlsSecret": "own-tls"})
    table.wait_for_fault("InvalidSecret", "doesn't name own-0.own-shards")

    patch("secret", "own-tls", stringData=issue(tmp_path, ["own", "*.own-shards"]))
    client = table.wait_until_ready().connect(tmp_path, token="our-write")
    assert table.auth() == {"ca.crt": (tmp_path / "ca.crt").read_text()}
    runs, renewed = table.runs(), issue(tmp_path, ["own", "*.own-shards"])
    patch("secret", "own-tls", stringData=renewed)
    eventually("the pods to serve it", lambda: serves(table, renewed["tls.crt"]))
    client.put(IDS, [[1, 2, 3, 4]] * len(IDS))
    assert (len(client), table.runs()) == (len(IDS), runs)
    table.delete("--cascade=foreground")
    assert (secret("our-tokens"), secret("own-tls")) == (tokens, renewed)


def test_one_port_forward_serves_the_command_and_python(table, tmp_path):
    auth, ca = table.auth(), tmp_path / "ca.crt"
    ca.write_text(auth["ca.crt"])
    forward = ["kubectl", "port-forward", "--namespace", NAMESPACE, "service/guarded", ":7400"]
    with subprocess.Popen(forward, stdout=subprocess.PIPE, text=True) as tunnel:
        try:
            url = "https://" + re.search(r"127.0.0.1:\d+", tunnel.stdout.readline())[0]

            def outside(*command):
                """Without the cluster's DNS, by which a client would reach the shards."""
                script = 'mount --bind /dev/null /etc/resolv.conf && exec "$@"'
                variables = {"EMBANK_URL": url, "EMBANK_CA": str(ca), "EMBANK_TOKEN": auth["writeToken"]}
                return run(
                    "unshare", "--mount", "sh", "-c", script, "sh", *command, env=os.environ | variables
                )

            connect = f"embank.connect({url!r}, 'guarded', token={auth['writeToken']!r}, ca={str(ca)!r})"
            outside(sys.executable, "-c", f"import embank; {connect}.put({IDS}, [[1, 2, 3, 4]] * {len(IDS)})")
            program = Path(os.environ["EMBANK_BIN_DIR"]) / "embank"
            status = json.loads(outside(program, "status", "guarded", "--json"))
            assert status["rows"] == len(IDS) > max(shard["rows"] for shard in status["shards"])
            outside(program, "checkpoint", "create", "guarded", "--name", "from-outside")
        finally:
            tunnel.terminate()
    assert table.request("/checkpoints/from-outside")[0] == 200


def test_logs_are_json_and_nothing_shows_a_secret(table):
    logs = kubectl("logs", "--selector=embank.dev/table=guarded", "--tail=-1")
    logs += kubectl("logs", "deployment/embank-operator", "--namespace", OPERATOR_NAMESPACE)
    assert all({"timestamp", "level", "message"} <= json.loads(line).keys() for line in logs.splitlines())
    kinds = "embeddingtables,configmaps,statefulsets,pods,events,podmonitors"
    shown = logs + kubectl("get", kinds, "--output=json") + json.dumps(table.request("", token="readToken"))
    hidden = [value for name, value in table.auth().items() if name.endswith("Token")]
    hidden += [secret("guarded-peers")["token"], secret("s3-keys")["AWS_SECRET_ACCESS_KEY"]]
    hidden += [secret("guarded-tls")[key].splitlines()[2] for key in ("ca.key", "tls.key")]
    assert [value for value in hidden if value in shown] == []
