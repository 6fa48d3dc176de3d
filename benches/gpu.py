"""The GPU tier beside PyTorch's dense tables, in one run. docs/gpu.md describes the method."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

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

ROWS, BATCH = 1 << 25, 1 << 20
LEARNING_RATE = 0.01
#: Microseconds on an H100 for dimension 64 and batches of BATCH ids, as (must, goal).
TARGETS = {
    ("G1", "uniform"): (170, 122),
    ("G1", "zipf"): (75, 52),
    ("G2", "uniform"): (270, 215),
    ("G2", "zipf"): (190, 150),
    ("G3", "zipf"): (2100, 850),
    ("G4", "uniform"): (750, 450),
    ("G4", "zipf"): (750, 450),
}

Tensor = Any


class Workload:
    def __init__(self, dimension: int) -> None:
        torch.manual_seed(0)
        self.dimension = dimension
        self.ids = torch.randint(-(2**63), 2**63 - 1, (ROWS,), device="cuda")
        self.dense = torch.rand(ROWS, dimension, device="cuda")
        weights = torch.arange(1, ROWS + 1, dtype=torch.float64, device="cuda") ** -ZIPF_EXPONENT
        self.cumulative = weights.cumsum(0) / weights.sum()
        self.by_popularity = torch.randperm(ROWS, device="cuda")
        self.ballast = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")

    def draw(self, distribution: str, batch: int) -> Tensor:
        if distribution == "uniform":
            return torch.randint(ROWS, (batch,), device="cuda")
        ranks = torch.searchsorted(self.cumulative, torch.rand(batch, dtype=torch.float64, device="cuda"))
        return self.by_popularity[ranks.clamp(max=ROWS - 1)]

    def table(self, folder: Path, gpu_cache: dict[str, Any]) -> embank.Table:
        """A table with the dense rows, and room for all of them in host memory."""
        folder = Path(tempfile.mkdtemp(dir=folder))
        spec = {"optimizer": {"learningRate": LEARNING_RATE}, "durability": "checkpoint"}
        caches = {"gpu": gpu_cache, "memory": {"rows": ROWS}}
        manifest = write_manifest(folder, dimension=self.dimension, caches=caches, **spec)
        table = embank.open(manifest, folder, threads=8)
        for ids, rows in zip(self.ids.split(BATCH), self.dense.split(BATCH), strict=True):
            table.put(ids, rows)
        return table

    def time(self, call: Callable[[Tensor], Tensor], argument: Tensor, busy: bool) -> tuple[float, Tensor]:
        """Microseconds between CUDA events around the call.

        With `busy`, the GPU is first given other work, as in a training loop. That empties its L2 cache
        and hides the time that Python takes to launch. Otherwise the GPU is idle, and that time counts.
        """
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        for _ in range(4 if busy else 0):
            self.ballast.zero_()
        start.record()
        result = call(argument)
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end), result

    def measure(
        self,
        target: str,
        distribution: str,
        batch: int,
        ours: Callable[[Tensor], Tensor],
        theirs: Callable[[Tensor], Tensor],
    ) -> None:
        times: dict[tuple[str, bool], list[float]] = {}
        for busy in [True, False] * 25:
            numbers = self.draw(distribution, batch)
            our_time, found = self.time(ours, self.ids[numbers], busy)
            their_time, expected = self.time(theirs, numbers, busy)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2 if target == "G4" else 1e-4)
            times.setdefault(("ours", busy), []).append(our_time)
            times.setdefault(("theirs", busy), []).append(their_time)
        median = {key: statistics.median(values[4:]) for key, values in times.items()}
        cells = [f"{median[side, True]:.0f} ({median[side, False]:.0f})" for side in ("ours", "theirs")]
        must, goal = TARGETS[target, distribution]
        limits = [must, goal, verdict(median["ours", True] <= must, median["ours", True] <= goal)]
        is_standard = (self.dimension, batch) == (64, BATCH)
        ratio = f"{median['theirs', True] / median['ours', True]:.2f}x"
        report(
            target, distribution, self.dimension, batch, *cells, ratio, *(limits if is_standard else [""] * 3)
        )


def all_on_gpu(load: Workload, table: embank.Table, batch: int) -> None:
    offsets = torch.arange(0, batch, BAG, device="cuda")
    gradients = torch.randn(len(offsets), load.dimension, device="cuda") / 100
    bag = torch.nn.EmbeddingBag.from_pretrained(load.dense, freeze=False, mode="sum", sparse=True)
    optimizer = torch.optim.SGD(bag.parameters(), lr=LEARNING_RATE)

    def our_step(ids: Tensor) -> Tensor:
        pooled = table.lookup(ids, offsets)
        table.update(ids, gradients, offsets)
        return pooled

    def their_step(numbers: Tensor) -> Tensor:
        pooled = bag(numbers, offsets)
        pooled.backward(gradients)
        optimizer.step()
        optimizer.zero_grad()
        return pooled.detach()

    with torch.no_grad():
        for name in DISTRIBUTIONS:
            load.measure(
                "G1", name, batch, lambda ids: table.lookup(ids, offsets), lambda at: bag(at, offsets)
            )
        for name in DISTRIBUTIONS:
            load.measure("G2", name, batch, table.lookup, lambda at: load.dense.index_select(0, at))
    for name in DISTRIBUTIONS:
        load.measure("G4", name, batch, our_step, their_step)
    # The two sides round their sums differently, and the next lookups are checked closely.
    for ids, rows in zip(load.ids.split(BATCH), load.dense.split(BATCH), strict=True):
        rows.copy_(table.lookup(ids))


def mostly_on_host(load: Workload, table: embank.Table) -> None:
    for _ in range(400):
        table.lookup(load.ids[load.draw("zipf", BATCH)])
    before = table.status()["caches"]["gpu"]
    load.measure("G3", "zipf", BATCH, table.lookup, lambda at: load.dense.index_select(0, at))
    after = table.status()["caches"]["gpu"]
    misses, hits = (after[name] - before[name] for name in ("misses", "hits"))
    print(f"G3 fetched {misses / (misses + hits):.1%} of its ids from the host", file=sys.stderr)


def served(folder: Path, program: Path) -> None:
    """Whether a GPU cache helps a client on loopback, with every row cached either way."""
    rows, random = 1 << 22, np.random.default_rng(0)
    rates: dict[tuple[str, int], list[str]] = {}
    for caches in ({}, {"gpu": {"rows": rows}}):
        data, port = Path(tempfile.mkdtemp(dir=folder)), free_port()
        manifest = write_manifest(data, dimension=64, caches={**caches, "memory": {"rows": rows}})
        with running(program, "serve", "-f", manifest, "--data-dir", data, "--listen", f"127.0.0.1:{port}"):
            table = embank.connect(f"http://127.0.0.1:{port}", "bench")
            for ids in np.split(np.arange(rows), 64):
                table.put(ids, np.ones((len(ids), 64), np.float32))
                table.lookup(ids)
            table.checkpoint()
            for batch in (1 << 14, 1 << 18):
                offsets, still = np.arange(0, batch, BAG), np.zeros((batch // BAG, 64), np.float32)
                for work in ("lookup", "pooled lookup", "pooled update"):
                    times = []
                    for ids in random.integers(rows, size=(21, batch)):
                        start = time.perf_counter()
                        if work == "pooled update":
                            table.update(ids, still, offsets)
                        else:
                            found = table.lookup(ids, None if work == "lookup" else offsets)
                        times.append(time.perf_counter() - start)
                    assert (found == (1 if work == "lookup" else BAG)).all()
                    rates.setdefault((work, batch), []).append(
                        f"{batch / statistics.median(times) / 1e6:.1f}"
                    )
    print()
    report_header("Served over loopback", "Batch", "Without a GPU cache, M ids/s", "With one")
    for key, both in rates.items():
        report(*key, *both)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", type=int, nargs="*", default=[64, 16, 128])
    parser.add_argument("--batches", type=int, nargs="*", default=[BATCH, 65_536, 4096])
    parser.add_argument("--embank", type=Path, help="the embank program, to time a served table too")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU that PyTorch can use.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    times = ("Embank, us (from idle)", "PyTorch, us (from idle)")
    report_header("", "Ids", "Dimension", "Batch", *times, "Ratio", "Must", "Goal", "")
    tables = []
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="embank-bench-") as folder:
        for dimension in arguments.dimensions:
            load = Workload(dimension)
            if dimension == 64:
                tables.append(load.table(Path(folder), {"rows": (2 << 30) // (4 * dimension)}))
                mostly_on_host(load, tables[-1])
            tables.append(load.table(Path(folder), {"rows": ROWS}))
            for ids in load.ids.split(BATCH):
                tables[-1].lookup(ids)
            assert tables[-1].status()["caches"]["gpu"]["rows"] == ROWS
            for batch in arguments.batches:
                all_on_gpu(load, tables[-1], batch)
            del load
            torch.cuda.empty_cache()
        if arguments.embank:
            served(Path(folder), arguments.embank)
    # Closing the tables would spend minutes writing rows that nobody wants.
    os._exit(0)


if __name__ == "__main__":
    main()
