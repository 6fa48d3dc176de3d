"""A kill or an error at every step of a cut, an upload, retention, a trim, a restore and a move.

A step is any call that changes a disk or a bucket. Each scenario runs once for each, from scratch.
"""

import json
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from servers import Server, eventually, free_ports
from training import ADAGRAD, IDS, FailPoint, assert_rows, shard_count, step, stored

import embank

#: Most of a run is spent waiting for a disk or a retry.
AT_ONCE = 8


class Run:
    """One table, of which one process has a fail point."""

    def __init__(self, folder, action, skip, ports, stack):
        folder.mkdir()
        self.folder, self.action, self.skip, self.ports, self.stack = folder, action, skip, ports, stack
        self.bucket, self.point = folder / "bucket", FailPoint(folder / "fail-point")
        self.store, self.stopped_at = {"url": self.bucket.as_uri()}, None

    def start(self, name="t", victim=None, **spec):
        """With a `victim`, each shard has a process of its own."""
        head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable", "metadata": {"name": name}}
        self.manifest = self.folder / f"{name}.yaml"
        self.manifest.write_text(json.dumps({**head, "spec": {"dimension": 2, **spec}}))
        peers = ",".join(f"http://127.0.0.1:{port}" for port in self.ports)
        self.nodes = []
        for shard in [0] if victim is None else [0, 1]:
            data = self.folder / f"{name}-{shard}"
            placement = () if victim is None else ("--shard", shard, "--peers", peers)
            variables = self.point.variables if shard == (victim or 0) else {}
            arguments = ("-f", self.manifest, "--data-dir", data, "--threads", 1, *placement)
            self.nodes.append(Server(self.ports[shard], arguments, variables, data.with_suffix(".log")))
            self.stack.callback(self.nodes[-1].kill)
        self.victim = self.nodes[victim or 0]
        return self

    def connect(self, name="t"):
        return self.nodes[0].connect(name)

    def arm(self, text=""):
        self.point.arm(self.action, text, self.skip)

    def ask(self, route, body=None):
        """Gives the reply's status, or nothing if the node died."""
        with suppress(OSError):
            return self.nodes[0].post(route, body).status

    def wait_for(self, is_over):
        """Waits for the fail point, or else the end of the work. With `kill`, a crash follows either."""
        eventually(lambda: self.point.reached() or is_over())
        if self.action == "kill":
            self.victim.kill()
        self.stopped_at = self.point.disarm()
        if self.action == "kill":
            self.victim.start()
            return
        ended = threading.Event()

        def restart_if_it_gives_up():
            while not ended.wait(0.02):
                if self.victim.process.poll() is not None:
                    self.victim.start()

        supervisor = threading.Thread(target=restart_if_it_gives_up)
        supervisor.start()
        self.stack.callback(supervisor.join)
        self.stack.callback(ended.set)


