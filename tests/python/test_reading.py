"""Reading a checkpoint, with no server and through one."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load
from servers import run
from training import ADAGRAD, IDS, assert_rows, contents, flip_a_bit, step

import embank


def test_every_way_to_name_a_checkpoint_finds_it(serve, bucket, store, tmp_path):
    table = serve(shards=3, checkpoints={"objectStore": store}).connect()
    old = step(table, 0)
    saved = table.checkpoint(1000, "best")
    new = step(table, 1)
    table.checkpoint(2000)
    data, in_bucket = tmp_path / "data-0", next(bucket.glob("*/*/*"))
    for place in (data, data / "t", bucket, store["url"] + "/", in_bucket, in_bucket.as_uri()):
        assert_rows(embank.open_checkpoint(place), new)
        for which in ({"checkpoint": saved.id}, {"checkpoint": "best"}, {"step": 1000}):
            assert_rows(embank.open_checkpoint(place, **which), old)
        with pytest.raises(embank.NotFound, match="step=3"):
            embank.open_checkpoint(place, step=3)
    for place in (
        saved.url,
        in_bucket / f"checkpoints/{saved.id}.json",
        data / "t/shard-2/checkpoints" / saved.id,
    ):
        assert_rows(embank.open_checkpoint(place), old)
        with pytest.raises(embank.InvalidArgument, match="already names"):
            embank.open_checkpoint(place, "best")

    (tmp_path / "empty").mkdir()
    for place in (tmp_path / "nowhere", tmp_path / "empty"):
        with pytest.raises(embank.NotFound, match=place.name):
            embank.open_checkpoint(place)
    with pytest.raises(embank.InvalidArgument, match="must be s3://"):
        embank.open_checkpoint("ftp://127.0.0.1/x")
    shutil.rmtree(data / "t/shard-1/checkpoints" / saved.id)
    with pytest.raises(embank.NotFound, match=r"doesn't hold shard 1.*open file://"):
        embank.open_checkpoint(data, "best")


@pytest.mark.parametrize("place", ["data", "a bucket"])
def test_a_reader_gives_what_the_table_did_and_outlasts_a_delete(manifest, store, tmp_path, place):
    unseen, told, scratch = [[12345, -777]], [], tmp_path / "scratch"
    scratch.mkdir()
    with embank.open(
        manifest(shards=2, checkpoints={"objectStore": store}, **ADAGRAD), tmp_path / "data"
    ) as table:
        table.update(IDS, np.full((len(IDS), 2), 3))
        expected, initial, saved = table.lookup(IDS), table.lookup(unseen), table.checkpoint()
        reader = embank.open_checkpoint(
            tmp_path / place, scratch=scratch, progress=lambda *it: told.append(it)
        )
        table.delete_checkpoint(saved.id)
    assert (len(reader), reader.dimension, reader.checkpoint.id) == (len(IDS), 2, saved.id)
    assert told[-1] == ((0, 0) if place == "data" else (saved.bytes, saved.bytes))
    assert not list(scratch.iterdir())
    np.testing.assert_array_equal(reader.lookup(np.tile(IDS, 30)), np.tile(expected, (30, 1)))
    np.testing.assert_array_equal(reader.lookup(unseen), initial)
    assert not reader.lookup(unseen, "zeros").any()
    with pytest.raises(embank.NotFound, match="12345"):
        reader.lookup([1, 12345], "error")

    for rows in (1, 7, 10**12):
        chunks = list(reader.chunks(rows, state=True))
        assert all(0 < len(chunk.ids) <= rows for chunk in chunks)
        ids, values, state = map(np.concatenate, zip(*chunks, strict=True))
        np.testing.assert_array_equal(values[np.argsort(ids)], expected[np.argsort(IDS)])
        np.testing.assert_array_equal(state, np.full((len(IDS), 2), 9))
    reader.close()
    with pytest.raises(embank.InvalidArgument, match="closed"):
        reader.lookup([1])


@pytest.mark.parametrize("keep_local", [0, 1])
def test_any_node_gives_the_same_chunks(cluster, store, keep_local):
    nodes = cluster(3, checkpoints={"objectStore": store, "keepLocal": keep_local}, **ADAGRAD)
    table = nodes[0].connect()
    step(table, 0)
    saved = table.checkpoint(5)
    step(table, 1)
    found, route, after = {}, "/v1/tables/t/checkpoints/step=5/rows", ""
    while len((chunk := load(nodes[1].request("GET", f"{route}?limit=50&state=true{after}").body))["ids"]):
        rows = zip(chunk["ids"].tolist(), chunk["values"], chunk["state"], strict=True)
        found |= {id: (*values, *state) for id, values, state in rows}
        after = f"&after={chunk['ids'][-1]}"
    assert found == contents(saved.url)
    for query in ("limit=0", "after=x", "path=/"):
        assert nodes[1].request("GET", f"{route}?{query}").problem == (400, "InvalidRequest")


def test_inspect_describes_a_checkpoint_and_finds_damage_to_any_file(manifest, bucket, store, tmp_path):
    data = tmp_path / "data"
    with embank.open(manifest(shards=2, checkpoints={"objectStore": store}, **ADAGRAD), data) as table:
        step(table, 0)
        saved = table.checkpoint(7, "best")
    for place, files in ((data, "t/*/checkpoints/*/*"), (bucket, "*/*/*/*/*")):
        facts = json.loads(run("inspect", place, "--verify", "--json").stdout)
        assert (facts["checkpoint"]["step"], facts["shards"], facts["layout"]["optimizer"]) == (
            7,
            2,
            "adagrad",
        )
        assert "is sound" in run("inspect", place, "best", "--verify").stdout
        assert saved.id in run("inspect", place, "--list").stdout
        victims = [path for path in place.glob(files) if path.stat().st_size]
        assert len(victims) > 8
        for victim in victims:
            # In JSON that is a digit of a hash or a letter of a name, rather than a space.
            at = victim.read_bytes().rfind(b'"') - 1 if victim.suffix == ".json" else 1
            flip_a_bit(victim, at)
            refusal = run("inspect", place, "--verify")
            assert (refusal.returncode, victim.name in refusal.stderr) == (1, True), refusal.stderr
            flip_a_bit(victim, at)
