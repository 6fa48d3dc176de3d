"""A disk that is full, and one that loses its power."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from disks import VolatileDisk, fill, small_disk
from servers import Server, eventually, free_ports
from training import ADAGRAD, IDS, Counter, assert_rows, step

import embank


@pytest.fixture
def serve_on(manifest, tmp_path):
    with ExitStack() as stack:

        def serve_on(folder, variables=None, **spec):
            arguments = ("-f", manifest(**spec), "--data-dir", folder)
            server = Server(*free_ports(1), arguments, variables or {}, tmp_path / "log")
            stack.callback(server.kill)
            return server.wait_until_ready()

        yield serve_on


@pytest.mark.parametrize("durability", ["journal", "checkpoint"])
def test_a_full_disk_refuses_writes_serves_reads_and_recovers(serve_on, tmp_path, durability):
    def batch(number):
        return np.arange(1000) + 1000 * number, np.full((1000, 256), number + 1, np.float32)

    def assert_all_kept(table):
        for number in range(written):
            np.testing.assert_array_equal(table.lookup(batch(number)[0]), batch(number)[1])

    with small_disk(tmp_path / "disk", 512) as disk:
        node = serve_on(disk, dimension=256, durability=durability, caches={"memory": {"rows": 1000}})
        table, written = node.connect(patience=0), 20
        for number in range(written):
            table.put(*batch(number))
        doomed = table.checkpoint(name="doomed")
        filler = fill(disk)
        with suppress(embank.Unavailable):
            while written < 200:
                table.put(*batch(written))
                written += 1
        with pytest.raises(embank.Unavailable, match="No space left"):
            table.put(*batch(written))
        assert_all_kept(table)
        fill(disk)
        table.delete_checkpoint(doomed.id)
        assert not list(disk.glob("t/shard-0/checkpoints/*"))

        if durability == "journal":
            for _ in range(3):
                node.kill()
                fill(disk)
                assert_all_kept(node.start().wait_until_ready().connect())
            fill(disk)
        filler.unlink()
        table = node.connect()
        table.put(*batch(written))
        written += 1
        assert table.checkpoint().rows == 1000 * written
        assert_all_kept(node.kill().start().connect())
        node.kill()


def test_a_disk_that_fills_during_a_checkpoint_recovers(serve_on, fail_point, tmp_path):
    with small_disk(tmp_path / "disk", 128) as disk:
        node = serve_on(disk, fail_point.variables, **ADAGRAD)
        table, skip = node.connect(), 0
        while True:
            expected = step(table, skip)
            fail_point.arm("pause", "/shard-0/", skip)
            with ThreadPoolExecutor() as pool:
                asking = pool.submit(node.post, "checkpoints?wait=true")
                eventually(lambda asking=asking: fail_point.reached() or asking.done())
                filler = fill(disk)
                stopped_at = fail_point.disarm()
                # Long enough for the next steps to meet the full disk.
                time.sleep(0.05)
                assert_rows(table, expected)
                filler.unlink()
            if stopped_at is None:
                break
            skip += 3
        assert skip > 20
        assert node.post(f"checkpoints/{table.checkpoint().id}/restore").status == 200
        assert_rows(node.kill().start().connect(), expected)
        node.kill()


def test_a_loss_of_power_loses_no_acknowledged_write(serve_on, tmp_path):
    disk, chance = VolatileDisk(tmp_path / "disk", 2048), random.Random(0)
    finished, node, writers = threading.Event(), None, []
    spec = Counter.SPEC | {
        "shards": 2,
        "checkpoints": {"objectStore": {"url": (disk.path / "bucket").as_uri()}},
    }
    with ThreadPoolExecutor() as pool:
        try:
            for _ in range(int(os.environ.get("EMBANK_POWER_CUTS", 8))):
                with disk.powered() as path:
                    unsynced = path / "unsynced"
                    assert not unsynced.exists() or not unsynced.read_bytes()
                    node = node.start().wait_until_ready() if node else serve_on(path / "data", **spec)
                    if not writers:
                        counters = [Counter(node.connect(), column) for column in range(3)]
                        writers = [pool.submit(counter.count_until, finished) for counter in counters]
                    table = node.connect()
                    for checkpoint in table.checkpoints():
                        if checkpoint.state == "complete":
                            assert node.post(f"checkpoints/{checkpoint.id}/verify").status == 200
                    Counter.wait_for_progress(counters, writers)
                    saved = table.checkpoint(wait=chance.random() < 0.3)
                    time.sleep(chance.random() * 0.2)
                    unsynced.write_bytes(b"lost")
                    # Otherwise the process would see the dead disk's errors, and answer with them.
                    node.process.send_signal(signal.SIGSTOP)
                    os.waitpid(node.process.pid, os.WUNTRACED)
                    disk.cut_power()
                    node.kill()
        finally:
            finished.set()
            if node:
                with disk.powered():
                    table = node.start().wait_until_ready().connect()
                    try:
                        for writer in writers:
                            writer.result()
                        Counter.assert_exact(counters, table)
                        assert saved.state != "complete" or saved.id in [it.id for it in table.checkpoints()]
                    finally:
                        node.kill()


def test_a_loss_of_power_undoes_no_checkpoint_restore_or_clean_stop(serve_on, tmp_path):
    disk, node = VolatileDisk(tmp_path / "disk", 256), None

    def checkpoint(table):
        rows = step(table, 0)
        table.checkpoint(name="first")
        step(table, 1)
        return rows

    def stop(table):
        rows = step(table, 2)
        node.stop()
        return rows

    def restore(table):
        table.restore("first")
        return table.lookup(IDS)

    expected = None
    for event in (checkpoint, stop, restore, None):
        with disk.powered() as path:
            node = node.start() if node else serve_on(path, shards=2, durability="checkpoint", **ADAGRAD)
            try:
                table = node.wait_until_ready().connect()
                if expected is not None:
                    assert_rows(table, expected)
                expected = event and event(table)
            finally:
                node.kill()
            disk.cut_power()
