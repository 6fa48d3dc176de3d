"""Bulk import, and training through embank.torch, beside their peers. docs/performance.md has the method."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.numpy import save_file

import embank
import embank.torch
from common import BAG, DISTRIBUTIONS, free_port, report, report_header, running, write_manifest
from cpu import ALL_ROWS, BATCH, DIMENSION, EPS, LEARNING_RATE, ROWS, Array, Training, Workload, compare


def write_parquet(load: Workload, path: Path) -> None:
    values = pa.FixedSizeListArray.from_arrays(load.rows.ravel(), DIMENSION)
    pq.write_table(pa.table({"ids": load.ids, "values": values}), path)


def write_safetensors(load: Workload, path: Path) -> None:
    save_file({"ids": load.ids, "values": load.rows}, path)


def import_rate(load: Workload, file: Path, program: Path) -> float:
    """The whole command, into a new table with default settings. Then the node is killed, and checked."""
    manifest, address = write_manifest(file.parent, dimension=DIMENSION), f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory(dir=file.parent) as data:
        with running(program, "serve", "-f", manifest, "--data-dir", data, "--listen", address):
            embank.connect(f"http://{address}", "bench").close()
            subprocess.run(["sync"], check=True)
            start = time.perf_counter()
            command = [str(program), "import", "bench", str(file), "--url", f"http://{address}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            spent = time.perf_counter() - start
        with embank.open(manifest, data) as table:
            sample = load.random.integers(ROWS, size=BATCH)
            assert len(table) == ROWS
            assert np.array_equal(table.lookup(load.ids[sample]), load.rows[sample])
    return ROWS / spent


def imports(load: Workload, folder: Path, arguments: argparse.Namespace) -> None:
    load.ids.tofile(folder / "ids")
    write_manifest(folder, dimension=DIMENSION)
    peer = float(json.loads(subprocess.check_output([arguments.programs / "embank-bench", "puts", folder])))
    for kind, write in (("safetensors", write_safetensors), ("parquet", write_parquet)):
        write(load, file := folder / f"rows.{kind}")
        rate = import_rate(load, file, arguments.programs / "embank")
        compare("C6", f"import, {kind}", "RocksDB", [rate, peer], 3, 6)
        file.unlink()


def training_rate(run: Training, folder: Path, durability: str) -> float:
    rule = {"type": "rowwiseAdagrad", "learningRate": LEARNING_RATE, "eps": EPS}
    manifest = write_manifest(
        folder, dimension=DIMENSION, optimizer=rule, durability=durability, caches=ALL_ROWS
    )
    ids, offsets = torch.from_numpy(run.load.streams[run.name]), torch.arange(0, BATCH, BAG)
    with tempfile.TemporaryDirectory(dir=folder) as data, embank.open(manifest, data, threads=2) as table:
        bag = embank.torch.EmbeddingBag(table, mode="sum")
        optimizer = embank.torch.Optimizer([bag])

        def step(window: slice, gradients: Array) -> None:
            optimizer.zero_grad()
            bag(ids[window], offsets).backward(torch.from_numpy(gradients))
            optimizer.step()

        run.load.load(table)
        return run.rate(step, lambda sample: table.lookup(run.load.ids[sample]))


def training(load: Workload, folder: Path, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(2)
    for name in arguments.distributions:
        run = Training(load, name, arguments.seconds)
        peer = run.of_fbgemm()
        for durability, must in (("checkpoint", 2), ("journal", 1)):
            rates = [training_rate(run, folder, durability), peer]
            compare("C3", f"embank.torch, {durability}, {name}", "FBGEMM", rates, must, 2 * must)


def step_seconds(
    load: Workload, bag: torch.nn.Module, optimizer: torch.optim.Optimizer, ids: Array, clip: bool
) -> float:
    """The median of a step on each row of `ids`."""
    offsets, spent = torch.arange(0, ids.shape[1], BAG), []
    gradients = torch.from_numpy(load.rows[: len(offsets)])
    for batch in torch.from_numpy(ids):
        start = time.perf_counter()
        optimizer.zero_grad()
        bag(batch, offsets).backward(gradients)
        if clip:
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1e9)
        optimizer.step()
        spent.append(time.perf_counter() - start)
    return float(np.median(spent))


def steps(load: Workload, folder: Path, _: argparse.Namespace) -> None:
    """Small and large steps of Adagrad beside PyTorch's own sparse ones, which it can't clip."""
    torch.set_num_threads(2)
    rule = {"type": "adagrad", "learningRate": LEARNING_RATE}
    manifest = write_manifest(
        folder, dimension=DIMENSION, optimizer=rule, durability="checkpoint", caches=ALL_ROWS
    )
    plain = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(load.rows), freeze=False, mode="sum", sparse=True
    )
    theirs, used = torch.optim.Adagrad(plain.parameters(), lr=LEARNING_RATE), 0
    with (
        embank.open(manifest, folder, threads=2) as table,
        torch.sparse.check_sparse_tensor_invariants(False),
    ):
        load.load(table)
        bag = embank.torch.EmbeddingBag(table, mode="sum")
        ours = embank.torch.Optimizer(bag)
        for size, clip in product((64, BATCH), (False, True)):
            numbers = load.numbers["uniform"][used : (used := used + 200 * size)].reshape(-1, size)
            mine = step_seconds(load, bag, ours, load.ids[numbers], clip)
            peer = step_seconds(load, plain, theirs, numbers, False)
            work = f"step of {size:,} ids{', clipped' * clip}"
            report(
                "",
                work,
                f"{mine * 1e6:.0f} µs",
                f"PyTorch: {peer * 1e6:.0f} µs",
                f"{peer / mine:.2f}x",
                "",
                "",
                "",
            )
            np.testing.assert_allclose(
                table.lookup(load.ids[numbers[0]]), plain.weight.detach()[numbers[0]], atol=1e-4
            )


def main() -> None:
    benchmarks: dict[str, Callable[[Workload, Path, argparse.Namespace], None]] = {
        "C3": training,
        "C6": imports,
        "steps": steps,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of embank and embank-bench")
    parser.add_argument("--seconds", type=float, default=60, help="how long each side trains in C3")
    parser.add_argument("--distributions", nargs="+", choices=DISTRIBUTIONS, default=DISTRIBUTIONS)
    parser.add_argument("targets", nargs="*", choices=benchmarks, help="all by default")
    arguments = parser.parse_args()
    load = Workload()
    report_header("", "Work", "Embank, M ids/s", "Peer, M ids/s", "Ratio", "Must", "Goal", "")
    for target in arguments.targets or benchmarks:
        # Not in /tmp, which is often in RAM and would make the journal free.
        with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="embank-bench-") as folder:
            benchmarks[target](load, Path(folder), arguments)


if __name__ == "__main__":
    main()
