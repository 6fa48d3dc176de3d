import json

import pytest
from servers import run


def test_status_lookup_and_checkpoints(start, manifest):
    node = start("-f", manifest(shards=2), manifest("other", dimension=3)).wait_until_ready()
    node.connect().put([-5, 2**63 - 1], [[1, 2.5], [3, 4]])

    def embank(*arguments):
        done = run(*arguments, EMBANK_URL=node.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert embank("lookup", "t", -5, 2**63 - 1) == f"-5\t[1.0, 2.5]\n{2**63 - 1}\t[3.0, 4.0]\n"
    assert json.loads(embank("lookup", "t", "1,-5", "--missing", "zeros", "--json"))["values"] == [
        [0, 0],
        [1, 2.5],
    ]
    saved = json.loads(embank("checkpoint", "create", "t", "--step", 9, "--name", "nine", "--json"))
    assert embank("checkpoint", "list", "t").splitlines()[1].split()[:5] == [
        saved["id"],
        "complete",
        "nine",
        "9",
        "2",
    ]
    assert embank("status", "t").startswith(f"t: 2 rows of dimension 2, last checkpoint {saved['id']}")
    assert [table["name"] for table in json.loads(embank("status", "--json"))["tables"]] == ["other", "t"]
    embank("checkpoint", "delete", "t", "nine")
    assert json.loads(embank("checkpoint", "list", "t", "--json")) == {"checkpoints": []}
    missing = run("status", "absent", "--url", node.url)
    assert (missing.returncode, missing.stderr) == (1, 'embank: there is no table "absent"\n')


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        ({"dimention": 2}, [], "unknown field `dimention`"),
        ({"caches": {"memory": {"size": 10}}}, [], "size is 10, but one row needs"),
        ({"shards": 2}, ["--shard", 0, "--peers", "http://127.0.0.1:1"], "2 shards, but there are 1 peers"),
        ({}, ["--uid", "../up"], "the uid"),
        ({}, ["-f", "t.yaml"], "two tables are named t"),
        ({}, ["-f", "absent.yaml"], "absent.yaml"),
        # The guard comes before the socket, so nothing listens beyond loopback.
        ({}, ["--listen", "0.0.0.0:0"], "needs a token"),
    ],
)
def test_serve_refuses_what_cannot_work(manifest, tmp_path, monkeypatch, spec, arguments, message):
    monkeypatch.chdir(tmp_path)
    listen = [] if "--listen" in arguments else ["--listen", "127.0.0.1:0"]
    done = run("serve", "-f", manifest(**spec), "--data-dir", "data", *listen, *arguments)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
