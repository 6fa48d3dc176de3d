"""What the tests of checkpoints share: a small table, its training, and its folder bucket."""

import json
import os
from contextlib import suppress

import numpy as np
from servers import eventually

import embank

IDS = np.concatenate([np.arange(-100, 100), [2**53 + 1, -(2**63), 2**63 - 1]])
ADAGRAD = {"optimizer": {"type": "adagrad"}, "caches": {"memory": {"rows": 10}}}


def step(table, seed):
    """Gives the rows as they are afterwards."""
    table.update(IDS, np.random.default_rng(seed).normal(size=(len(IDS), 2)))
    return table.lookup(IDS)


def assert_rows(table, expected):
    np.testing.assert_array_equal(table.lookup(IDS), expected)


def shard_count(node):
    return node.request("GET", "/v1/tables/t/shards").json


def move(node, shards):
    assert node.request("PUT", "/v1/tables/t/shards", {"shards": shards}).status == 200
    eventually(lambda: shard_count(node) == {"shards": shards, "resharding": None})


def contents(place, *which, **options):
    """Each id's weights and optimiser state in a checkpoint."""
    with embank.open_checkpoint(place, *which, **options) as saved:
        chunks = list(saved.chunks(state=True))
    columns = ([column.tolist() for column in chunk] for chunk in chunks)
    return {id: (*row, *state) for chunk in columns for id, row, state in zip(*chunk, strict=True)}


def stored(bucket, what):
    return {path.name.removesuffix(".json") for path in bucket.glob(f"default/t/*/{what}/*")}


def pieces(bucket, checkpoint="*", ending=""):
    """The objects that the manifests name, of files whose names have that ending."""
    found = set()
    for path in bucket.glob(f"default/t/*/checkpoints/{checkpoint}.json"):
        with suppress(FileNotFoundError):
            files = [file for shard in json.loads(path.read_text())["shards"] for file in shard]
            hashes = [p["hash"] for file in files if file["name"].endswith(ending) for p in file["pieces"]]
            found |= {path.parent.parent / "files" / name for name in hashes}
    return found


def is_tidy(bucket):
    return set(bucket.glob("default/t/*/files/*")) == pieces(bucket)


def flip_a_bit(path, at=10, unnoticed=False):
    """`unnoticed` damage leaves the time of the last change, and so the ETag, as it was."""
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)
    changed = before.st_mtime_ns + (0 if unnoticed else 10**9)
    os.utime(path, ns=(before.st_atime_ns, changed))


class Counter:
    """A writer that adds small random integers to its own column of shared rows, so that sums are exact."""

    SPEC = {  # noqa: RUF012
        "dimension": 64,
        "initializer": {"type": "constant"},
        "optimizer": {"learningRate": 1},
        "caches": {"memory": {"rows": 500}},
    }
    ROWS = 5000

    def __init__(self, table, column):
        self.table, self.column, self.writes = table, column, 0
        self.sums = np.zeros(self.ROWS)

    def count_until(self, finished):
        chance = np.random.default_rng(self.column)
        while not finished.is_set():
            # The large ones make the journal fill, and be trimmed.
            ids = chance.integers(self.ROWS, size=chance.choice([1, 50, 8000]))
            gradients = np.zeros((len(ids), self.table.dimension), np.float32)
            gradients[:, self.column] = -chance.integers(1, 16, size=len(ids))
            self.table.update(ids, gradients)
            np.add.at(self.sums, ids, -gradients[:, self.column])
            np.testing.assert_array_equal(self.table.lookup(ids[:50])[:, self.column], self.sums[ids[:50]])
            self.writes += 1

    @staticmethod
    def wait_for_progress(counters, writers):
        before = [(counter, counter.writes) for counter in counters]
        eventually(lambda: all(it.writes > then for it, then in before) or any(it.done() for it in writers))
        assert not any(writer.done() for writer in writers), [
            writer.exception(0) for writer in writers if writer.done()
        ]

    @staticmethod
    def assert_exact(counters, table):
        rows = table.lookup(np.arange(Counter.ROWS))
        np.testing.assert_array_equal(rows[:, : len(counters)].T, [counter.sums for counter in counters])


class FailPoint:
    """Stops a server that was started with `variables` at a step that changes a disk or a bucket."""

    def __init__(self, path):
        self.path, self.hit = path, path.with_name(path.name + ".hit")
        self.variables = {"EMBANK_FAIL_POINT": str(path)}

    def arm(self, action, text="", skip=0):
        draft = self.path.with_name(self.path.name + ".new")
        draft.write_text(f"{action} {skip} {text}")
        draft.rename(self.path)

    def reached(self):
        return self.hit.exists()

    def disarm(self):
        """Lets a paused server go on. Gives the step that it was stopped at, if any."""
        with suppress(FileNotFoundError):
            self.path.rename(self.path.with_name(self.path.name + ".off"))
        with suppress(FileNotFoundError):
            step = self.hit.read_text()
            self.hit.unlink()
            return step