@pytest.fixture
def in_memory():
    """Syncs matter nothing to a kill, and would take most of the time."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if shutil.disk_usage("/dev/shm").free > 2 << 30 else None
    ) as folder:
        yield Path(folder)


@pytest.fixture
def at_every_step(in_memory):
    """Gives the steps, as text."""

    def at_every_step(action, scenario):
        def run(skip, ports):
            with ExitStack() as stack:
                run = Run(in_memory / str(skip), action, skip, ports, stack)
                try:
                    scenario(run)
                except Exception as error:
                    logs = "\n".join(path.read_text() for path in run.folder.glob("*.log"))
                    raise AssertionError(f"after step {skip}, {run.stopped_at}:\n{logs}") from error
            shutil.rmtree(run.folder)
            return run.stopped_at

        steps, ports = [], free_ports(2 * AT_ONCE)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            while None not in steps:
                pairs = zip(ports[::2], ports[1::2], strict=True)
                steps += pool.map(run, range(len(steps), len(steps) + AT_ONCE), pairs)
        return "\n".join(filter(None, steps))

    return at_every_step


def local_ids(run):
    return {path.name for path in run.folder.glob("t-*/t/*/checkpoints/*")}


@pytest.mark.parametrize(
    ("action", "victim", "only_removal"),
    [("kill", 0, False), ("kill", 1, False), ("error", None, False), ("kill", None, True)],
)
def test_every_step_of_a_cut_an_upload_and_retention(at_every_step, action, victim, only_removal):
    def scenario(run):
        policy = {"objectStore": run.store, "keep": 1, "keepLocal": 1}
        table = run.start(
            victim=victim, shards=1 if victim is None else 2, checkpoints=policy, **ADAGRAD
        ).connect()
        states = [step(table, 0)]
        first = table.checkpoint(0)
        states.append(step(table, 1))
        # The disk and the bucket are tidied side by side, so counting all steps could skip one of those.
        run.arm(f"shard-0/checkpoints/{first.id}" if only_removal else "")
        run.ask("checkpoints", {"step": 1})
        catalog = run.folder / "t-0/t/checkpoints.json"
        run.wait_for(lambda: first.id not in catalog.read_text() and first.id not in local_ids(run))

        assert_rows(table, states[1])
        eventually(lambda: all(it.state in ("complete", "failed") for it in table.checkpoints()))
        (kept,) = (it for it in table.checkpoints() if it.state == "complete")
        assert_rows(embank.open_checkpoint(kept.url), states[kept.step])
        last = table.checkpoint(2)
        eventually(lambda: local_ids(run) == stored(run.bucket, "checkpoints") == {last.id})
        assert_rows(embank.open_checkpoint(last.url), states[1])

    steps = at_every_step(action, scenario)
    for expected in [".old"] if only_removal else ["state.json", "base-", "put"]:
        assert expected in steps


def test_every_step_of_a_cut_without_a_journal(at_every_step):
    def scenario(run):
        table = run.start(durability="checkpoint", **ADAGRAD).connect()
        states, first = [step(table, 0)], table.checkpoint(0)
        states.append(step(table, 1))
        run.arm()
        status = run.ask("checkpoints?wait=true", {"step": 1})
        run.wait_for(lambda: True)
        with pytest.raises(embank.RolledBack) as refusal:
            table.lookup(IDS)
        is_older = first.id in str(refusal.value)
        assert not (is_older and status == 200)
        assert_rows(run.connect(), states[0 if is_older else 1])

    assert "state.json" in at_every_step("kill", scenario)


@pytest.mark.parametrize("action", ["kill", "error"])
def test_every_step_of_a_trim(at_every_step, action):
    # Sixteen of these fill the journal.
    ids, ones = np.zeros(256, np.int64), np.ones((256, 4096), np.float32)

    def scenario(run):
        spec = {"initializer": {"type": "constant"}, "optimizer": {"learningRate": 1}}
        table = run.start(dimension=4096, caches={"memory": {"rows": 10}}, **spec).connect()
        for _ in range(16):
            table.update(ids, -ones)
        run.arm()
        with ThreadPoolExecutor() as pool:
            writer = pool.submit(table.update, ids, -ones)
            run.wait_for(lambda: not (run.folder / "t-0/t/shard-0/base-1").exists())
            writer.result()
        eventually(lambda: not (run.folder / "t-0/t/shard-0/base-1").exists() or table.update([], []))
        assert set(table.lookup([0]).flat) == {17 * 256}

    steps = at_every_step(action, scenario)
    for expected in ("state.json", "base-"):
        assert expected in steps


@pytest.mark.parametrize(
    ("action", "victim", "keep_local"),
    [("kill", None, 1), ("kill", 0, 0), ("kill", 1, 1), ("error", None, 1)],
)
def test_every_step_of_a_restore_in_place(at_every_step, action, victim, keep_local):
    outcomes = set()

    def scenario(run):
        policy = {"objectStore": run.store, "keepLocal": keep_local}
        table = run.start(victim=victim, shards=2, checkpoints=policy, **ADAGRAD).connect()
        old = step(table, 0)
        table.checkpoint()
        eventually(lambda: len(local_ids(run)) == keep_local and not list(run.folder.glob("**/*.old")))
        new = step(table, 1)
        run.arm()
        with ThreadPoolExecutor() as pool:
            asking = pool.submit(run.ask, "checkpoints/latest/restore")
            run.wait_for(asking.done)
            status = asking.result()

        rows = run.connect().lookup(IDS)
        is_restored = np.array_equal(rows, old)
        assert is_restored or (np.array_equal(rows, new) and status != 200)
        if is_restored:
            with pytest.raises(embank.RolledBack):
                table.lookup(IDS)
        else:
            assert_rows(table, new)
        outcomes.add(is_restored)
        eventually(lambda: not list(run.folder.glob("t-*/t/*/staged/*")))

    assert "staged" in at_every_step(action, scenario)
    assert outcomes == {False, True}


@pytest.mark.parametrize("cause", ["restoreFrom", "lost volume"])
def test_every_step_of_creating_a_shard_from_the_bucket(at_every_step, cause):
    def scenario(run):
        table = run.start(checkpoints={"objectStore": run.store}, **ADAGRAD).connect()
        expected = step(table, 0)
        table.checkpoint()
        run.victim.kill()
        run.arm()
        name = "t"
        if cause == "restoreFrom":
            name = "copy"
            run.start(name, shards=2, restoreFrom={"objectStore": run.store, "table": "t"}, **ADAGRAD)
        else:
            shutil.rmtree(run.folder / "t-0/t/shard-0")
            run.victim.start()
        run.wait_for(lambda: "is ready" in run.victim.log.read_text())
        assert_rows(run.connect(name), expected)

    assert "get " in at_every_step("kill", scenario)


@pytest.mark.parametrize(("action", "victim", "shards"), [("kill", 0, 2), ("kill", 1, 1), ("error", None, 1)])
def test_every_step_of_a_move(at_every_step, action, victim, shards):
    def scenario(run):
        def has_moved():
            with suppress(OSError):
                return shard_count(run.nodes[0]) == {"shards": 3 - shards, "resharding": None}

        def ask():
            with suppress(OSError):
                return run.nodes[0].request("PUT", "/v1/tables/t/shards", {"shards": 3 - shards}).status

        run.start(victim=victim, shards=shards, checkpoints={"objectStore": run.store}, **ADAGRAD)
        table = run.nodes[-1].wait_until_ready().connect()
        rows = step(table, 0)
        run.arm()
        ask()
        run.wait_for(has_moved)
        assert_rows(table, rows)
        rows = step(table, 1)
        eventually(lambda: ask() and has_moved())
        assert_rows(table, rows)
        assert len(table) == len(IDS)

    steps = at_every_step(action, scenario)
    # Threads take the steps in another order each time, so any single one may be passed over.
    assert all(part in steps for part in ("/move-", "/shard-"))
