"""Checkpoints in real object stores, and in one that misbehaves."""

import shutil
import uuid

import numpy as np
import pytest
import stores
from servers import eventually, run
from training import ADAGRAD, assert_rows, step

import embank


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with stores.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def proxy(minio):
    with stores.Proxy(minio) as proxy:
        yield proxy


def store_at(bucket, endpoint):
    return {"url": f"{bucket}/{uuid.uuid4()}", "endpoint": endpoint, "allowHttp": True}


@pytest.fixture(params=["s3", "azure", "google"])
def cloud(request, tmp_path):
    """A store's place in a spec, and its keys."""
    if request.param == "azure":
        with stores.azurite(tmp_path) as endpoint:
            yield store_at(f"az://{stores.BUCKET}", endpoint), stores.AZURE_KEYS
    elif request.param == "google":
        with stores.GoogleStandIn(request.getfixturevalue("minio")) as stand_in:
            yield store_at("gs://open", stand_in.url), stores.GOOGLE_KEYS
    else:
        endpoint = f"http://127.0.0.1:{request.getfixturevalue('minio')}"
        yield store_at(f"s3://{stores.BUCKET}", endpoint), stores.S3_KEYS


def inspect(store, keys, *arguments):
    outcome = run(
        "inspect", store["url"], "--endpoint", store["endpoint"], "--allow-http", *arguments, **keys
    )
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout


def test_a_table_lives_in_a_cloud(cloud, serve, cluster, monkeypatch):
    store, keys = cloud
    node = serve(keys, checkpoints={"objectStore": store, "keep": 2, "keepLocal": 0}, **ADAGRAD)
    table, ids = node.connect(), np.arange(1000, 51_000)
    table.put(ids, np.ones((len(ids), 2)))
    saved = [(step(table, number), table.checkpoint(number)) for number in range(3)]
    assert saved[2][1].uploaded_bytes < saved[0][1].uploaded_bytes / 10
    eventually(lambda: saved[0][1].id not in inspect(store, keys, "--list"))
    assert "is sound" in inspect(store, keys, "step=1", "--verify")
    table.restore(step=1)
    assert_rows(table, saved[1][0])

    source = {"objectStore": store, "table": "t", "checkpoint": "step=2"}
    assert_rows(cluster(2, variables=keys, restoreFrom=source, **ADAGRAD)[0].connect(), saved[2][0])
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    assert_rows(
        embank.open_checkpoint(saved[1][1].url, endpoint=store["endpoint"], allow_http=True), saved[1][0]
    )


def test_delays_refusals_and_lost_replies_cost_nothing(proxy, cluster, tmp_path):
    store = store_at(f"s3://{stores.BUCKET}", proxy.url)
    policy = {"objectStore": store, "keep": 2, "keepLocal": 0}
    nodes = cluster(2, variables=stores.S3_KEYS, checkpoints=policy, **ADAGRAD)
    table = nodes[0].connect()
    proxy.be_flaky(seed=0)
    saved = [(step(table, number), table.checkpoint(number)) for number in range(3)]
    table.restore(step=1)
    assert_rows(table, saved[1][0])
    assert min(proxy.injected[fault] for fault in ("delay", "refuse", "lose_reply")) > 3

    proxy.fault = lambda *_: None
    eventually(lambda: saved[0][1].id not in inspect(store, stores.S3_KEYS, "--list"))
    for _, checkpoint in saved[1:]:
        inspect(store, stores.S3_KEYS, checkpoint.id, "--verify")
    for number, node in enumerate(nodes):
        node.kill()
        shutil.rmtree(tmp_path / f"data-{number}")
    for node in nodes:
        node.start()
    assert_rows(nodes[0].connect(), saved[2][0])


def test_a_manifest_that_is_stored_but_never_acknowledged_counts(proxy, serve):
    store = store_at(f"s3://{stores.BUCKET}", proxy.url)
    table = serve(stores.S3_KEYS, checkpoints={"objectStore": store}).connect()
    proxy.fault = lambda method, path: "lose_reply" if method == "PUT" and "/checkpoints/" in path else None
    step(table, 0)
    assert table.checkpoint().id in inspect(store, stores.S3_KEYS, "--verify")
    assert proxy.injected["lose_reply"]


def test_a_table_starts_and_trains_while_its_bucket_is_down(proxy, serve):
    store = store_at(f"s3://{stores.BUCKET}", proxy.url)
    proxy.fault = lambda *_: "refuse"
    node = serve(stores.S3_KEYS, checkpoints={"objectStore": store, "deadlineSeconds": 1})
    table = node.connect()
    step(table, 0)
    with pytest.raises(embank.Unavailable, match="deadline"):
        table.checkpoint()
    step(table, 1)
    assert table.status()["checkpointError"]
    proxy.fault = lambda *_: None
    assert eventually(lambda: table.status()["lastCheckpoint"])["id"] in inspect(
        store, stores.S3_KEYS, "--verify"
    )
    assert table.status()["checkpointError"] is None
