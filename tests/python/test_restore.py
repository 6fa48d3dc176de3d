"""Going back to a checkpoint: in place, into a new table, and after the loss of a volume."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from servers import eventually, run
from training import ADAGRAD, IDS, assert_rows, contents, flip_a_bit, pieces, step, stored

import embank


@pytest.mark.parametrize("keep_local", [0, 3])
@pytest.mark.parametrize("durability", ["journal", "checkpoint"])
def test_a_restore_in_place_gives_each_checkpoint_back(cluster, store, keep_local, durability):
    policy = {"objectStore": store, "keepLocal": keep_local}
    nodes = cluster(2, checkpoints=policy, durability=durability, **ADAGRAD)
    table, other, moments = nodes[1].connect(), nodes[0].connect(), []
    for number in range(3):
        step(table, number)
        table.delete(IDS[10 * number :][:10])
        moments.append((table.checkpoint(number), table.lookup(IDS), len(table)))
    resumed = step(table, 3)
    for saved, rows, count in moments:
        assert table.restore(step=saved.step).id == saved.id
        assert_rows(table, rows)
        assert len(table) == count
    with pytest.raises(embank.RolledBack, match=saved.id):
        other.lookup(IDS)
    assert table.status()["epochSince"] == f"checkpoint {saved.id}"

    # The optimiser's state came back too.
    np.testing.assert_array_equal(step(table, 3), resumed)
    for node in nodes:
        node.kill().start()
    assert_rows(nodes[0].connect(), resumed if durability == "journal" else rows)
    assert [checkpoint.step for checkpoint in table.checkpoints()] == [0, 1, 2]


def test_a_restore_uses_the_sound_copy_and_refuses_when_there_is_none(serve, bucket, store, tmp_path):
    node = serve(shards=2, checkpoints={"objectStore": store})
    table = node.connect()
    old = step(table, 0)
    saved = table.checkpoint(name="a/b")
    local = tmp_path / "data-0/t/shard-1/checkpoints" / saved.id
    manifest = json.loads(next(bucket.glob("*/*/*/checkpoints/*")).read_text())
    name = next(f["pieces"][0]["hash"] for f in manifest["shards"][1] if f["name"].endswith(".sst"))
    victim = next(bucket.glob(f"*/*/*/files/{name}"))

    whole = victim.read_bytes()
    victim.unlink()
    step(table, 1)
    table.restore("a/b")
    assert_rows(table, old)

    new = step(table, 1)
    flip_a_bit(next(local.glob("MANIFEST-*")))
    for damage in (
        lambda: None,
        lambda: victim.write_bytes(whole[:-1]),
        lambda: victim.write_bytes(whole[::-1]),
    ):
        damage()
        with pytest.raises(embank.EmbankError, match=name):
            table.restore("a/b")
        assert_rows(table, new)
    eventually(lambda: not list(tmp_path.glob("data-0/t/*/staged/*")))
    with pytest.raises(embank.NotFound, match="step=7"):
        table.restore(step=7)

    victim.write_bytes(whole)
    assert saved.id in run("checkpoint", "restore", "t", "a/b", "--url", node.url).stdout
    assert_rows(node.connect(), old)


def test_a_repeated_restore_happens_once_and_forgets_retry_keys(serve):
    node = serve(initializer={"type": "constant"}, optimizer={"learningRate": 1})
    node.connect().checkpoint()

    def add_one():
        node.post("update", {"ids": [1], "gradients": [[-1, -1]]}, Idempotency_Key="write")
        return node.post("lookup", {"ids": [1]}).json["values"]

    assert add_one() == [[1, 1]]
    first = node.post("checkpoints/latest/restore", Idempotency_Key="k").json
    assert add_one() == [[1, 1]]
    node.kill().start().wait_until_ready().connect().checkpoint()
    assert node.post("checkpoints/latest/restore", Idempotency_Key="k").json == first
    assert node.post("lookup", {"ids": [1]}).json["values"] == [[1, 1]]


def test_other_threads_see_the_whole_of_one_state_during_restores(manifest, tmp_path):
    with embank.open(manifest(shards=3), tmp_path) as table, ThreadPoolExecutor() as pool:
        for number in range(2):
            table.put(IDS, np.full((len(IDS), 2), number))
            table.checkpoint(number)
        finished, seen = threading.Event(), set()

        def look():
            while not finished.is_set():
                seen.add(frozenset(table.lookup(IDS).flat))

        looker = pool.submit(look)
        try:
            for number in (0, 1) * 3:
                seen.discard(frozenset([number]))
                table.restore(step=number)
                eventually(lambda number=number: looker.done() or frozenset([number]) in seen)
        finally:
            finished.set()
        looker.result()
        assert seen <= {frozenset([0]), frozenset([1])}


def test_retention_spares_a_checkpoint_that_is_being_restored(serve, store, fail_point):
    node = serve(fail_point.variables, checkpoints={"objectStore": store, "keep": 1, "keepLocal": 0})
    table, other = node.connect(), node.connect()
    expected = step(table, 0)
    saved = table.checkpoint()
    eventually(lambda: not table.checkpoints()[0].local)
    fail_point.arm("pause", "get ")
    with ThreadPoolExecutor() as pool:
        restoring = pool.submit(table.restore, saved.id)
        try:
            eventually(fail_point.reached)
            step(other, 1)
            newer = other.checkpoint()
            with pytest.raises(embank.EmbankError, match="being restored"):
                other.delete_checkpoint(saved.id)
        finally:
            fail_point.disarm()
        restoring.result()
    assert_rows(table, expected)
    eventually(lambda: [checkpoint.id for checkpoint in table.checkpoints()] == [newer.id])


def test_a_new_table_outlasts_its_sources_retention(serve, start, manifest, bucket, store, fail_point):
    source = serve(checkpoints={"objectStore": store}).connect()
    expected = step(source, 0)
    saved = source.checkpoint()
    needed = pieces(bucket)
    fail_point.arm("pause", "get ")
    path = manifest("copy", shards=2, restoreFrom={"objectStore": store, "table": "t"})
    copy = start("-f", path, **fail_point.variables)
    eventually(fail_point.reached)
    source.delete_checkpoint(saved.id)
    assert not stored(bucket, "checkpoints")
    assert all(path.exists() for path in needed)
    fail_point.disarm()
    assert_rows(copy.wait_until_ready().connect("copy"), expected)
    assert not stored(bucket, "pins")


@pytest.mark.parametrize("lost", [0, 1])
def test_a_shard_that_lost_its_volume_comes_back_and_says_so(cluster, bucket, store, tmp_path, lost):
    nodes = cluster(2, checkpoints={"objectStore": store, "keep": 2}, **ADAGRAD)
    table = nodes[1 - lost].connect()
    step(table, 0)
    table.checkpoint(name="older")
    old = step(table, 1)
    saved = table.checkpoint()
    new = step(table, 2)
    nodes[lost].kill()
    shutil.rmtree(tmp_path / f"data-{lost}")
    nodes[lost].start().wait_until_ready()
    assert "lost its volume" in nodes[lost].log.read_text()
    with pytest.raises(embank.RolledBack, match=f"{saved.id}, after shard {lost} lost its volume"):
        table.lookup(IDS)

    table.reconnect()
    rows = table.lookup(IDS)
    is_old, is_new = ((rows == state).all(axis=1) for state in (old, new))
    assert (is_old ^ is_new).all()
    assert is_old.sum() == table.status()["shards"][lost]["rows"]
    assert [checkpoint.name for checkpoint in table.checkpoints()] == ["older", None]
    table.restore(saved.id)
    assert_rows(table, old)
    newer = {table.checkpoint().id for _ in range(2)}
    eventually(lambda: stored(bucket, "checkpoints") == {table.checkpoints()[0].id, *newer})
    eventually(lambda: {path.name for path in tmp_path.glob("data-*/t/*/checkpoints/*")} == newer)


@pytest.mark.parametrize("uid", [(), ("--uid", "u")])
@pytest.mark.parametrize("lost", ["data-0", "data-0/t/shard-0"])
def test_a_lone_shard_comes_back_from_the_bucket(start, manifest, store, tmp_path, uid, lost):
    node = start("-f", manifest(checkpoints={"objectStore": store}), *uid).wait_until_ready()
    table = node.connect()
    expected = step(table, 0)
    saved = table.checkpoint()
    step(table, 1)
    node.kill()
    shutil.rmtree(tmp_path / lost)
    node.start()
    with pytest.raises(embank.RolledBack, match=saved.id):
        table.lookup(IDS)
    table.reconnect()
    assert_rows(table, expected)
    # Without a uid or anything on disk, nothing proves that the earlier table isn't still running.
    is_same_table = uid or lost != "data-0"
    assert [checkpoint.id for checkpoint in table.checkpoints()] == ([saved.id] if is_same_table else [])


def test_a_shard_comes_back_though_it_started_while_its_peer_was_away(cluster, store, tmp_path):
    first, second = cluster(2, checkpoints={"objectStore": store})
    table = first.connect()
    expected = step(table, 0)
    saved = table.checkpoint()
    first.kill()
    second.kill()
    shutil.rmtree(tmp_path / "data-0")
    first.start().wait_until_ready()
    second.start()
    assert first.process.wait(60) == 1
    table = first.start().wait_until_ready().connect()
    assert_rows(table, expected)
    assert [checkpoint.id for checkpoint in table.checkpoints()] == [saved.id]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_volume_that_turns_up_after_its_shard_came_back_is_noticed(cluster, serve, store, tmp_path, shards):
    spec = {"checkpoints": {"objectStore": store}}
    node = cluster(2, **spec)[1] if shards == 2 else serve(**spec)
    table, data = node.connect(), tmp_path / f"data-{shards - 1}"
    table.checkpoint()
    node.kill()
    data.rename(tmp_path / "away")
    node.start().wait_until_ready()
    table.reconnect()
    step(table, 0)
    node.kill()
    shutil.rmtree(data)
    (tmp_path / "away").rename(data)
    node.start()
    if shards == 2:
        assert node.process.wait(60) == 1
        assert "lacks the writes since" in node.log.read_text()
    else:
        with pytest.raises(embank.RolledBack, match="older data"):
            table.lookup(IDS)


def test_a_lost_shard_never_falls_back_to_its_source_or_to_nothing(start, manifest, bucket, store, tmp_path):
    with embank.open(manifest(checkpoints={"objectStore": store}), tmp_path / "source") as source:
        step(source, 0)
        before = contents(source.checkpoint().url)
    marker, source = tmp_path / "created", {"objectStore": store, "table": "t"}
    path = manifest(checkpoints={"objectStore": store}, restoreFrom=source)
    node = start("-f", path, "--uid", "new", "--created-marker", marker).wait_until_ready()
    marker.touch()
    expected = step(node.connect(), 1)
    saved = node.connect().checkpoint()
    node.kill()
    shutil.rmtree(tmp_path / "data-0")
    assert_rows(node.start().connect(), expected)

    node.kill()
    shutil.rmtree(tmp_path / "data-0")
    victim = min(pieces(bucket, saved.id, ".sst"))
    for damage, message in ((victim.unlink, victim.name), (lambda: shutil.rmtree(victim.parents[1]), "anew")):
        damage()
        assert node.start().process.wait(60) == 1
        assert "has lost its data" in node.log.read_text()
        assert message in node.log.read_text()
    assert contents(bucket) == before
