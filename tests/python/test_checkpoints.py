"""Taking, uploading and keeping checkpoints, with a folder for a bucket."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from servers import eventually, run
from training import ADAGRAD, IDS, assert_rows, contents, flip_a_bit, is_tidy, pieces, step, stored

import embank

LONG_AGO = datetime(2001, 1, 1, tzinfo=timezone.utc)


def states(table):
    return [checkpoint.state for checkpoint in table.checkpoints()]


def make_old(*paths):
    for path in paths:
        os.utime(path, (time.time() - 25 * 3600,) * 2)


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_a_checkpoint_restores_from_the_bucket_alone(cluster, bucket, store, tmp_path, shards):
    nodes = cluster(2, checkpoints={"objectStore": store}, **ADAGRAD)
    source = nodes[1].connect()
    step(source, 0)
    source.delete(IDS[:5])
    reply = nodes[1].post("checkpoints", {"step": 1})
    assert (reply.status, reply.json["state"]) == (202, "pending")
    step(source, 1)
    eventually(lambda: source.checkpoints()[0].state == "complete")
    expected = source.lookup(IDS)
    for number, node in enumerate(nodes):
        node.kill()
        shutil.rmtree(tmp_path / f"data-{number}")

    nodes = cluster(shards, restoreFrom={"objectStore": store, "table": "t"}, **ADAGRAD)
    copy = nodes[0].connect()
    assert len(copy) == len(IDS) - 5
    # The same step gives the same rows only if the optimiser's state came along.
    step(copy, 1)
    nodes[-1].kill().start()
    assert_rows(copy, expected)
    eventually(lambda: not stored(bucket, "pins"))


def test_a_bad_source_is_refused_and_leaves_nothing(manifest, bucket, store, tmp_path):
    with embank.open(manifest(checkpoints={"objectStore": store}), tmp_path) as table:
        step(table, 0)
        best = table.checkpoint(name="best so far/1")
        expected = table.lookup(IDS)
        step(table, 1)
        table.checkpoint()

    def restore(dimension=2, **source):
        source = {"objectStore": store, "table": "t", "checkpoint": "best so far/1"} | source
        return embank.open(manifest("copy", dimension=dimension, restoreFrom=source), tmp_path)

    with pytest.raises(embank.NotFound, match="no checkpoint of a table named other"):
        restore(table="other")
    with pytest.raises(embank.NotFound, match='no checkpoint "worst"'):
        restore(checkpoint="worst")
    with pytest.raises(embank.InvalidArgument, match="dimension 2, but the table has 3"):
        restore(dimension=3)
    victim = min(pieces(bucket, best.id, ".sst"))
    whole = victim.read_bytes()
    for damage in (lambda: victim.write_bytes(whole[:-1] + b"?"), victim.unlink):
        damage()
        with pytest.raises(embank.EmbankError, match=victim.name):
            restore()
    victim.write_bytes(whole)
    shutil.copytree(bucket / "default", bucket / "staging")
    with pytest.raises(embank.InvalidArgument, match="add namespace and uid"):
        restore()
    with restore(namespace="default") as copy:
        np.testing.assert_array_equal(copy.lookup(IDS), expected)


def test_retention_keeps_the_newest_and_the_named(manifest, bucket, store, tmp_path):
    with embank.open(
        manifest(checkpoints={"objectStore": store, "keep": 3, "keepLocal": 1}), tmp_path
    ) as table:
        saved = []
        for number in range(6):
            step(table, number)
            saved.append(table.checkpoint(number, "first" if number == 0 else None).id)
        assert [(c.step, c.local) for c in table.checkpoints()] == [
            (0, False),
            (3, False),
            (4, False),
            (5, True),
        ]
        with pytest.raises(embank.EmbankError, match="already named"):
            table.checkpoint(name="first")
        table.delete_checkpoint("first")
        assert stored(bucket, "checkpoints") == set(saved[3:])
        assert is_tidy(bucket)
        assert [path.name for path in tmp_path.glob("t/shard-0/checkpoints/*")] == saved[5:]


def test_a_broken_bucket_stops_no_training_and_the_upload_goes_on_later(manifest, bucket, store, tmp_path):
    with embank.open(manifest(checkpoints={"objectStore": store, "keep": 1}), tmp_path) as table:
        good = table.checkpoint()
        manifests = next(bucket.glob("default/t/*/checkpoints"))
        manifests.rename(tmp_path / "away")
        manifests.touch()
        pending = table.checkpoint(wait=False)
        eventually(lambda: table.checkpoints()[-1].state == "local")
        step(table, 0)
        assert table.status()["lastCheckpoint"]["id"] == good.id
        assert store["url"] in eventually(lambda: table.status()["checkpointError"])
    # The upload goes on after a restart, once the bucket works again.
    manifests.unlink()
    (tmp_path / "away").rename(manifests)
    with embank.open(tmp_path / "t.yaml", tmp_path) as table:
        eventually(lambda: stored(bucket, "checkpoints") == {pending.id})
        assert [(c.id, c.rows) for c in table.checkpoints()] == [(pending.id, 0)]
        assert table.status()["checkpointError"] is None


def test_an_outage_of_the_bucket_costs_no_good_checkpoint_and_fills_no_disk(
    manifest, bucket, store, tmp_path
):
    policy = {"objectStore": store, "keep": 2, "keepLocal": 1, "deadlineSeconds": 2}
    with embank.open(manifest(checkpoints=policy), tmp_path) as table:
        step(table, 0)
        table.checkpoint(wait=False)
        eventually(lambda: states(table) == ["complete"])
        (good,), files = table.checkpoints(), next(bucket.glob("default/t/*/files"))
        files.rename(tmp_path / "away")
        files.touch()
        for number in range(1, 12):
            expected = step(table, number)
            table.checkpoint(number, "kept" if number == 1 else None, wait=False)
            eventually(lambda: table.checkpoints()[-1].local)
        with pytest.raises(embank.Unavailable, match="missed its deadline of 2 s"):
            table.checkpoint(12)
        # The good one, the named one and the newest.
        eventually(lambda: [c.step for c in table.checkpoints() if c.local] == [None, 1, 12])
        eventually(lambda: len(list(tmp_path.glob("t/shard-0/checkpoints/*"))) == 3)
        assert table.checkpoints()[0] == good
        files.unlink()
        (tmp_path / "away").rename(files)
        complete = lambda: [c.step for c in table.checkpoints() if c.state == "complete"]  # noqa: E731
        eventually(lambda: complete() == [None, 1, 12])
    assert_rows(embank.open_checkpoint(bucket), expected)


def test_a_run_that_a_killed_node_holds_up_fails_and_the_next_one_fires(
    cluster, manifest, store, fail_point, tmp_path
):
    first, second = cluster(2)
    expected = step(first.connect(), 0)
    manifest(shards=2, checkpoints={"objectStore": store, "schedule": "* * * * *", "deadlineSeconds": 2})
    first.stop()
    second.variables = fail_point.variables
    fail_point.arm("kill", "put ", skip=1)
    second.stop().start()
    set_schedule(first, tmp_path, LONG_AGO)
    second.process.wait(60)
    assert fail_point.reached()

    def listed():
        return first.request("GET", "/v1/tables/t/checkpoints").json["checkpoints"]

    eventually(lambda: listed()[0]["state"] == "failed")
    assert "missed its deadline" in listed()[0]["error"]
    second.start()
    eventually(lambda: [it["state"] for it in listed()[:2]] == ["complete"] * 2, seconds=150)
    assert_rows(embank.open_checkpoint(listed()[0]["url"]), expected)


def test_the_schedule_spares_the_last_checkpoint_from_before_a_shard_went_back(cluster, tmp_path):
    first, second = cluster(2, durability="checkpoint", checkpoints={"schedule": "0 3 1 1 *", "keep": 1})
    table = first.connect()
    expected, saved = step(table, 0), table.checkpoint()
    step(table, 1)
    second.kill().start().wait_until_ready()
    table.reconnect()
    for _ in range(2):
        newest = table.status()["lastCheckpoint"]
        set_schedule(first.stop(), tmp_path, LONG_AGO)
        eventually(lambda newest=newest: table.status()["lastCheckpoint"] != newest)
    assert len(table.checkpoints()) == 2
    table.restore(saved.id)
    assert_rows(table, expected)
    last = table.checkpoint()
    eventually(lambda: table.checkpoints() == [last])


def test_a_peer_that_refuses_orders_costs_no_waiting_checkpoint(cluster, bucket, store):
    bucket.touch()
    first, second = cluster(2, checkpoints={"objectStore": store, "deadlineSeconds": 1})
    table = first.connect()
    expected = step(table, 0)
    table.checkpoint(name="best", wait=False)
    eventually(lambda: [(it.state, it.local) for it in table.checkpoints()] == [("failed", True)])
    with pytest.raises(embank.EmbankError, match="already named"):
        table.checkpoint(name="best")
    second.variables = {"EMBANK_TOKEN": "new"}
    second.stop().start().wait_until_ready()
    bucket.unlink()
    first.stop().start().wait_until_ready()
    # A restart tries the upload at once.
    time.sleep(0.5)
    second.variables = {}
    second.stop().start()
    eventually(lambda: states(table) == ["complete"])
    assert_rows(embank.open_checkpoint(bucket, "best"), expected)


def test_a_table_that_moves_to_another_bucket_keeps_that_tidy(manifest, bucket, store, tmp_path):
    with embank.open(
        manifest(checkpoints={"objectStore": {"url": (tmp_path / "old").as_uri()}}), tmp_path
    ) as table:
        table.checkpoint(name="old")
    with embank.open(
        manifest(checkpoints={"objectStore": store, "keep": 1, "keepLocal": 0}), tmp_path
    ) as table:
        for number in range(2):
            step(table, number)
            last = table.checkpoint()
        eventually(lambda: stored(bucket, "checkpoints") == {last.id} and is_tidy(bucket))
        with pytest.raises(embank.NotFound, match=r"was uploaded to file://.*/old/"):
            table.restore("old")


def set_schedule(stopped_node, tmp_path, last_run):
    path = tmp_path / "data-0/t/checkpoints.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"scheduledUntil": last_run.isoformat()}))
    return stopped_node.start().wait_until_ready()


def test_a_daily_schedule_makes_up_one_run_after_two_weeks(serve, tmp_path):
    now = datetime.now(timezone.utc)
    node = serve(checkpoints={"schedule": f"0 {(now.hour + 12) % 24} * * *"})
    for outage, runs in ((timedelta(hours=10), []), (timedelta(weeks=2), [None])):
        table = set_schedule(node.stop(), tmp_path, now - outage).connect()
        eventually(lambda table=table, runs=runs: not runs or table.status()["lastCheckpoint"])
        table.checkpoint(step=1)
        assert [checkpoint.step for checkpoint in table.checkpoints()] == [*runs, 1]
        table.delete_checkpoint("step=1")


def test_a_schedule_of_six_fields_is_refused(manifest, tmp_path):
    with pytest.raises(embank.InvalidArgument, match="not five cron fields"):
        embank.open(manifest(checkpoints={"schedule": "0 0 3 * * *"}), tmp_path)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_a_checkpoint_taken_during_training_holds_a_moment_of_it(manifest, tmp_path, optimizer):
    spec = {"optimizer": {"type": optimizer}, "caches": {"memory": {"rows": 20}}}

    def train(table, number):
        # Each step inserts a row, so a checkpoint's rows say which step it holds.
        chance = np.random.default_rng(number)
        ids = [number, *chance.integers(number + 1, size=30)]
        table.update(ids, chance.normal(size=(len(ids), 2)))

    with embank.open(manifest(**spec), tmp_path / "busy") as busy, ThreadPoolExecutor() as pool:
        finished = threading.Event()

        def keep_training():
            for number in range(10**9):
                if finished.is_set():
                    return number
                train(busy, number)

        trainer, moments = pool.submit(keep_training), []
        try:
            for name in "abcd":
                eventually(lambda: len(busy) > 20 + sum(moments[-1:]))
                moments.append(busy.checkpoint(name=name).rows)
        finally:
            finished.set()
        steps = trainer.result()
        with embank.open(manifest(**spec), tmp_path / "calm") as calm:
            for number in range(steps):
                train(calm, number)
                if number + 1 in moments:
                    calm.checkpoint()
                    name = "abcd"[moments.index(number + 1)]
                    assert contents(tmp_path / "calm") == contents(tmp_path / "busy", name)
            calm.checkpoint()
        busy.restore("b")
        for number in range(moments[1], steps):
            train(busy, number)
        busy.checkpoint()
    assert contents(tmp_path / "busy") == contents(tmp_path / "calm")


def test_an_upload_sends_only_what_the_bucket_lacks_or_has_damaged(serve, bucket, store):
    node = serve(checkpoints={"objectStore": store})
    table = node.connect()
    ids = np.arange(100_000)
    table.put(ids, np.ones((len(ids), 2)))
    first = table.checkpoint()
    assert first.uploaded_bytes == first.bytes
    (victim,) = pieces(bucket, ending=".sst")
    step(table, 0)
    node.stop().start()
    assert table.checkpoint().uploaded_bytes < first.bytes / 20

    flip_a_bit(victim)
    assert table.checkpoint().uploaded_bytes >= victim.stat().st_size
    assert run("checkpoint", "verify", "t", first.id, "--url", node.url).returncode == 0

    # Only reading it back finds damage that the store doesn't know of.
    flip_a_bit(victim, unnoticed=True)
    refusal = run("checkpoint", "verify", "t", "--url", node.url)
    assert (refusal.returncode, victim.name in refusal.stderr) == (1, True)
    table.checkpoint()
    assert run("inspect", first.url, "--verify").returncode == 0


def test_a_damaged_local_file_never_becomes_a_complete_checkpoint(serve, bucket, store, fail_point, tmp_path):
    node = serve(fail_point.variables, checkpoints={"objectStore": store, "keep": 1})
    table = node.connect()
    good = table.checkpoint()
    step(table, 0)
    fail_point.arm("pause", "rename " + str(tmp_path / "data-0/t/shard-0/checkpoints"), skip=1)
    pending = table.checkpoint(wait=False)
    eventually(fail_point.reached)
    victim = next(tmp_path.glob(f"data-0/t/shard-0/checkpoints/{pending.id}/*.sst"))
    flip_a_bit(victim)
    fail_point.disarm()
    eventually(lambda: states(table) == ["complete", "failed"])
    assert victim.name in table.status()["checkpointError"]
    assert stored(bucket, "checkpoints") == {good.id}


def test_retention_waits_for_an_upload_that_reuses_an_object(serve, bucket, store, fail_point):
    node = serve(fail_point.variables, checkpoints={"objectStore": store})
    table = node.connect()
    step(table, 0)
    old = table.checkpoint()
    shared = pieces(bucket, ending=".sst")
    make_old(*shared)
    table.put([1000], [[1, 2]])
    expected = table.lookup(IDS)
    fail_point.arm("pause", old.url.split("/")[-3] + "/checkpoints/")
    new = table.checkpoint(wait=False)
    eventually(fail_point.reached)
    with ThreadPoolExecutor() as pool:
        deleting = pool.submit(table.delete_checkpoint, old.id)
        eventually(lambda: len(table.checkpoints()) == 1)
        fail_point.disarm()
        deleting.result()
    eventually(lambda: stored(bucket, "checkpoints") == {new.id} and is_tidy(bucket))
    assert shared < pieces(bucket)
    assert_rows(embank.open_checkpoint(bucket), expected)


def test_leftovers_of_a_killed_upload_go_after_a_day(serve, bucket, store, fail_point, tmp_path):
    node = serve(fail_point.variables, checkpoints={"objectStore": store})
    table = node.connect()
    expected = step(table, 0)
    good = table.checkpoint()
    step(table, 1)
    fail_point.arm("kill", good.url.split("/")[-3] + "/checkpoints/")
    lost = table.checkpoint(wait=False)
    node.process.wait(60)
    # Otherwise the upload would go on, and leave nothing over.
    shutil.rmtree(tmp_path / "data-0/t/shard-0/checkpoints" / lost.id)
    draft = min(pieces(bucket)).with_suffix(".#1")
    draft.touch()
    leftovers = set(draft.parent.iterdir()) - pieces(bucket)
    node.start()
    eventually(lambda: states(table) == ["complete", "failed"])
    table.delete_checkpoint(lost.id)
    assert len(leftovers) > 1
    assert all(path.exists() for path in leftovers)
    make_old(*draft.parent.iterdir())
    node.stop().start()
    eventually(lambda: is_tidy(bucket))
    assert_rows(embank.open_checkpoint(good.url), expected)


def test_a_limited_upload_shows_its_progress_and_holds_up_nothing(serve, store):
    node = serve(checkpoints={"objectStore": store, "uploadRate": "1Ki"})
    table, ids = node.connect(), np.arange(100_000)
    table.put(ids, np.ones((len(ids), 2)))
    table.checkpoint(wait=False)
    (upload,) = eventually(lambda: table.status()["transfers"])
    assert (upload["work"], upload["totalBytes"]) == ("upload", table.checkpoints()[0].bytes)
    assert upload["doneBytes"] < upload["totalBytes"]
    step(table, 0)
    table.checkpoint(wait=False)
    eventually(lambda: states(table) == ["local", "local"])
    table.restore(table.checkpoints()[0].id)
    assert table.lookup([1]).tolist() == [[1, 1]]
    node.stop()


def test_a_retried_request_takes_one_checkpoint(serve):
    node = serve()
    first, again = (
        node.post("checkpoints?wait=true", {"name": "a/b ?"}, Idempotency_Key="k").json for _ in range(2)
    )
    assert first == again == node.request("GET", "/v1/tables/t/checkpoints/a%2Fb%20%3F").json
    assert node.post("checkpoints", {"name": "latest"}).problem == (400, "InvalidRequest")
    assert len(node.connect().checkpoints()) == 1


def test_a_second_table_of_one_name_goes_on_from_the_first_and_leaves_it_alone(manifest, store, tmp_path):
    path, urls = manifest(checkpoints={"objectStore": store, "keep": 1}), []
    for folder, keys in (("first", [1, 2]), ("second", [3])):
        with embank.open(path, tmp_path / folder) as table:
            table.put(keys, np.ones((len(keys), 2)))
            urls.append([table.checkpoint().url for _ in range(2)][-1])
    assert [len(embank.open_checkpoint(url)) for url in urls] == [2, 3]
    source = {"objectStore": store, "table": "t"}
    with pytest.raises(embank.InvalidArgument, match="several tables named t"):
        embank.open(manifest("copy", restoreFrom=source), tmp_path)
    with embank.open(
        manifest("copy", restoreFrom=source | {"uid": urls[0].split("/")[-3]}), tmp_path
    ) as copy:
        assert len(copy) == 2
    with pytest.raises(embank.InvalidArgument, match=r"use another name.*dimension 2, but the table has 3"):
        embank.open(manifest(dimension=3, checkpoints={"objectStore": store}), tmp_path / "third")


def test_a_damaged_manifest_stops_no_retention_and_can_be_put_back(manifest, bucket, store, tmp_path):
    with embank.open(manifest(checkpoints={"objectStore": store, "keep": 1}), tmp_path) as table:
        expected = step(table, 0)
        named = table.checkpoint(name="old")
        make_old(*pieces(bucket))
        victim = next(bucket.glob("*/*/*/checkpoints/*"))
        whole = victim.read_text()
        victim.write_text(whole.replace('"step": null', '"step": 1'))
        with pytest.raises(embank.EmbankError, match="fails its checksum"):
            embank.open_checkpoint(bucket)
        newest = [table.checkpoint() for _ in range(3)][-1]
        eventually(lambda: stored(bucket, "checkpoints") == {named.id, newest.id})
        table.delete_checkpoint(newest.id)
    victim.write_text(whole)
    assert_rows(embank.open_checkpoint(bucket), expected)
