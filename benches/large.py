"""Loads and trains a table many times its node's RAM, and follows the node's resident memory."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import embank
from common import BAG, ZIPF_EXPONENT, free_port, report, report_header, running, write_manifest

DIMENSION, BATCH, LOAD_BATCH = 64, 1 << 14, 1 << 16
OFFSETS = np.arange(0, BATCH, BAG)
LEARNING_RATE = 2**-4
SPEC = {
    "dimension": DIMENSION,
    "optimizer": {"learningRate": LEARNING_RATE},
    "caches": {"memory": {"size": "1Gi"}, "ssd": {"size": "8Gi"}, "store": {"size": "128Mi"}},
}

Array = NDArray[Any]


def ids_of(numbers: Array) -> Array:
    """Scatters row numbers over the int64 range."""
    return (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def zipf_numbers(random: np.random.Generator, rows: int) -> Array:
    power = 1 - ZIPF_EXPONENT
    low, high = 0.5**power, (rows + 0.5) ** power
    ranks = np.rint((low + random.random(BATCH) * (high - low)) ** (1 / power))
    return np.asarray(ranks.clip(1, rows) - 1, dtype=np.int64)


class Watch:
    """Reports the rate of ids, and the node's memory, for each stretch of a phase."""

    def __init__(self, node: subprocess.Popen[bytes], table: embank.Table) -> None:
        self.node, self.table = node, table
        self.since = time.perf_counter()

    def note(self, phase: str, ids: int) -> None:
        lines = Path(f"/proc/{self.node.pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        resident = (int(status[field].split()[0]) >> 10 for field in ("VmRSS", "VmHWM"))
        report(phase, f"{ids / (time.perf_counter() - self.since) / 1e6:.2f}", len(self.table), *resident)
        self.since = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embank", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=10 << 22)
    parser.add_argument("--seconds", type=float, default=300, help="how long to train")
    arguments = parser.parse_args()
    rows, random = arguments.rows // (4 * LOAD_BATCH) * 4 * LOAD_BATCH, np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="embank-bench-") as folder:
        manifest, port = write_manifest(Path(folder), **SPEC), free_port()
        plan = subprocess.check_output([arguments.embank, "plan", "-f", manifest, f"--rows={rows}", "--json"])
        print(f"The plan has {json.loads(plan)['tables'][0]['ramBytes'] >> 20} MiB of RAM.\n")
        report_header("Phase", "M ids/s", "Rows", "Resident MiB", "Peak MiB")
        serve = ("serve", "-f", manifest, "--data-dir", folder, "--listen", f"127.0.0.1:{port}")
        with running(arguments.embank, *serve) as node:
            table = embank.connect(f"http://127.0.0.1:{port}", "bench")
            watch = Watch(node, table)
            for quarter in np.arange(rows).reshape(4, -1, LOAD_BATCH):
                for numbers in quarter:
                    table.put(
                        ids_of(numbers), np.repeat((numbers % 64).astype(np.float32)[:, None], DIMENSION, 1)
                    )
                watch.note("load", quarter.size)

            # Every gradient is one, so a row tells exactly how often it was in a batch.
            uses, gradients = np.zeros(rows, np.int32), np.ones((len(OFFSETS), DIMENSION), np.float32)
            for _ in range(6):
                end, steps = time.perf_counter() + arguments.seconds / 6, 0
                while time.perf_counter() < end:
                    numbers = zipf_numbers(random, rows)
                    table.lookup(ids_of(numbers), OFFSETS)
                    table.update(ids_of(numbers), gradients, OFFSETS)
                    np.add.at(uses, numbers, 1)
                    steps += 1
                watch.note("train", steps * BATCH)
            sample = np.concatenate([zipf_numbers(random, rows), random.integers(rows, size=BATCH)])
            expected = sample % 64 - LEARNING_RATE * uses[sample]
            np.testing.assert_array_equal(
                table.lookup(ids_of(sample)), np.repeat(expected[:, None], DIMENSION, 1)
            )


if __name__ == "__main__":
    main()
