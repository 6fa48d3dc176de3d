"""What the CPU and GPU benchmarks share: manifests, servers and the table of results."""

import json
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BAG = 32
ZIPF_EXPONENT = 1.05
DISTRIBUTIONS = ("uniform", "zipf")


def write_manifest(folder: Path, **spec: Any) -> Path:
    head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable", "metadata": {"name": "bench"}}
    path = folder / "table.yaml"
    path.write_text(json.dumps({**head, "spec": spec}))
    return path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(*command: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def report(*cells: object) -> None:
    """Prints one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_header(*titles: str) -> None:
    report(*titles)
    report(*["---"] * len(titles))


def verdict(meets_must: bool, meets_goal: bool) -> str:
    return "goal met" if meets_goal else "must met" if meets_must else "MISSED"
