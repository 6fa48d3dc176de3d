import json
import re
import subprocess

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


def test_every_command_and_option_has_help():
    def check(*command):
        done = run(*command, "-h")
        assert done.returncode == 0
        assert not done.stdout.startswith("Usage:"), command
        # An entry is followed by its text, on the same line or the next.
        assert not re.findall(r"^ +(-\S+(?: <\S+>)?) *\n(?! {10})", done.stdout, re.MULTILINE), command
        listed = done.stdout.partition("Commands:")[2].partition("\n\n")[0]
        names = set(re.findall(r"^  (\w+)", listed, re.MULTILINE)) - {"help"}
        return 1 + sum(check(*command, name) for name in names)

    assert check() > 10


def test_bash_completes_commands_and_options():
    script = run("completions", "bash").stdout
    for words, completed in [("embank imp", "import"), ("embank export --che", "--checkpoint")]:
        *_, before, last = words.split()
        ask = f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')};"
        ask += f"_embank embank {last} {before}; echo $COMPREPLY"
        assert subprocess.check_output(["bash"], input=script + ask, text=True).split() == [completed]


def test_exit_codes_tell_wrong_usage_from_failure():
    assert [run(*arguments).returncode for arguments in ([], ["import", "t"], ["lookup", "t", "x"])] == [
        2,
        2,
        2,
    ]
    done = run("status", "--url", "ftp://127.0.0.1", "--json")
    assert (done.returncode, done.stdout) == (1, "")


def test_bench_puts_the_load_that_was_asked_for_on_a_table(serve, tmp_path):
    node = serve(shards=2)
    table = node.connect()

    def bench(*options):
        return run("bench", "t", "--url", node.url, "--seconds", 0.2, "--batch", 64, *options)

    assert "give --rows" in bench().stderr
    figures = json.loads(bench("--rows", 5, "--train", "--bag", 10, "--clients", 3, "--json").stdout)
    assert (len(table), table.lookup(range(5), missing="zeros").all()) == (5, True)
    assert figures["idsPerSecond"] == pytest.approx(64 * figures["stepsPerSecond"])
    assert (
        0 < figures["milliseconds"]["p50"] <= figures["milliseconds"]["p99"] <= figures["milliseconds"]["max"]
    )

    table.delete(range(5))
    table.put([-7, 2**60], [[1, 2], [3, 4]])
    assert "--ids-from" in bench().stderr
    run("export", "t", tmp_path / "t.parquet", "--url", node.url)
    assert "memory cache: 100.0% hits" in bench("--ids-from", tmp_path / "t.parquet", "--skew", 1.05).stdout
    assert len(table) == 2
    assert "--skew" in bench("--skew=-1").stderr
