"""Embank beside its peers on the CPU, in one run. docs/performance.md describes the method."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import redis
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from numpy.typing import NDArray

import embank
from common import (
    BAG,
    DISTRIBUTIONS,
    ZIPF_EXPONENT,
    free_port,
    report,
    report_header,
    running,
    verdict,
    write_manifest,
)

ROWS, DIMENSION, BATCH = 1 << 22, 64, 1 << 14
STREAM = 1 << 26
OFFSETS = np.arange(0, BATCH, BAG)
ALL_ROWS = {"memory": {"rows": ROWS}}
LEARNING_RATE, EPS = 0.01, 1e-10

Array = NDArray[Any]


class Workload:
    """Scattered ids, their rows, and for each distribution a long stream of row numbers to ask for."""

    def __init__(self) -> None:
        self.random = random = np.random.default_rng(0)
        self.ids = random.integers(-(2**63), 2**63 - 1, size=ROWS)
        assert len(np.unique(self.ids)) == ROWS
        self.rows = random.random((ROWS, DIMENSION), dtype=np.float32)
        weights = np.arange(1, ROWS + 1) ** -ZIPF_EXPONENT
        # Popular rows are scattered through the table, not at its start.
        zipf = np.repeat(random.permutation(ROWS), random.multinomial(STREAM, weights / weights.sum()))
        random.shuffle(zipf)
        self.numbers = {"uniform": random.integers(ROWS, size=STREAM), "zipf": zipf}
        self.streams = {name: self.ids[numbers] for name, numbers in self.numbers.items()}

    def windows(self) -> Iterator[slice]:
        """Batches of a stream. Each pass over it is shifted, so no batch comes twice."""
        for shift in self.random.permutation(BATCH):
            yield from (slice(start, start + BATCH) for start in range(shift, STREAM - BATCH, BATCH))

    def load(self, table: embank.Table) -> None:
        for start in range(0, ROWS, 1 << 16):
            table.put(self.ids[start : start + (1 << 16)], self.rows[start : start + (1 << 16)])
        # No write-back of the load is left to run during the timing.
        table.checkpoint()


def compare(target: str, work: str, peer: str, rates: list[float], must: float, goal: float) -> None:
    ratio = rates[0] / rates[1]
    figures = (
        f"{rates[0] / 1e6:.3g}",
        f"{peer}: {rates[1] / 1e6:.3g}",
        f"{ratio:.2f}x",
        f"{must}x",
        f"{goal}x",
    )
    report(target, work, *figures, verdict(ratio >= must, ratio >= goal))


def take_turns(
    load: Workload, sides: list[tuple[Callable[[slice], Array], int]], expected: Callable[[slice], Array]
) -> list[float]:
    """Rates in ids a second. Each side runs its number of batches a round, and the last is checked."""
    windows, rounds = load.windows(), 8
    spent = [0.0] * len(sides)
    for round_number in range(rounds + 1):
        for side, (lookup, batches) in enumerate(sides):
            start = time.perf_counter()
            for _ in range(batches):
                window = next(windows)
                result = lookup(window)
            spent[side] += time.perf_counter() - start if round_number > 0 else 0
            np.testing.assert_allclose(result, expected(window), rtol=1e-5)
    return [rounds * batches * BATCH / seconds for (_, batches), seconds in zip(sides, spent, strict=True)]


def beside_rocksdb(load: Workload, job: str, folder: Path, programs: Path) -> dict[str, list[float]]:
    """For each distribution, the rate of each manifest in the folder, then RocksDB's."""
    load.ids.tofile(folder / "ids")
    for name in DISTRIBUTIONS:
        load.streams[name][: 2048 * BATCH].tofile(folder / name)
    command = [str(programs / "embank-bench"), job, str(folder), str(BATCH), *DISTRIBUTIONS]
    rates: dict[str, list[float]] = json.loads(subprocess.check_output(command))
    return rates


def engine_lookups(load: Workload, folder: Path, programs: Path) -> None:
    write_manifest(folder, dimension=DIMENSION, durability="checkpoint", caches=ALL_ROWS)
    for name, rates in beside_rocksdb(load, "memory", folder, programs).items():
        compare("C1", f"lookup, {name}", "RocksDB", rates, 30, 55)


def disk_lookups(load: Workload, folder: Path, programs: Path) -> None:
    tables = {
        "no SSD tier": {"memory": {"size": "114Mi"}, "store": {"size": "14Mi", "directIo": True}},
        "SSD tier": {
            "memory": {"size": "88Mi"},
            "ssd": {"rows": ROWS},
            "store": {"size": "4Mi", "directIo": True},
        },
    }
    for number, caches in enumerate(tables.values()):
        manifest = write_manifest(folder, dimension=DIMENSION, durability="checkpoint", caches=caches)
        plan = subprocess.check_output([programs / "embank", "plan", "-f", manifest, "--rows=1", "--json"])
        parts = {part["name"]: part["bytes"] for part in json.loads(plan)["tables"][0]["parts"]}
        assert parts["memory cache"] + parts["RocksDB"] + parts.get("SSD index and buffers", 0) <= 128 << 20
        manifest.rename(folder / f"{number}.yaml")
    for name, (*ours, peer) in beside_rocksdb(load, "disk", folder, programs).items():
        must, goal = (1, 2) if name == "uniform" else (3, 6)
        for tiers, rate in zip(tables, ours, strict=True):
            compare("C5", f"lookup from disk, {tiers}, {name}", "RocksDB", [rate, peer], must, goal)


