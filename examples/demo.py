"""The main job on one machine: two shard processes, training, a checkpoint and a crash."""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import embank
from recommender import DIMENSION, LEARNING_RATE, Ratings, ReferenceTable, load_ratings, train

SHARDS = 2
EPOCHS = 5
TOLERANCE = 1e-4


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


class Cluster:
    """One `embank serve` for each shard, with caches that hold about a third of the table."""

    def __init__(self, program: Path, folder: Path, rows: int) -> None:
        self.program, self.folder = program, folder
        self.ports = free_ports(SHARDS)
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        spec = {
            "dimension": DIMENSION,
            "shards": SHARDS,
            "optimizer": {"type": "adagrad", "learningRate": LEARNING_RATE},
            "caches": {
                "gpu": {"rows": rows // SHARDS // 6 + 1, "optional": True},
                "memory": {"rows": rows // SHARDS // 3 + 1},
            },
            "checkpoints": {"objectStore": {"url": (folder / "bucket").as_uri()}},
        }
        head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable", "metadata": {"name": "movies"}}
        (folder / "movies.yaml").write_text(json.dumps({**head, "spec": spec}))
        self.processes = [self.start(shard) for shard in range(SHARDS)]

    def start(self, shard: int) -> subprocess.Popen[bytes]:
        command: list[str | Path] = [
            self.program,
            "serve",
            "-f",
            self.folder / "movies.yaml",
            "--data-dir",
            self.folder / "data",
        ]
        place = ["--listen", f"127.0.0.1:{self.ports[shard]}", "--shard", str(shard)]
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen([*command, *place, "--peers", ",".join(self.urls)], stderr=log)

    def kill_and_restart(self, shard: int) -> None:
        self.processes[shard].kill()
        self.processes[shard].wait()
        self.processes[shard] = self.start(shard)

    def stop(self) -> None:
        for process in self.processes:
            process.terminate()
            process.wait()


def run(cluster: Cluster, ratings: Ratings) -> bool:
    ids = ratings.ids
    table = embank.connect(cluster.urls[0], "movies")
    reference = ReferenceTable(ids, table.lookup(ids), LEARNING_RATE)
    print(f"{len(ratings.stars):,} ratings, {len(ids):,} rows, {SHARDS} shards on {table.status()['device']}")

    losses = train(table, ratings, EPOCHS)
    print("loss by epoch:", "  ".join(f"{loss:.3f}" for loss in losses))
    for tier, cache in table.status()["caches"].items():
        hit_rate = cache["hits"] / (cache["hits"] + cache["misses"])
        print(f"{tier} cache: {cache['rows']:,} rows, {hit_rate:.0%} hits, {cache['evictions']:,} evictions")
    saved = table.checkpoint()
    print(f"checkpoint {saved.id}: {saved.state}, {saved.rows:,} rows uploaded to a local folder")

    print(f"one more epoch, held only by the caches and the journal: loss {train(table, ratings)[0]:.3f}")
    before = table.lookup(ids)
    cluster.kill_and_restart(1)
    after = table.lookup(ids)
    lost = int((before != after).any(axis=1).sum())
    print(f"shard 1 killed with SIGKILL and restarted: {len(table):,} rows, {lost} lost or changed")

    train(reference, ratings, EPOCHS)
    train(reference, ratings)
    difference = float(np.abs(after - reference.rows).max())
    print(f"largest difference from plain NumPy: {difference:.1e}")
    return lost == 0 and len(table) == len(ids) and difference <= TOLERANCE and losses[-1] < losses[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embank", type=Path, default=Path("embank"), help="the embank program")
    parser.add_argument("--ratings", type=Path, help="a MovieLens ratings.csv; made-up ratings otherwise")
    arguments = parser.parse_args()
    try:
        ratings = load_ratings(arguments.ratings)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory(prefix="embank-demo-") as folder:
        cluster = Cluster(arguments.embank, Path(folder), len(ratings.ids))
        try:
            passed = run(cluster, ratings)
        except embank.EmbankError as error:
            sys.exit(f"{error}\nThe shards said:\n{(cluster.folder / 'log').read_text()}")
        finally:
            cluster.stop()
    if not passed:
        sys.exit("The demo failed its checks.")


if __name__ == "__main__":
    main()
