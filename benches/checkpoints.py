"""What checkpoints and recovery cost. docs/checkpoints.md describes the method."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import embank
from common import BAG, DISTRIBUTIONS, free_port, report, report_header, running, verdict, write_manifest
from cpu import ALL_ROWS, BATCH, DIMENSION, OFFSETS, ROWS, Workload

TRAINING = {"dimension": DIMENSION, "optimizer": {"type": "rowwiseAdagrad"}, "caches": ALL_ROWS}
DIRTY_ROWS, ROUNDS = 1 << 20, 3
# The engine starts none for this many seconds after a cut.
COMPACTION_DELAY = 2


class Trainer:
    """Takes the steps of C3, and remembers the longest calls."""

    def __init__(self, load: Workload, name: str, table: embank.Table) -> None:
        self.table, self.ids, self.numbers = table, load.streams[name], load.numbers[name]
        self.windows = load.windows()
        self.gradients = load.random.normal(size=(BATCH // BAG, DIMENSION)).astype(np.float32)
        self.longest_lookup = self.longest_update = 0.0

    def step(self) -> slice:
        window, start = next(self.windows), time.perf_counter()
        self.table.lookup(self.ids[window], OFFSETS)
        middle = time.perf_counter()
        self.table.update(self.ids[window], self.gradients, OFFSETS)
        self.longest_lookup = max(self.longest_lookup, middle - start)
        self.longest_update = max(self.longest_update, time.perf_counter() - middle)
        return window

    def make_dirty(self) -> None:
        dirty = np.zeros(ROWS, dtype=bool)
        while np.count_nonzero(dirty) < DIRTY_ROWS:
            for _ in range(4):
                dirty[self.numbers[self.step()]] = True

    def run_until(self, is_over: Callable[[], bool]) -> tuple[int, float]:
        """Gives the steps and the seconds."""
        steps, start = 0, time.perf_counter()
        while not is_over():
            self.step()
            steps += 1
        return steps, time.perf_counter() - start


def seconds_from_now(seconds: float) -> Callable[[], bool]:
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end


def settle(table: embank.Table) -> None:
    """Writes every dirty row, and waits out the compaction that follows."""
    table.checkpoint()
    time.sleep(COMPACTION_DELAY)
    while True:
        before = time.process_time()
        time.sleep(0.5)
        if time.process_time() - before < 0.02:
            return


def during_checkpoints(load: Workload, name: str, table: embank.Table, case: str) -> None:
    """Runs with and without a checkpoint take turns, since the machine's own speed drifts."""
    trainer, totals, longest = Trainer(load, name, table), np.zeros((2, 2)), np.zeros(2)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(ROUNDS):
            settle(table)
            trainer.make_dirty()
            trainer.longest_lookup = trainer.longest_update = 0
            saving = pool.submit(table.checkpoint)
            steps, seconds = trainer.run_until(saving.done)
            assert saving.result().rows == ROWS
            longest = np.maximum(longest, (trainer.longest_update, trainer.longest_lookup))
            settle(table)
            trainer.make_dirty()
            totals += (steps, seconds), trainer.run_until(seconds_from_now(seconds))
    with_one, with_none = totals[:, 0] / totals[:, 1]
    share, (update, lookup) = float(with_one / with_none), longest.tolist()
    figures = f"{share:.0%} of {with_none * BATCH / 1e6:.1f} M ids/s for {totals[0, 1] / ROUNDS:.1f} s"
    held = f"longest update {update * 1e3:.0f} ms, lookup {lookup * 1e3:.0f} ms"
    met = verdict(share >= 0.7 and update < 0.5, share >= 0.9 and update < 0.05)
    report("C9", f"{case}, {name}", f"{figures}; {held}", "70%, 500 ms", "90%, 50 ms", met)


def training_during_checkpoints(load: Workload, folder: Path, _: argparse.Namespace) -> None:
    bucket = {"objectStore": {"url": (folder / "bucket").as_uri()}}
    for case, spec in (
        ("journal", {}),
        ("journal and bucket", {"checkpoints": bucket}),
        ("no journal", {"durability": "checkpoint"}),
    ):
        manifest = write_manifest(folder, **TRAINING, **spec)
        with tempfile.TemporaryDirectory(dir=folder) as data, embank.open(manifest, data, threads=2) as table:
            load.load(table)
            for name in DISTRIBUTIONS:
                during_checkpoints(load, name, table, case)