class Dense:
    """FBGEMM's table-batched embedding. It is given row numbers, since it has no index of ids."""

    def __init__(self, load: Workload) -> None:
        self.module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(ROWS, DIMENSION, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
            optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPS,
        )
        self.weights = self.module.split_embedding_weights()[0]
        self.weights.copy_(torch.from_numpy(load.rows))
        self.offsets = torch.arange(0, BATCH + 1, BAG)

    def lookup(self, numbers: Array) -> Any:
        return self.module(torch.from_numpy(numbers), self.offsets)


def pooled_lookups(load: Workload, folder: Path, _: Path) -> None:
    torch.set_num_threads(1)
    dense = Dense(load)
    manifest = write_manifest(folder, dimension=DIMENSION, durability="checkpoint", caches=ALL_ROWS)

    def measure(table: embank.Table, ids: Array, numbers: Array) -> list[float]:
        return take_turns(
            load,
            [(lambda at: table.lookup(ids[at], OFFSETS), 200), (lambda at: dense.lookup(numbers[at]), 200)],
            lambda at: load.rows[numbers[at]].reshape(-1, BAG, DIMENSION).sum(axis=1),
        )

    with embank.open(manifest, folder / "data", threads=1) as table, torch.no_grad():
        load.load(table)
        for name, goal in zip(DISTRIBUTIONS, (1, 1.3), strict=True):
            rates = measure(table, load.streams[name], load.numbers[name])
            compare("C2", f"pooled lookup, {name}", "FBGEMM", rates, 0.6, goal)


