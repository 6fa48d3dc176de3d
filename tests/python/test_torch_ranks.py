import os
import subprocess
import sys

import pytest
import ranks
import torch


@pytest.mark.parametrize(("served", "replicated"), [("adam", "adagrad"), ("sgd", "sgd")])
def test_two_gloo_ranks_equal_one_process(served, replicated, cluster, open_table, tmp_path):
    """With a rank that gets nothing, an overflow on one rank, clipping, and a save and load."""
    specs = [
        {"dimension": 3, "optimizer": {"type": rule, "learningRate": 0.1}} for rule in (served, replicated)
    ]
    expected = ranks.train([open_table("alone", **specs[0]), open_table("single", **specs[1])], tmp_path)
    (tmp_path / "run.pt").unlink()
    url = cluster(2, **specs[0])[0].url
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ranks.__file__]
    processes = [subprocess.Popen([*command, str(rank), tmp_path, url], env=variables) for rank in range(2)]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"result-{rank}.pt"), expected)
    assert expected[3] == 2**15
