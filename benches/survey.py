"""Every operation through every interface, on inputs that nothing is tuned to.

Each line is beside its limit: the same work on a dense NumPy array, which has no index, network or disk.
"""

import argparse
import http.client
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

import embank
import embank.torch
from common import BAG, free_port, report, report_header, running, write_manifest

Array = NDArray[Any]
TABLE_NUMBERS = 1 << 25
USUAL_BATCH, SECONDS = 4096, 0.2
OPERATIONS = ("lookup", "pooled", "put", "update", "delete", "prefetch")
#: Each turns row numbers into ids.
SPACINGS: dict[str, Callable[[Array], Array]] = {
    "scattered": lambda numbers: (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64),
    "sequential": lambda numbers: numbers,
    "strided": lambda numbers: numbers << 32,
}


class Dense:
    """The limit."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows.copy()

    def lookup(self, ids: Array, offsets: Array | None = None) -> Array:
        rows: Array = self.rows.take(ids, axis=0)
        return rows if offsets is None else rows.reshape(len(offsets), -1, rows.shape[1]).sum(axis=1)

    def put(self, ids: Array, values: Array) -> None:
        self.rows[ids] = values

    def update(self, ids: Array, gradients: Array) -> None:
        self.rows[ids] -= gradients

    def delete(self, ids: Array) -> None:
        self.rows[ids, 0] = 0

    prefetch = delete


class OverHttp:
    """What a caller without our client would write."""

    def __init__(self, url: str, is_json: bool) -> None:
        self.connection, self.is_json = http.client.HTTPConnection(url.removeprefix("http://")), is_json

    def post(self, route: str, **arrays: Array | None) -> Any:
        fields = {name: array for name, array in arrays.items() if array is not None}
        if self.is_json:
            body, kind = json.dumps({name: it.tolist() for name, it in fields.items()}).encode(), "json"
        else:
            body, kind = safetensors.numpy.save(fields), "x-safetensors"
        self.connection.request(
            "POST", f"/v1/tables/bench/{route}", body, {"Content-Type": f"application/{kind}"}
        )
        reply = self.connection.getresponse()
        answer = reply.read()
        assert reply.status == 200, answer
        return json.loads(answer) if self.is_json else safetensors.numpy.load(answer)

    def lookup(self, ids: Array, offsets: Array | None = None) -> Array:
        return np.asarray(self.post("lookup", ids=ids, offsets=offsets)["values"], np.float32)

    def put(self, ids: Array, values: Array) -> None:
        self.post("put", ids=ids, values=values)

    def update(self, ids: Array, gradients: Array) -> None:
        self.post("update", ids=ids, gradients=gradients)

    def delete(self, ids: Array) -> None:
        self.post("delete", ids=ids)

    def prefetch(self, ids: Array) -> None:
        self.post("prefetch", ids=ids)


class ThroughTorch:
    """An update is a whole step, and so includes a lookup."""

    def __init__(self, table: embank.Table) -> None:
        self.plain, self.bag = embank.torch.Embedding(table), embank.torch.EmbeddingBag(table, mode="sum")
        self.optimizer, self.put = embank.torch.Optimizer([self.plain]), table.put

    def lookup(self, ids: Array, offsets: Array | None = None) -> Any:
        with torch.no_grad():
            if offsets is None:
                return self.plain(torch.from_numpy(ids)).numpy()
            return self.bag(torch.from_numpy(ids), torch.from_numpy(offsets)).numpy()

    def update(self, ids: Array, gradients: Array) -> None:
        self.optimizer.zero_grad()
        self.plain(torch.from_numpy(ids)).backward(torch.from_numpy(gradients))
        self.optimizer.step()


class Survey:
    """A table's rows, and the timing of one operation on them."""

    def __init__(self, dimension: int = 64, spacing: str = "scattered", numbers: int = TABLE_NUMBERS) -> None:
        self.random, self.ids_of, self.dimension = np.random.default_rng(1), SPACINGS[spacing], dimension
        self.count = min(numbers // dimension, 1 << 22)
        self.rows = self.random.random((self.count, dimension), np.float32)
        self.spec: dict[str, Any] = {
            "dimension": dimension,
            "durability": "checkpoint",
            "caches": {"memory": {"rows": self.count}},
        }
        self.dense = Dense(self.rows)

    def fill(self, table: embank.Table) -> embank.Table:
        for numbers in np.array_split(np.arange(self.count), self.rows.nbytes >> 24 or 1):
            table.put(self.ids_of(numbers), self.rows[numbers])
        table.checkpoint()
        return table

    def seconds(self, side: Any, operation: str, draw: Callable[[], Array]) -> float:
        """The median of a call. Every write leaves the rows as they were, and lookups are checked."""
        spent: list[float] = []
        while len(spent) < 3 or (sum(spent) < SECONDS and len(spent) < 200):
            numbers = draw()
            ids, rows = numbers if side is self.dense else self.ids_of(numbers), self.rows[numbers]
            bag = np.gcd(len(ids), BAG)
            arguments: dict[str, list[Array]] = {
                "pooled": [np.arange(0, len(ids), bag)],
                "put": [rows],
                "update": [0 * rows],
            }
            call, start = getattr(side, operation.replace("pooled", "lookup")), time.perf_counter()
            result = call(ids, *arguments.get(operation, []))
            spent.append(time.perf_counter() - start)
            if operation == "delete" or (operation == "prefetch" and side is self.dense):
                side.put(ids, rows)
        if operation in ("lookup", "pooled"):
            expected = rows if operation == "lookup" else rows.reshape(-1, bag, self.dimension).sum(axis=1)
            assert abs(result - expected).max() < 0.01 * (1 + expected.max())
        return float(np.median(spent))

    def time(
        self, case: str, side: Any, operation: str, batch: int, draw: Callable[[], Array] | None = None
    ) -> None:
        draw = draw or (lambda: self.random.integers(self.count, size=batch))
        line(f"{operation}, {case}", batch, *(self.seconds(it, operation, draw) for it in (side, self.dense)))


def line(work: str, ids: int, seconds: float, limit: float) -> None:
    report(
        work, f"{ids:,}", f"{seconds * 1e6:,.0f}", f"{seconds / ids * 1e9:,.0f}", f"{seconds / limit:.1f}x"
    )


@contextmanager
def opened(folder: Path, **spec: Any) -> Iterator[embank.Table]:
    with (
        tempfile.TemporaryDirectory(dir=folder) as data,
        embank.open(write_manifest(folder, **spec), data) as table,
    ):
        yield table


@contextmanager
def served(folder: Path, program: Path, nodes: int = 1, tls: bool = False, **spec: Any) -> Iterator[str]:
    """Gives the first node's URL. With `tls`, the certificate is `folder/cert`."""
    addresses, options = [f"127.0.0.1:{free_port()}" for _ in range(nodes)], []
    urls = [f"{'https' if tls else 'http'}://{address}" for address in addresses]
    if tls:
        key, names = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"), "subjectAltName=IP:127.0.0.1"
        extensions = ("-addext", names, "-addext", "basicConstraints=CA:FALSE")
        request = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=bench", *key, *extensions]
        subprocess.run(
            [*request, "-keyout", "key", "-out", "cert"], cwd=folder, check=True, capture_output=True
        )
        options = [f"--tls-cert={folder}/cert", f"--tls-key={folder}/key", f"--ca={folder}/cert"]
    with ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
        manifest = write_manifest(folder, shards=nodes, **spec)
        serve = ("serve", f"--file={manifest}", f"--data-dir={data}", *options)
        for shard, address in enumerate(addresses):
            stack.enter_context(
                running(program, *serve, "--listen", address, f"--shard={shard}", f"--peers={','.join(urls)}")
            )
        yield urls[0]


def interfaces(folder: Path, program: Path) -> None:
    survey = Survey(dimension=32)

    def through(name: str, side: Any, largest: int = 1 << 20) -> None:
        for operation, batch in product(OPERATIONS, (1, 100, 10_000, 1_000_000)):
            if batch <= largest and hasattr(side, operation.replace("pooled", "lookup")):
                survey.time(name, side, operation, batch)

    with opened(folder, **survey.spec) as table:
        through("in process", survey.fill(table))
        through("embank.torch", ThroughTorch(table))
    with served(folder, program, **survey.spec) as url:
        through("remote", survey.fill(embank.connect(url, "bench")))
        through("HTTP safetensors", OverHttp(url, is_json=False))
        through("HTTP JSON", OverHttp(url, is_json=True), largest=10_000)
    with served(folder, program, nodes=2, **survey.spec) as url:
        through("two shards", survey.fill(embank.connect(url, "bench")))
        through("forwarded", embank.connect(url, "bench", direct=False))
    with served(folder, program, nodes=2, tls=True, **survey.spec | {"durability": "journal"}) as url:
        through("two shards, TLS, journal", survey.fill(embank.connect(url, "bench", ca=folder / "cert")))


def shapes(folder: Path, _: Path) -> None:
    def vary(case: str, survey: Survey, operations: tuple[str, ...] = OPERATIONS[:4], **spec: Any) -> None:
        with opened(folder, **survey.spec | spec) as table:
            survey.fill(table)
            for operation in operations:
                survey.time(case, table, operation, USUAL_BATCH)

    for dimension in (1, 7, 64, 1024):
        vary(f"dimension {dimension}", Survey(dimension))
    for spacing in ("sequential", "strided"):
        vary(f"{spacing} ids", Survey(spacing=spacing))
    survey = Survey()
    for dtype in ("float16", "bfloat16"):
        vary(dtype, survey, dtype=dtype)
    for rule in ("adagrad", "rowwiseAdagrad", "adam", "ftrl"):
        vary(rule, survey, ("update",), optimizer={"type": rule})
    vary("four shards", survey, shards=4)
    vary("a tenth cached", survey, caches={"memory": {"rows": survey.count // 10}})
    vary("expiry and admission", survey, expireAfter="1d", admission={"minUpdates": 2})

    drift = iter(range(0, 1 << 40, USUAL_BATCH // 16))
    draws: dict[str, Callable[[], Array]] = {
        "one hot id": lambda: np.full(USUAL_BATCH, 7),
        "a drifting hot set": lambda: (
            (survey.random.integers(1 << 14, size=USUAL_BATCH) + next(drift)) % survey.count
        ),
    }
    with opened(folder, **survey.spec | {"caches": {"memory": {"rows": survey.count // 10}}}) as table:
        survey.fill(table)
        for (case, draw), operation in product(draws.items(), OPERATIONS[:4]):
            survey.time(case, table, operation, USUAL_BATCH, draw)


def clients(folder: Path, program: Path) -> None:
    """From `embank bench`. The time is that between replies, and the limit is that of one client."""
    survey = Survey(spacing="sequential")
    with served(folder, program, 1, False, **survey.spec | {"durability": "journal"}) as url:
        survey.fill(embank.connect(url, "bench"))
        for batch, work in product((100, USUAL_BATCH), ([], ["--train"])):
            times = []
            for count in (1, 8, 64):
                options = [
                    f"--url={url}",
                    f"--batch={batch}",
                    f"--clients={count}",
                    "--seconds=1",
                    "--json",
                    *work,
                ]
                figures = json.loads(subprocess.check_output([program, "bench", "bench", *options]))
                times.append(1 / figures["stepsPerSecond"])
                line(
                    f"{'journalled step' if work else 'lookup'}, {count} clients", batch, times[-1], times[0]
                )


def whole_tables(folder: Path, program: Path) -> None:
    """Through the command. The limit is writing the rows to a file, and syncing that."""

    def timed(*command: str | Path) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    for numbers in (1 << 12, 1 << 23, 10 << 23):
        survey = Survey(numbers=numbers)
        np.save(matrix := folder / "rows.npy", survey.rows)
        limit = timed("dd", f"if={matrix}", f"of={folder}/copy", "bs=1M", "conv=fsync", "status=none")
        with served(folder, program, dimension=64) as url:
            embank.connect(url, "bench").close()
            for work, *arguments in (
                ("import", "bench", matrix),
                ("checkpoint create", "bench"),
                ("checkpoint verify", "bench", "latest"),
                ("checkpoint restore", "bench", "latest"),
                ("export", "bench", folder / "rows.safetensors"),
                ("export", "bench", folder / "rows.parquet"),
            ):
                seconds = timed(program, *str(work).split(), *map(str, arguments), f"--url={url}")
                line(f"{work} {Path(str(arguments[-1])).suffix}", survey.count, seconds, limit)


def main() -> None:
    parts = {part.__name__: part for part in (interfaces, shapes, clients, whole_tables)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of embank")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    report_header("Work", "Ids", "µs a call", "ns an id", "Times the limit")
    for part in arguments.parts or parts:
        with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="embank-bench-") as folder:
            parts[part](Path(folder), arguments.programs / "embank")


if __name__ == "__main__":
    main()