class Training:
    """Runs steps for a time, then replays them in NumPy for some rows, rare and popular."""

    def __init__(self, load: Workload, name: str, seconds: float) -> None:
        self.load, self.name, self.seconds = load, name, seconds
        self.gradients = load.random.normal(size=(16, BATCH // BAG, DIMENSION)).astype(np.float32)
        self.sample = np.unique(load.numbers[name][:24])
        self.positions = np.flatnonzero(np.isin(load.numbers[name], self.sample))

    def rate(self, step: Callable[[slice, Array], None], read: Callable[[Array], Array]) -> float:
        done: list[slice] = []
        start = time.perf_counter()
        for window in self.load.windows():
            step(window, self.gradients[len(done) % len(self.gradients)])
            done.append(window)
            if (spent := time.perf_counter() - start) >= self.seconds:
                break
        np.testing.assert_allclose(read(self.sample), self.replay(done), atol=2e-3)
        return len(done) * BATCH / spent

    def replay(self, windows: list[slice]) -> Array:
        rows, squares = self.load.rows[self.sample].astype(np.float64), np.zeros((len(self.sample), 1))
        bags = BATCH // BAG
        for number, window in enumerate(windows):
            found = self.positions[slice(*np.searchsorted(self.positions, [window.start, window.stop]))]
            row = np.searchsorted(self.sample, self.load.numbers[self.name][found])
            uses = np.bincount(row * bags + (found - window.start) // BAG, minlength=len(rows) * bags)
            gradient = (
                uses.reshape(-1, bags).astype(np.float32) @ self.gradients[number % len(self.gradients)]
            )
            squares += np.square(gradient).mean(axis=1, keepdims=True)
            rows -= LEARNING_RATE * gradient / (np.sqrt(squares) + EPS)
        return rows

    def of_fbgemm(self) -> float:
        dense, numbers = Dense(self.load), self.load.numbers[self.name]
        return self.rate(
            lambda at, gradients: dense.lookup(numbers[at]).backward(torch.from_numpy(gradients)),
            lambda sample: dense.weights[sample].numpy(),
        )

    def of_embank(self, folder: Path, durability: str) -> float:
        optimizer = {"type": "rowwiseAdagrad", "learningRate": LEARNING_RATE, "eps": EPS}
        manifest = write_manifest(
            folder, dimension=DIMENSION, optimizer=optimizer, durability=durability, caches=ALL_ROWS
        )
        ids = self.load.streams[self.name]
        with tempfile.TemporaryDirectory(dir=folder) as data, embank.open(manifest, data, threads=2) as table:

            def step(window: slice, gradients: Array) -> None:
                table.lookup(ids[window], OFFSETS)
                table.update(ids[window], gradients, OFFSETS)

            self.load.load(table)
            return self.rate(step, lambda sample: table.lookup(self.load.ids[sample]))


def training(load: Workload, folder: Path, seconds: float) -> None:
    torch.set_num_threads(2)
    for name in DISTRIBUTIONS:
        run = Training(load, name, seconds)
        peer = run.of_fbgemm()
        for durability, must in (("checkpoint", 2), ("journal", 1)):
            rates = [run.of_embank(folder, durability), peer]
            compare("C3", f"training, {durability}, {name}", "FBGEMM", rates, must, 2 * must)


def resident_bytes_per_row(process: subprocess.Popen[bytes]) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) * 1024 / ROWS


def as_keys(ids: Array) -> list[bytes]:
    keys: list[bytes] = ids.view("V8").tolist()
    return keys


def small_lookups(load: Workload, name: str, sides: list[Callable[[Array], Array]]) -> list[float]:
    """Each side's 99th percentile, in seconds. They take turns of 100 lookups, and the last is checked."""
    spent, windows = np.zeros((200, len(sides), 100)), (slice(at, at + 100) for at in range(0, STREAM, 100))
    for turn, side, number in np.ndindex(spent.shape):
        ids, start = load.streams[name][window := next(windows)], time.perf_counter()
        rows = sides[side](ids)
        spent[turn, side, number] = time.perf_counter() - start
        assert number < 99 or np.array_equal(rows, load.rows[load.numbers[name][window]])
    return [float(seconds) for seconds in np.quantile(spent, 0.99, axis=(0, 2))]


def served_lookups(load: Workload, folder: Path, programs: Path) -> None:
    manifest = write_manifest(folder, dimension=DIMENSION, caches=ALL_ROWS)
    port, redis_port = free_port(), free_port()
    serve = (
        "serve",
        "-f",
        str(manifest),
        "--data-dir",
        str(folder),
        "--listen",
        f"127.0.0.1:{port}",
        "--threads",
        "1",
    )
    redis_options = ("--bind", "127.0.0.1", "--port", str(redis_port), "--save", "", "--dir", str(folder))
    with running("redis-server", *redis_options) as peer, running(programs / "embank", *serve) as node:
        table = embank.connect(f"http://127.0.0.1:{port}", "bench")
        load.load(table)
        assert redis.utils.HIREDIS_AVAILABLE
        store = redis.Redis("127.0.0.1", redis_port)
        for part in (slice(start, start + BATCH) for start in range(0, ROWS, BATCH)):
            values = load.rows[part].view(f"V{4 * DIMENSION}").ravel().tolist()
            store.mset(dict(zip(as_keys(load.ids[part]), values, strict=True)))

        def from_redis(ids: Array) -> Array:
            distinct, index = np.unique(ids, return_inverse=True)
            rows = np.frombuffer(b"".join(store.mget(as_keys(distinct))), dtype=np.float32)
            return rows.reshape(-1, DIMENSION)[index]

        def measure(ids: Array, numbers: Array) -> list[float]:
            sides = [(lambda at: table.lookup(ids[at]), 100), (lambda at: from_redis(ids[at]), 8)]
            return take_turns(load, sides, lambda at: load.rows[numbers[at]])

        for name in DISTRIBUTIONS:
            compare(
                "C4",
                f"served lookup, {name}",
                "Redis",
                measure(load.streams[name], load.numbers[name]),
                10,
                25,
            )
        for name in DISTRIBUTIONS:
            mine, peers = small_lookups(load, name, [table.lookup, from_redis])
            figures = (
                f"{mine * 1e6:.0f} µs",
                f"Redis: {peers * 1e6:.0f} µs",
                f"{peers / mine:.2f}x",
                "1x",
                "2x",
            )
            report("C8", f"p99 of 100 ids, {name}", *figures, verdict(mine <= peers, 2 * mine <= peers))
        assert table.status()["caches"]["memory"]["rows"] == store.dbsize() == ROWS
        ours, theirs = resident_bytes_per_row(node), resident_bytes_per_row(peer)
        figures = (f"{ours:.0f} B", f"Redis: {theirs:.0f} B", f"{theirs / ours:.2f}x", "304 B", "285 B")
        report("C7", "RAM per 256-byte row", *figures, verdict(ours <= 304, ours <= 285))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of embank and embank-bench")
    parser.add_argument("--seconds", type=float, default=60, help="how long each side trains in C3")
    parser.add_argument(
        "targets", nargs="*", help="any of C1 to C5, of which C4 includes C7 and C8; all by default"
    )
    arguments = parser.parse_args()
    benchmarks: dict[str, Callable[[Workload, Path, Path], None]] = {
        "C1": engine_lookups,
        "C2": pooled_lookups,
        "C3": lambda load, folder, _: training(load, folder, arguments.seconds),
        "C4": served_lookups,
        "C5": disk_lookups,
    }
    load = Workload()
    report_header("", "Work", "Embank, M ids/s", "Peer, M ids/s", "Ratio", "Must", "Goal", "")
    for target in arguments.targets or benchmarks:
        # Not in /tmp, which is often in RAM and would make the journal free.
        with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="embank-bench-") as folder:
            benchmarks[target](load, Path(folder), arguments.programs)


if __name__ == "__main__":
    main()
