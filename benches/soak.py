"""Trains for long, with scheduled checkpoints, a serving table and kills, and follows what each node holds.

Only shard 1 is killed, so that a leak in shard 0 or the serving node has the whole run to show.
"""

import argparse
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import embank
from common import BAG, free_port, report, report_header, running, write_manifest

ROWS, DIMENSION, BATCH = 1 << 19, 64, 1 << 12
OFFSETS = np.arange(0, BATCH, BAG)
CACHES = {"memory": {"rows": ROWS // 8}, "ssd": {"rows": ROWS // 4}}
READINGS, KILL_PAUSE = 10, 75


def held_by(node: subprocess.Popen[bytes]) -> str:
    process = Path(f"/proc/{node.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return f"{int(status['VmRSS'].split()[0]) >> 10} / {len(list((process / 'fd').iterdir()))}"


def mebibytes_in(folder: Path) -> str:
    # It fails for a file that goes while it counts, and still gives the rest.
    return subprocess.run(["du", "-sm", folder], capture_output=True, text=True).stdout.split()[0]


def soak(folder: Path, program: Path, seconds: float, pause: float) -> None:
    store = {"url": (folder / "bucket").as_uri()}
    rule = {"initializer": {"type": "constant"}, "optimizer": {"learningRate": 1}}
    policy = {"schedule": "* * * * *", "keep": 3, "objectStore": store}
    specs: dict[str, dict[str, Any]] = {
        "trained": {"shards": 2, "checkpoints": policy, **rule},
        "serving": {"follow": {"table": "bench", "objectStore": store}},
    }
    for name, spec in specs.items():
        (folder / name).mkdir()
        write_manifest(folder / name, dimension=DIMENSION, caches=CACHES, **spec)
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(3)]
    with ExitStack() as stack:

        def start(node: int) -> subprocess.Popen[bytes]:
            data = folder / ("trained" if node < 2 else "serving")
            place = (f"--shard={node}", f"--peers={','.join(urls[:2])}") if node < 2 else ()
            options = (
                f"--file={data}/table.yaml",
                f"--data-dir={data}",
                f"--listen={urls[node][7:]}",
                *place,
            )
            return stack.enter_context(running(program, "serve", *options))

        nodes, table = [start(node) for node in range(3)], embank.connect(urls[0], "bench")
        table.checkpoint()
        serving, random = embank.connect(urls[2], "bench"), np.random.default_rng(0)
        # Every gradient is one, so a row tells exactly how often it was in a batch.
        uses, gradients = np.zeros(ROWS, np.int32), np.ones((len(OFFSETS), DIMENSION), np.float32)
        began, steps, kills, versions = time.monotonic(), 0, 0, set()
        for reading in range(1, READINGS + 1):
            while (now := time.monotonic() - began) < seconds * reading / READINGS:
                if now > (kills + 1) * KILL_PAUSE:
                    nodes[1].kill()
                    nodes[1].wait()
                    nodes[1], kills = start(1), kills + 1
                ids = (ROWS * random.random(BATCH) ** 3).astype(np.int64)
                np.testing.assert_array_equal(table.lookup(ids)[:, 0], -uses[ids])
                table.update(ids, gradients, OFFSETS)
                np.add.at(uses, ids, 1)
                versions.add(serving.lookup_with_version(ids)[1])
                steps += 1
                time.sleep(pause)
            disks = (mebibytes_in(folder / name) for name in (*specs, "bucket"))
            report(f"{now / 60:.0f}", steps, kills, len(versions), *map(held_by, nodes), *disks)
        np.testing.assert_array_equal(table.lookup(np.arange(ROWS))[:, -1], -uses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of embank")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--pause", type=float, default=0, help="seconds between steps")
    arguments = parser.parse_args()
    nodes = (f"{node}, MiB / files" for node in ("Shard 0", "Shard 1", "Serving"))
    report_header("Minute", "Steps", "Kills", "Versions", *nodes, "Shards' disk", "Serving disk", "Bucket")
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="embank-bench-") as folder:
        soak(Path(folder), arguments.programs / "embank", 60 * arguments.minutes, arguments.pause)


if __name__ == "__main__":
    main()