def recovery(load: Workload, folder: Path, arguments: argparse.Namespace) -> None:
    """The kill comes when the journal is longest: as a trim begins, or else half a minute in."""
    address = f"127.0.0.1:{free_port()}"
    serve = (
        arguments.programs / "embank",
        "serve",
        "-f",
        write_manifest(folder, **TRAINING),
        "--listen",
        address,
    )
    sample = load.ids[:: ROWS // 4096]

    def measure(name: str, data: Path) -> None:
        def logs() -> list[Path]:
            return list(data.glob("bench/shard-0/journal/*.log"))

        with running(*serve, "--data-dir", data):
            table = embank.connect(f"http://{address}", "bench")
            load.load(table)
            is_late = seconds_from_now(30)
            Trainer(load, name, table).run_until(lambda: is_late() or len(logs()) > 1)
            expected = table.lookup(sample)
        journal, start = sum(log.stat().st_size for log in logs()), time.perf_counter()
        with running(*serve, "--data-dir", data) as node:
            while not is_serving(f"http://{address}"):
                assert node.poll() is None
                time.sleep(0.02)
            seconds = time.perf_counter() - start
            np.testing.assert_array_equal(table.lookup(sample), expected)
        figures = f"{seconds:.1f} s, with {journal >> 20} MiB of journal"
        report(
            "C10",
            f"ready after kill -9, {name}",
            figures,
            "15 s",
            "3 s",
            verdict(seconds <= 15, seconds <= 3),
        )

    for name in DISTRIBUTIONS:
        with tempfile.TemporaryDirectory(dir=folder) as data:
            measure(name, Path(data))


def is_serving(url: str) -> bool:
    try:
        embank.connect(url, "bench", patience=0).close()
    except embank.Unavailable:
        return False
    return True


@contextmanager
def minio(program: Path, folder: Path) -> Iterator[dict[str, Any]]:
    address = f"127.0.0.1:{free_port()}"
    (folder / "models").mkdir(parents=True)
    for name in ("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        os.environ[name] = "dummy-key"
    os.environ |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with running(program, "server", "--address", address, folder):
        yield {"url": "s3://models/bench", "endpoint": f"http://{address}", "allowHttp": True}


def transfers_with(load: Workload, folder: Path, place: str, store: dict[str, Any]) -> None:
    def timed(work: str, size: int | None, start: float) -> None:
        rate = (size or 0) / (time.perf_counter() - start) / 2**20
        report("", f"{work}, {place}", f"{rate:.0f} MiB/s", "", "", "")

    def open_table(data: str, **spec: Any) -> embank.Table:
        return embank.open(write_manifest(folder, dimension=DIMENSION, **spec), folder / data)

    with open_table("source") as table:
        load.load(table)
        # Until RocksDB has stopped compacting.
        sizes = [None, table.checkpoint().bytes]
        while sizes[-1] != sizes[-2]:
            time.sleep(5)
            sizes.append(table.checkpoint().bytes)
    with open_table("source", checkpoints={"objectStore": store}) as table:
        start, first = time.perf_counter(), table.checkpoint()
        timed("upload", first.uploaded_bytes, start)
        changed = load.random.choice(ROWS, ROWS // 100, replace=False)
        table.put(load.ids[changed], -load.rows[changed])
        share = (table.checkpoint().uploaded_bytes or 0) / (first.uploaded_bytes or 0)
        met = verdict(share < 0.1, False)
        report(
            "", f"upload after changing 1% of the rows, {place}", f"{share:.1%} of the first", "10%", "", met
        )
        start = time.perf_counter()
        table.restore(first.id)
        timed("restore in place from local files", first.bytes, start)
        np.testing.assert_array_equal(table.lookup(load.ids[changed]), load.rows[changed])
    for shards in (1, 3):
        start, source = time.perf_counter(), {"objectStore": store, "table": "bench", "checkpoint": first.id}
        with open_table(f"copy-{shards}", shards=shards, restoreFrom=source) as table:
            timed(f"restore of 1 shard onto {shards}", first.bytes, start)
            np.testing.assert_array_equal(table.lookup(load.ids[changed]), load.rows[changed])


def transfers(load: Workload, folder: Path, arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as own:
        transfers_with(load, Path(own), "folder", {"url": Path(own, "bucket").as_uri()})
    if arguments.minio:
        with minio(arguments.minio, folder / "minio") as store:
            transfers_with(load, folder, "MinIO", store)


def main() -> None:
    benchmarks = {"C9": training_during_checkpoints, "C10": recovery, "transfers": transfers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of embank")
    parser.add_argument("--minio", type=Path, help="MinIO's server, to measure transfers to S3 too")
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(benchmarks)}; all by default")
    arguments = parser.parse_args()
    load = Workload()
    report_header("", "Work", "Result", "Must", "Goal", "")
    for target in arguments.targets or benchmarks:
        # Not in /tmp, which is often in RAM and would make the journal free.
        with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="embank-bench-") as folder:
            benchmarks[target](load, Path(folder), arguments)


if __name__ == "__main__":
    main()
