"""Budgets, unhelpful disks, cuFile's fallback and the metrics, through a real node."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from servers import eventually, run

EMULATOR = {"LD_LIBRARY_PATH": os.environ["EMBANK_GPU_EMULATOR"]}
IDS = np.arange(-3000, 3000)
ROWS = np.stack([IDS, -IDS], axis=1).astype(np.float32)


def with_mount(node, mount, *words):
    """Starts the node again in a mount namespace of its own, after a shell command there."""
    script = f'{mount} && shift {len(words)} && exec "$@"'
    node.kill().command[:0] = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *words]
    node.variables = node.variables | {"PATH": os.environ["PATH"]}
    return node.start()


def plan(path, rows):
    return json.loads(run("plan", "-f", path, "--rows", rows, "--json").stdout)["tables"][0]


def paths(table):
    return table.status()["shards"][0]["paths"]


def store_and_check(table, rows=ROWS):
    table.put(IDS, rows)
    table.checkpoint()
    np.testing.assert_array_equal(table.lookup(IDS), rows)


@pytest.mark.parametrize("dimension", [1, 128])
def test_full_tiers_take_the_memory_that_the_plan_said(start, manifest, dimension):
    caches = {"memory": {"size": "256Mi"}, "ssd": {"size": "100Mi"}}
    path = manifest(dimension=dimension, durability="checkpoint", caches=caches)
    planned = plan(path, 1)
    capacities = {part["name"]: part["rows"] for part in planned["parts"] if part["rows"]}
    node = start("-f", path).wait_until_ready()
    table, batch = node.connect(), min(1 << 16, (1 << 20) // dimension)
    values = np.ones((batch, dimension), np.float32)
    for first in range(0, sum(capacities.values()), batch):
        table.put(np.arange(first, first + batch), values)
    table.checkpoint(wait=False)
    for first in range(0, sum(capacities.values()) // 8, batch):
        table.update(np.arange(first, first + batch), values)

    for name, tier in (("memory cache", "memory"), ("SSD cache", "ssd")):
        cache = table.status()["caches"][tier]
        assert cache["capacityRows"] == capacities[name]
        assert cache["rows"] > 0.9 * capacities[name]
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{node.process.pid}/status").read_text().splitlines()
    )
    assert int(status["VmHWM"].split()[0]) * 1024 == pytest.approx(planned["ramBytes"], rel=0.1)
    (file,) = path.parent.glob("data-0/t/*.cache")
    assert file.stat().st_size == planned["ssdBytes"] <= 100 << 20


def test_the_plan_is_for_one_shard_and_says_what_cant_work(manifest):
    caches = {"gpu": {"size": "8Gi"}, "memory": {"rows": 1000, "policy": "full"}}
    path = manifest(dimension=64, shards=4, caches=caches)
    needs = plan(path, 4_000_000_000)
    assert needs["rowsPerShard"] == 1_000_000_000
    assert 0.99 * (8 << 30) < needs["gpuBytes"] <= 8 << 30
    assert needs["diskBytes"] > 256_000_000_000
    text = run("plan", "-f", path, "--rows", 4_000_000_000).stdout
    assert "holds only 1000 of the 1000000000 rows" in text
    assert "caches.store.size" in text
    tiny = run("plan", "-f", manifest(caches={"ssd": {"size": "1Ki"}}), "--rows", 1)
    assert tiny.returncode == 1
    assert "spec.caches.ssd.size is 1Ki, but the smallest file needs" in tiny.stderr


def test_a_node_refuses_caches_that_its_cgroup_cant_hold(start, manifest):
    path = manifest(caches={"memory": {"size": "2Gi"}})
    limit = "mount -t tmpfs none /sys/fs/cgroup && echo 1073741824 > /sys/fs/cgroup/memory.max"
    node = with_mount(start("-f", path), limit)
    assert node.process.wait(60) == 1
    assert f"({plan(path, 1)['ramBytes']} bytes), but the cgroup's limit is 1024 MiB" in node.log.read_text()
    manifest(caches={"memory": {"size": "512Mi"}})
    node.start().wait_until_ready()


@pytest.fixture
def on_filesystem(start, manifest, tmp_path):
    """A node whose SSD cache is on a filesystem of its own, and the way to that from here."""

    def on_filesystem(mount, size="1Mi"):
        folder = tmp_path / "fast disk"
        folder.mkdir()
        caches = {"memory": {"rows": 10}, "ssd": {"size": size, "directory": str(folder)}}
        node = with_mount(start("-f", manifest(caches=caches)), mount, folder).wait_until_ready()
        return node.connect(), Path(f"/proc/{node.process.pid}/root{folder}")

    return on_filesystem


def test_a_filesystem_without_direct_io_still_serves(on_filesystem):
    table, _ = on_filesystem('mount -t ramfs none "$1"')
    store_and_check(table)
    assert table.status()["caches"]["ssd"]["hits"] > 5900
    assert paths(table)["ssd"].startswith("through the page cache, since direct IO is refused")


def test_a_cache_disk_that_is_full_at_the_start_fails_no_write(on_filesystem):
    table, _ = on_filesystem('mount -t tmpfs -o size=2m none "$1" && head -c 1500000 /dev/zero > "$1/other"')
    store_and_check(table)
    assert paths(table)["ssd"].startswith("off, since the file needs")


def test_a_cache_disk_that_fills_later_fails_no_write(on_filesystem):
    table, folder = on_filesystem('mount -t tmpfs -o size=2m none "$1"')
    store_and_check(table)
    os.truncate(folder / "t/shard-0.cache", 0)
    (folder / "other").write_bytes(bytes(2 << 20))
    for round_number in range(8):
        store_and_check(table, ROWS + round_number)
    assert table.status()["caches"]["ssd"]["errors"] > 0
    (folder / "other").unlink()

    def is_serving_again():
        before = table.status()["caches"]["ssd"]["hits"]
        store_and_check(table)
        return table.status()["caches"]["ssd"]["hits"] - before > 5900

    eventually(is_serving_again)


@pytest.fixture
def without_cufile(tmp_path):
    (tmp_path / "driver").mkdir()
    (tmp_path / "driver/libcuda.so").symlink_to(Path(EMULATOR["LD_LIBRARY_PATH"]) / "libcuda.so")
    return {"LD_LIBRARY_PATH": str(tmp_path / "driver")}


@pytest.mark.parametrize(
    ("fault", "why"),
    [("absent", "loading cuFile"), ("unregistered", "registering the file"), ("failing", "transfer failed")],
)
def test_direct_storage_falls_back_unless_it_is_required(start, manifest, without_cufile, fault, why):
    def table_with(direct_storage):
        gpu = {"rows": 1000, "directStorage": direct_storage}
        return manifest(caches={"gpu": gpu, "memory": {"rows": 10}, "ssd": {"rows": 10}})

    variables = without_cufile if fault == "absent" else EMULATOR | {"EMULATED_CUFILE": fault}
    # kubectl turns a bare `off` into false.
    node = start("-f", table_with(False), **variables).wait_until_ready()
    table = node.connect()
    table.put(IDS, ROWS)
    table.lookup(IDS[:800])
    assert paths(table)["directStorage"] == "pinned copies, since it is off"

    table_with("auto")
    node.stop().start().wait_until_ready()
    np.testing.assert_array_equal(table.lookup(IDS[:800]), ROWS[:800])
    assert table.status()["caches"]["gpu"]["misses"] == 0
    assert paths(table)["directStorage"].startswith("pinned copies, since")
    assert why in paths(table)["directStorage"]

    table_with("required")
    assert node.stop().start().process.wait(60) == 1
    assert "directStorage is required" in node.log.read_text()


def test_the_metrics_agree_with_the_status(serve):
    caches = {"gpu": {"rows": 100}, "memory": {"rows": 200}, "ssd": {"rows": 1000}}
    node = serve(EMULATOR, shards=2, caches=caches, checkpoints={"schedule": "0 3 1 1 *"})
    table = node.connect()
    store_and_check(table)
    table.update(IDS[:50], ROWS[:50])
    assert node.post("lookup", {"ids": "none"}).status == 400
    status, reply = table.status(), node.request("GET", "/metrics")
    samples = [
        sample for family in text_string_to_metric_families(reply.body.decode()) for sample in family.samples
    ]

    def total(name, **labels):
        found = [
            s.value for s in samples if s.name == f"embank_{name}" and labels.items() <= s.labels.items()
        ]
        assert found, name
        return sum(found)

    for tier, cache in status["caches"].items():
        assert total("cache_hits_total", tier=tier) == cache["hits"]
        assert total("cache_misses_total", tier=tier) == cache["misses"] > 0
        assert total("cache_dirty_rows", tier=tier) == cache["dirtyRows"]
        assert total("cache_capacity_rows", tier=tier, shard="1") == caches[tier]["rows"]
        assert total("cache_latency_seconds_count", tier=tier) > 0
    assert total("cache_dirty_rows") == 50
    assert total("cache_evictions_total", tier="memory") == status["caches"]["memory"]["evictions"] > 0
    assert (total("rows"), total("write_back_queued_rows"), total("write_back_stalls_total")) == (6000, 0, 0)
    assert (
        total("checkpoints", state="complete") == total("requests_total", route="lookup", status="400") == 1
    )
    assert total("checkpoint_due_timestamp_seconds") > total("last_checkpoint_timestamp_seconds") > 0
