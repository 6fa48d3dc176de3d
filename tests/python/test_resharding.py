"""Moving a live table to another number of shards. test_fail_points.py stops a move at every step."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from servers import eventually, free_ports, run
from training import ADAGRAD, IDS, Counter, assert_rows, contents, is_tidy, move, shard_count, step

import embank


@pytest.fixture
def spread(start, manifest, store):
    """Three nodes, of which those past the last shard are spares."""

    def spread(shards, variables=({},) * 3, **spec):
        path, ports = (
            manifest(shards=shards, **{"checkpoints": {"objectStore": store}, **spec}),
            free_ports(3),
        )
        arguments = ("-f", path, "--peers", ",".join(f"http://127.0.0.1:{port}" for port in ports), "--shard")
        nodes = [start(*arguments, node, port=ports[node], **variables[node]) for node in range(3)]
        return [node.wait_until_ready() for node in nodes]

    return spread


def lose_volume(node, folder):
    node.kill()
    shutil.rmtree(folder)
    return node.start().wait_until_ready()


@pytest.mark.parametrize("durability", ["journal", "checkpoint"])
def test_writers_lose_and_double_nothing_from_2_to_3_to_1_shards(spread, tmp_path, durability):
    nodes = spread(2, durability=durability, **Counter.SPEC)
    counters, finished = [Counter(node.connect(), n) for n, node in enumerate(nodes)], threading.Event()
    epoch = counters[0].table.status()["epoch"]
    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(counter.count_until, finished) for counter in counters]
        try:
            for shards in (3, 1):
                Counter.wait_for_progress(counters, writers)
                move(nodes[1], shards)
            Counter.wait_for_progress(counters, writers)
        finally:
            finished.set()
        for writer in writers:
            writer.result()
    eventually(
        lambda: len(list(tmp_path.glob("data-*/t/shard-?"))) == 1 and not list(tmp_path.glob("*/t/move*"))
    )
    for node in nodes:
        node.stop()
    table = nodes[0].start().wait_until_ready().connect()
    Counter.assert_exact(counters, table)
    assert (len(table.status()["shards"]), table.status()["epoch"]) == (1, epoch)


def test_a_write_that_reached_only_one_shard_is_completed_by_its_retry_after_two_moves(spread):
    nodes = spread(2, initializer={"type": "constant"}, optimizer={"learningRate": 1})
    update = {"ids": IDS.tolist(), "gradients": [[-1, -1]] * len(IDS)}
    nodes[1].kill()
    assert nodes[0].post("update", update, Idempotency_Key="k").status == 503
    table = nodes[1].start().wait_until_ready().connect()
    assert set(table.lookup(IDS).ravel()) == {0, 1}
    for shards in (3, 1):
        move(nodes[0], shards)
    nodes[0].kill().start().wait_until_ready()
    for _ in range(2):
        assert nodes[0].post("update", update, Idempotency_Key="k").status == 200
        assert_rows(table, np.ones((len(IDS), 2)))


def test_lookups_go_on_while_writes_wait(spread, fail_point):
    nodes = spread(1, [{}, fail_point.variables, {}], **ADAGRAD)
    table, reader = nodes[0].connect(), nodes[2].connect()
    before = step(table, 0)
    fail_point.arm("pause", "move copy")
    assert nodes[0].request("PUT", "/v1/tables/t/shards", {"shards": 2}).status == 200
    eventually(fail_point.reached)
    assert table.status()["resharding"]["phase"] == "copying"
    assert "moving to 2 shards: copying" in run("status", "t", "--url", nodes[2].url).stdout
    assert nodes[0].post("delete", {"ids": [1]}).problem == (503, "Unavailable")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(step, table, 1)
        assert_rows(reader, before)
        assert not waiting.done()
        fail_point.disarm()
        after = waiting.result()
    assert_rows(reader, after)
    assert shard_count(nodes[1])["shards"] == 2


def test_the_old_shards_work_on_when_a_new_node_or_node_0_dies_midway(spread, fail_point):
    nodes = spread(2, [{}, {}, fail_point.variables], **ADAGRAD)
    table = nodes[1].connect()
    step(table, 0)
    fail_point.arm("kill", "move copy")
    nodes[0].request("PUT", "/v1/tables/t/shards", {"shards": 3})
    eventually(fail_point.reached)
    rows = step(table, 1)
    assert "node 2" in eventually(lambda: shard_count(nodes[0])["resharding"]["error"])

    fail_point.disarm()
    fail_point.arm("pause", "move copy")
    nodes[2].kill().start()
    eventually(fail_point.reached)
    nodes[0].kill()
    # The lease runs out, and shard 1 takes writes again.
    eventually(lambda: nodes[1].post("delete", {"ids": []}, Embank_Shard="1").status == 200)
    fail_point.disarm()
    nodes[0].start().wait_until_ready()
    eventually(lambda: shard_count(nodes[0]) == {"shards": 3, "resharding": None})
    assert_rows(table, rows)


def test_checkpoints_from_before_a_move_are_still_whole(spread, store, bucket, tmp_path):
    nodes = spread(2, checkpoints={"objectStore": store, "keep": 1}, **ADAGRAD)
    table = nodes[0].connect()
    old, saved = step(table, 0), table.checkpoint(name="old")
    resumed = step(table, 1)
    move(nodes[0], 3)
    assert run("checkpoint", "verify", "t", "old", "--url", nodes[2].url).returncode == 0
    exported = run("export", "t", tmp_path / "old.parquet", "--checkpoint", "old", "--url", nodes[1].url)
    assert f"{len(IDS)} rows" in exported.stdout, exported.stderr
    table.restore("old")
    assert_rows(table, old)
    np.testing.assert_array_equal(step(table, 1), resumed)

    newest = table.checkpoint()
    eventually(lambda: [it.id for it in table.checkpoints()] == [saved.id, newest.id])
    eventually(lambda: is_tidy(bucket))
    assert len(contents(bucket, "old")) == len(contents(bucket)) == len(IDS)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_volume_that_is_lost_after_a_move_comes_back_as_its_new_shard(spread, tmp_path, victim):
    nodes = spread(2, **ADAGRAD)
    table = nodes[1].connect()
    rows = step(table, 0)
    move(nodes[0], 3)
    # Its checkpoint, which it deletes again, mustn't displace the move's.
    assert run("export", "t", tmp_path / "t.parquet", "--url", nodes[0].url).returncode == 0
    lose_volume(nodes[victim], tmp_path / f"data-{victim}")
    with pytest.raises(embank.RolledBack, match="lost its volume"):
        table.lookup(IDS)
    table.reconnect()
    assert_rows(table, rows)
    assert len(table) == len(IDS)


@pytest.mark.parametrize("had_bucket", [False, True])
def test_a_move_that_keeps_failing_costs_no_checkpoint(start, manifest, store, bucket, tmp_path, had_bucket):
    earlier = {"objectStore": {"url": (tmp_path / "earlier").as_uri()}} if had_bucket else {}
    node = start("-f", manifest(checkpoints=earlier)).wait_until_ready()
    table = node.connect()
    rows, saved = step(table, 0), table.checkpoint()
    node.stop()
    (folder := bucket / "default/t" / (tmp_path / "data-0/t/shard-0.created").read_text()).mkdir(parents=True)
    (folder / "files").write_text("in the way")
    manifest(shards=2, checkpoints={"objectStore": store, "keepLocal": 1})
    node.start().wait_until_ready()
    assert saved.id in eventually(lambda: shard_count(node)["resharding"]["error"])
    assert [(it.id, it.state) for it in table.checkpoints()] == [(saved.id, "complete")]

    (folder / "files").unlink()
    move(node, 2)
    step(table, 1)
    table.restore(saved.id)
    assert_rows(table, rows)


def test_a_manifest_with_another_count_moves_the_table_as_it_opens(open_table, manifest, store, tmp_path):
    twin = open_table("twin", **ADAGRAD)
    for number, shards in enumerate((2, 3, 1)):
        path = manifest(shards=shards, checkpoints={"objectStore": store}, **ADAGRAD)
        with embank.open(path, tmp_path / "data") as table:
            assert len(table.status()["shards"]) == shards
            np.testing.assert_array_equal(step(table, number), step(twin, number))


def test_the_command_waits_for_a_move_and_one_without_a_bucket_is_refused(serve, store):
    node = serve(checkpoints={"objectStore": store})
    rows = step(node.connect(), 0)
    assert run("scale", "t", 3, "--url", node.url).stdout == "t has 3 shards\n"
    assert len(node.kill().start().wait_until_ready().connect().status()["shards"]) == 3
    assert_rows(node.connect(), rows)
    assert "from 1 to 1024" in run("scale", "t", 0, "--url", node.url).stderr

    refusal = run("scale", "t", 2, "--url", serve().url)
    assert (refusal.returncode, "spec.checkpoints.objectStore" in refusal.stderr) == (1, True)
