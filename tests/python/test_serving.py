"""Tables that follow another's checkpoints."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from servers import eventually, free_ports, run
from training import ADAGRAD, IDS, FailPoint, assert_rows, flip_a_bit, is_tidy, pieces, step, stored

import embank
import embank.torch

ROUTE = "/v1/tables/s"


class Source:
    """A table in training. `versions` has the rows of each of its checkpoints."""

    def __init__(self, table):
        self.table, self.versions = table, {}

    def publish(self, name=None):
        rows = step(self.table, len(self.versions))
        version = self.table.checkpoint(len(self.versions), name=name).id
        self.versions[version] = rows
        return version


@pytest.fixture
def source(open_table, store):
    return Source(open_table(shards=3, checkpoints={"objectStore": store}, **ADAGRAD))


@pytest.fixture
def follower(manifest, store):
    def follower(checkpoint="latest", **spec):
        follow = {"table": "t", "objectStore": store, "checkpoint": checkpoint}
        return manifest("s", **{"follow": follow, "caches": {"memory": {"rows": 50}}, **spec})

    return follower


@pytest.fixture
def replicas(start, follower):
    """Two replicas of two shards, each in a process."""

    def replicas(*arguments, variables=({},) * 4):
        path, ports = follower(shards=2, replicas=2), free_ports(4)
        arguments = (
            "-f",
            path,
            "--peers",
            ",".join(f"http://127.0.0.1:{port}" for port in ports),
            *arguments,
        )
        nodes = [start(*arguments, "--shard", n, port=ports[n], **variables[n]) for n in range(4)]
        return [node.wait_until_ready() for node in nodes]

    return replicas


def served(table):
    return table.lookup_with_version(IDS)[1]


def follow_status(node):
    return node.request("GET", ROUTE).json["follow"]


def all_serve(nodes, version):
    def has_settled():
        replicas = follow_status(nodes[0])["replicas"]
        return [it["held"] for it in replicas if it["reachable"] and it["ready"]] == [[version]] * len(nodes)

    eventually(has_settled)


@contextmanager
def lookups(source, *readers):
    """Each reader is called over and over. All its rows must be of the version that it names."""
    stop, replies = threading.Event(), set()

    def keep_reading(read):
        while not stop.wait(0.002):
            rows, version = read()
            replies.add((version, np.float32(rows).tobytes()))

    with ThreadPoolExecutor() as threads:
        running = [threads.submit(keep_reading, read) for read in readers]
        try:
            yield
        finally:
            stop.set()
        for reader in running:
            reader.result()
    assert replies
    assert replies <= {(version, rows.tobytes()) for version, rows in source.versions.items()}


def over_http(node):
    reply = node.request("POST", f"{ROUTE}/lookup", {"ids": IDS.tolist()})
    assert reply.status == 200, reply.body
    return reply.json["values"], reply.headers["Embank-Version"]


def test_no_lookup_fails_or_mixes_versions_through_switches_and_kills(source, replicas):
    source.publish()
    nodes = replicas()
    # A replica stays dead until the others have switched, so only failing over rides that out.
    table = nodes[0].connect("s", timeout=10)
    with lookups(source, lambda: table.lookup_with_version(IDS), lambda: over_http(nodes[3])):
        all_serve(nodes, source.publish())
        for victim in nodes[:3]:
            source.publish()
            victim.kill()
            all_serve([node for node in nodes if node is not victim], source.publish())
            victim.start()
            all_serve(nodes[::-1], source.publish())
    assert served(table) == max(source.versions)


def test_a_lookup_has_one_version_while_the_shards_serve_different_ones(source, replicas, tmp_path):
    points = [FailPoint(tmp_path / f"point-{node}") for node in range(4)]
    old = source.publish()
    nodes = replicas(variables=[point.variables for point in points])
    all_serve(nodes, old)
    for point in points[1::2]:
        point.arm("pause", "switch to")
    new = source.publish()

    def serving():
        return [it["serving"] and it["serving"]["id"] for it in follow_status(nodes[0])["replicas"]]

    eventually(lambda: serving() == [new, old, new, old])
    for rows, version in [nodes[1].connect("s").lookup_with_version(IDS), *map(over_http, nodes)]:
        np.testing.assert_array_equal(np.float32(rows), source.versions[version])
    reply = nodes[0].request("POST", f"{ROUTE}/lookup", {"ids": IDS.tolist()}, Embank_Version=old)
    np.testing.assert_array_equal(np.float32(reply.json["values"]), source.versions[old])

    eventually(lambda: all(point.reached() for point in points[1::2]))
    for point in points[1::2]:
        point.disarm()
    all_serve(nodes, new)
    refusal = nodes[0].request("POST", f"{ROUTE}/lookup", {"ids": [1]}, Embank_Version=old)
    assert refusal.problem[1] == "WrongVersion"


def test_a_pin_rolls_back_and_forth_under_load(source, replicas, tmp_path):
    def pin(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").rename(tmp_path / "pin")

    first, named, newest = source.publish(), source.publish("good"), source.publish()
    pin("latest\n")
    nodes = replicas("--pin-file", tmp_path / "pin")
    table = nodes[2].connect("s")
    with lookups(source, lambda: table.lookup_with_version(IDS), lambda: over_http(nodes[1])):
        all_serve(nodes, newest)
        for text, version in [("\ufeffgood\r\n", named), ("step=0", first)]:
            pin(text)
            all_serve(nodes, version)
        newest = source.publish()
        pin("misspelt")
        eventually(lambda: "misspelt" in (follow_status(nodes[0])["error"] or ""))
        assert served(table) == first
        pin("latest")
        all_serve(nodes, newest)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 0), ("float16", 2**-11), ("int8", 2 / 255)])
def test_rows_are_served_in_any_dtype_and_deletes_arrive(source, follower, tmp_path, dtype, error):
    rows = source.versions[source.publish()]
    with embank.open(follower(dtype=dtype, shards=2), tmp_path / "serving") as table:
        assert (abs(table.lookup(IDS) - rows) <= error * abs(rows).max(axis=1, keepdims=True)).all()
        assert len(table) == len(IDS)
        # The source's initialiser still makes the rows of unseen ids.
        np.testing.assert_allclose(table.lookup([12345]), source.table.lookup([12345]), atol=0.05 * error)
        bag = embank.torch.EmbeddingBag(table, mode="sum")
        pooled = bag(torch.from_numpy(IDS[:9]), torch.tensor([0])).detach()
        np.testing.assert_allclose(pooled[0], table.lookup(IDS[:9]).sum(axis=0), atol=1e-6)

        source.table.delete(IDS[:100])
        version = source.table.checkpoint().id
        eventually(lambda: served(table) == version)
        assert (len(table), table.lookup(IDS[:100], missing="zeros").any()) == (len(IDS) - 100, False)


def test_a_serving_table_refuses_every_change(source, follower, start, tmp_path):
    version = source.publish()
    node = start("-f", follower()).wait_until_ready()
    with embank.open(follower(), tmp_path / "serving") as here:
        for table in (here, node.connect("s")):
            changes = [(table.put, [1], [[1, 2]]), (table.update, [1], [[1, 2]]), (table.delete, [1])]
            for change, *arguments in [*changes, (table.checkpoint,), (table.restore, version)]:
                with pytest.raises(embank.ReadOnly, match=r"spec\.follow"):
                    change(*arguments)
            table.prefetch(IDS)
            assert_rows(table, source.versions[version])
    for method, route in [("POST", "delete"), ("POST", "checkpoints"), ("PUT", "shards")]:
        assert node.request(method, f"{ROUTE}/{route}", {"shards": 2}).problem[1] == "ReadOnly"
    assert f"serving checkpoint {version}" in run("status", "s", "--url", node.url).stdout
    assert version in run("lookup", "s", 1, "--url", node.url).stderr
    assert "s follows t" in run("export", "s", tmp_path / "s.parquet", "--url", node.url).stderr
    assert node.request("GET", ROUTE).json["shards"][0]["store"]["volumeBytes"] > 0


def test_only_new_files_are_fetched_and_the_caches_are_warm_at_the_switch(open_table, store, follower, start):
    trained, ids = open_table(dimension=64, checkpoints={"objectStore": store}), np.arange(50_000)
    trained.put(ids, np.random.default_rng(0).random((len(ids), 64)))
    trained.checkpoint()
    caches = {"memory": {"rows": 2000}, "ssd": {"rows": 5000}}
    node = start("-f", follower(dimension=64, caches=caches)).wait_until_ready()
    table, whole = node.connect("s"), follow_status(node)["replicas"][0]["totalBytes"]
    for _ in range(3):
        table.lookup(ids[:1000])

    trained.put(ids[:500], np.ones((500, 64)))
    all_serve([node], trained.checkpoint().id)
    assert follow_status(node)["replicas"][0]["totalBytes"] < whole / 10
    misses = table.status()["caches"]["memory"]["misses"]
    np.testing.assert_array_equal(table.lookup(ids[:1000]), trained.lookup(ids[:1000]))
    assert table.status()["caches"]["memory"]["misses"] - misses < 100
    for _ in range(2):
        np.testing.assert_array_equal(table.lookup(ids[:5000]), trained.lookup(ids[:5000]))


def test_old_versions_leave_the_disk_and_the_bucket(open_table, store, bucket, follower, start, tmp_path):
    source = Source(open_table(checkpoints={"objectStore": store, "keep": 1, "keepLocal": 1}))
    source.publish()
    node = start("-f", follower()).wait_until_ready()
    for _ in range(5):
        # What retention finds pinned stays for a day.
        eventually(lambda: not stored(bucket, "pins"))
        all_serve([node], newest := source.publish())
    folder = tmp_path / "data-0/s/serving"
    (files,) = json.loads(next(bucket.glob(f"*/*/*/checkpoints/{newest}.json")).read_text())["shards"]
    eventually(lambda: len(list(folder.glob("files/*"))) == len({str(file["pieces"]) for file in files}))
    assert [path.stem for path in folder.glob("versions/*")] == [newest]
    eventually(lambda: is_tidy(bucket))


def test_a_pinned_version_outlives_the_sources_retention(open_table, store, bucket, follower, start):
    source = Source(open_table(checkpoints={"objectStore": store, "keep": 1}))
    pinned = source.publish()
    start("-f", follower("step=0")).wait_until_ready().stop()
    source.table.delete(IDS)
    source.publish()
    eventually(lambda: pinned not in stored(bucket, "checkpoints"))
    assert_rows(start("-f", follower("step=0")).wait_until_ready().connect("s"), source.versions[pinned])


def test_a_new_replica_joins_the_others_while_the_newest_checkpoint_is_damaged(
    source, replicas, bucket, tmp_path
):
    old = source.publish()
    nodes = replicas()
    for node in nodes:
        node.kill()
    for piece in pieces(bucket, source.publish(), ".sst") - pieces(bucket, old):
        piece.write_bytes(b"")
    shutil.rmtree(tmp_path / "data-0")
    for node in nodes:
        node.start()
    nodes[0].wait_until_ready()
    all_serve(nodes, old)


def test_the_plan_counts_two_versions_of_the_sources_files(manifest, follower):
    trained = manifest(dimension=64, shards=3, optimizer={"type": "adam"})
    serving = follower(dimension=64, shards=2, dtype="int8")
    _, needs = json.loads(run("plan", "-f", trained, serving, "--rows", 3_000_000, "--json").stdout)["tables"]
    # Two of the source's shards, with Adam's two moments.
    assert needs["diskBytes"] > 2 * 2_000_000 * 3 * 64 * 4
    assert "add t's manifest" in run("plan", "-f", serving, "--rows", 1).stdout


def test_it_waits_for_a_source_and_outlives_it(open_table, store, bucket, follower, start):
    node = start("-f", follower())
    eventually(lambda: all(words in node.log.read_text() for words in ("can't follow", "listening")))
    assert node.request("GET", "/readyz").status == 503
    assert node.request("POST", f"{ROUTE}/lookup", {"ids": [1]}).problem == (503, "Unavailable")

    source = Source(open_table(checkpoints={"objectStore": store}))
    version = source.publish()
    node.wait_until_ready().kill()
    source.table.close()
    shutil.rmtree(bucket)
    assert_rows(node.start().wait_until_ready().connect("s"), source.versions[version])
    assert "doesn't exist" in eventually(lambda: follow_status(node)["error"])
    assert 'embank_follow_failing{table="s"} 1' in node.request("GET", "/metrics").body.decode()


def test_a_damaged_checkpoint_is_never_served_and_a_damaged_copy_is_fetched_again(
    source, bucket, follower, start, tmp_path
):
    old = source.publish()
    node = start("-f", follower()).wait_until_ready().kill()
    new = source.publish()
    victim = min(pieces(bucket, new, ".sst") - pieces(bucket, old))
    flip_a_bit(victim)
    table = node.start().wait_until_ready().connect("s")
    assert victim.name in eventually(lambda: follow_status(node)["error"])
    assert served(table) == old

    flip_a_bit(victim)
    all_serve([node], new)
    node.kill()
    for copy in tmp_path.glob("data-0/s/serving/files/*/data"):
        if copy.read_bytes() == victim.read_bytes():
            flip_a_bit(copy)
    assert_rows(node.start().wait_until_ready().connect("s"), source.versions[new])


def test_a_source_of_another_dimension_is_refused(source, follower, tmp_path):
    source.publish()
    with pytest.raises(embank.InvalidArgument, match="dimension 2, but this table has 3"):
        embank.open(follower(dimension=3), tmp_path / "serving")
