"""The OpenAPI document, held against a running node."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TOKENS = {"EMBANK_TOKEN": "admin", "EMBANK_WRITE_TOKEN": "write", "EMBANK_READ_TOKEN": "read"}
ROUTERS = Path(__file__).resolve().parents[2] / "node/src/http"


@pytest.fixture
def node(cluster, tmp_path):
    bucket = {"objectStore": {"url": f"file://{tmp_path}/bucket"}}
    node = cluster(2, variables=TOKENS, dimension=1, caches={"ssd": {"rows": 1000}}, checkpoints=bucket)[1]
    table = node.connect(token="admin")
    table.put([1, 2], [[1], [2]])
    assert node.post("checkpoints?wait=true", {"name": "first"}, Authorization="Bearer admin").status == 200
    return node


def operations(node):
    paths = node.request("GET", "/openapi.json").json["paths"]
    return [(path, method.upper(), details) for path in paths for method, details in paths[path].items()]


def test_every_public_route_is_described(node):
    sources = "".join(file.read_text() for file in ROUTERS.glob("*.rs"))
    routed = set(re.findall(r'\.route\(\s*"([^"]+)"', sources))
    between_nodes = {path for path in routed if "/shards/" in path or path.endswith("/moves")}
    assert {path for path, _, _ in operations(node)} == routed - between_nodes


def test_every_route_takes_the_token_that_is_described(node):
    tokens = ["", "wrong", "read", "write", "admin"]
    for path, method, details in operations(node):
        url = path.format(table="t", checkpoint="first")
        statuses = [node.request(method, url, Authorization=f"Bearer {token}").status for token in tokens]
        refused = tokens.index(details["security"][0]["token"][0]) if details["security"] else 0
        assert statuses[:refused] == [401, 401, 403, 403][:refused], path
        assert not {401, 403, 405} & set(statuses[refused:]), path
        assert refused or path in ("/healthz", "/readyz", "/openapi.json")


# With random names and epochs alone, nearly every request would end before it reached its route.
@pytest.mark.parametrize(
    "fixed",
    [{"path.table": "t"}, {"path.table": "t", "path.checkpoint": "latest", "header.Embank-Epoch": 2**62}],
    ids=["any-epoch", "valid-epoch"],
)
def test_schemathesis_finds_no_server_error_or_mismatch(node, tmp_path, fixed):
    parameters = [f'"{name}" = "{value}"' for name, value in fixed.items()]
    (tmp_path / "schemathesis.toml").write_text("\n".join(["[parameters]", *parameters]))
    checks = ["not_a_server_error", "unsupported_method"]
    checks += [
        f"{part}_conformance"
        for part in ("status_code", "content_type", "response_headers", "response_schema")
    ]
    done = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{node.url}/openapi.json"),
            *("--header", "Authorization: Bearer admin", "--checks", ",".join(checks)),
            *("--max-examples", os.environ.get("EMBANK_EXAMPLES", "25"), "--generation-deterministic"),
            # It would move the table, which answers 503 meanwhile.
            *("--exclude-operation-id", "setShards"),
            *("--phases", "examples,coverage,fuzzing", "--no-color"),
        ],
        cwd=tmp_path,
        env={},
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"Tested: {len(operations(node)) - 2}\b", done.stdout)
