"""A node whose GPU is absent, unusable or lost. The emulator stands in for the driver."""

import os

import numpy as np
import pytest

EMULATOR = {"LD_LIBRARY_PATH": os.environ["EMBANK_GPU_EMULATOR"]}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "spec.caches.gpu: "),
        (EMULATOR | {"EMULATED_DRIVER_VERSION": "11080"}, "supports CUDA 11.8, but 12.4"),
        (EMULATOR | {"EMULATED_FREE_BYTES": str(5 << 20)}, "of the 5 MiB that are free"),
    ],
)
def test_an_unusable_gpu_is_an_error_unless_optional(start, manifest, variables, message):
    node = start("-f", manifest(caches={"gpu": {"size": "8Mi"}}), **variables)
    assert node.process.wait(60) == 1
    assert message in node.log.read_text().splitlines()[-1]
    manifest(caches={"gpu": {"size": "8Mi", "optional": True}})
    status = node.start().wait_until_ready().connect().status()
    assert (status["device"], list(status["caches"])) == ("cpu", ["memory"])


@pytest.mark.parametrize("route", ["lookup", "update"])
def test_a_node_that_loses_its_gpu_exits_and_recovers(start, manifest, tmp_path, route):
    spec = {
        "initializer": {"type": "constant"},
        "optimizer": {"learningRate": 1},
        "caches": {"gpu": {"size": "1Mi"}},
    }
    loss = tmp_path / "lost"
    node = start("-f", manifest(**spec), **EMULATOR, EMULATED_LOSS_FILE=str(loss)).wait_until_ready()
    table = node.connect()
    table.update(np.arange(50), -np.ones((50, 2)))
    status = table.status()
    assert (status["device"], status["caches"]["gpu"]["rows"], status["caches"]["memory"]["rows"]) == (
        "emulated GPU",
        50,
        0,
    )

    loss.touch()
    body = {"ids": [7]} | ({"gradients": [[-1, -1]]} if route == "update" else {})
    assert node.post(route, body, Idempotency_Key="k").problem == (503, "Unavailable")
    assert node.process.wait(60) == 1
    assert "CUDA_ERROR_LAUNCH_FAILED" in node.log.read_text().splitlines()[-1]
    loss.unlink()
    assert node.start().wait_until_ready().post(route, body, Idempotency_Key="k").status == 200
    assert table.lookup(np.arange(50)).sum() == (102 if route == "update" else 100)
