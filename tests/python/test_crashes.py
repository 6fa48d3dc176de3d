"""Nothing acknowledged is lost or applied twice, and no loss is silent."""

import json
import os
import random
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from servers import eventually
from training import Counter

import embank

COUNTING = {"initializer": {"type": "constant"}, "optimizer": {"learningRate": 1}}
IDS = np.arange(40)
STEP = -np.ones((40, 2), np.float32)


class ReplyDropper:
    """A proxy that, when armed, hangs up instead of passing on the reply to an update."""

    def __init__(self, port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.target = self.listener.getsockname()[1], port
        self.on_drop = []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        while True:
            client, _ = self.listener.accept()
            try:
                node = socket.create_connection(("127.0.0.1", self.target))
            except ConnectionError:
                client.close()
                continue
            updating = threading.Event()
            for ends in ((client, node), (node, client)):
                threading.Thread(target=self.pump, args=(*ends, updating), daemon=True).start()

    def pump(self, source, sink, updating):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if data.startswith(b"POST /v1/tables/t/update"):
                    updating.set()
                elif data.startswith(b"HTTP/1.1 200") and updating.is_set() and self.on_drop:
                    self.on_drop.pop()()
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("direct", [True, False])
def test_an_update_whose_reply_is_lost_applies_once(cluster, direct):
    proxies = []

    def detour(ports):
        proxies.append(ReplyDropper(ports[1]))
        return [ports[0], proxies[0].port]

    first, second = cluster(2, detour, **COUNTING)
    table = first.connect(direct=direct)
    accidents = [lambda: None, lambda: second.kill().start(), lambda: second.stop().start()]
    for count, accident in enumerate(accidents, start=1):
        proxies[0].on_drop.append(accident)
        table.update(IDS, STEP)
        assert not proxies[0].on_drop
        np.testing.assert_array_equal(table.lookup(IDS), -count * STEP)


def test_two_clients_lose_no_step(cluster):
    nodes = cluster(2, **COUNTING)

    def count(table):
        for _ in range(1000):
            table.update([7], [[-0.25, 0.5]])

    with ThreadPoolExecutor() as pool:
        list(pool.map(count, [nodes[0].connect(), nodes[1].connect(direct=False)]))
    assert nodes[0].connect().lookup([7]).tolist() == [[500, -1000]]


def test_writers_ride_out_random_kills(cluster, store):
    seed, kills = (
        int(os.environ.get(name, default)) for name, default in (("EMBANK_SEED", 0), ("EMBANK_KILLS", 25))
    )
    nodes = cluster(2, checkpoints={"objectStore": store, "keep": 2}, **Counter.SPEC)
    finished, chance = threading.Event(), random.Random(seed)
    counters = [Counter(nodes[column % 2].connect(direct=column < 2), column) for column in range(4)]
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(counter.count_until, finished) for counter in counters]
        try:
            for _ in range(kills):
                # The other kills strike a node that is still recovering, or its peer meanwhile.
                if chance.random() < 0.75:
                    Counter.wait_for_progress(counters, writers)
                if chance.random() < 0.1:
                    with suppress(ConnectionError):
                        nodes[0].post("checkpoints")
                time.sleep(chance.random() * 0.15)
                node = chance.choice(nodes)
                assert node.process.poll() is None, node.log.read_text()
                node.kill().start()
        finally:
            finished.set()
        for writer in writers:
            writer.result()
    table = nodes[0].connect()
    Counter.assert_exact(counters, table)
    Counter.assert_exact(counters, embank.open_checkpoint(table.checkpoint().url))
    print(f"{kills} kills, {sum(counter.writes for counter in counters)} acknowledged writes")


def test_without_a_journal_a_stop_keeps_everything_and_a_crash_is_announced(cluster):
    first, second = cluster(2, durability="checkpoint", **COUNTING)
    table = first.connect()
    table.update(IDS, STEP)
    second.stop().start()
    np.testing.assert_array_equal(table.lookup(IDS), -STEP)

    saved = table.checkpoint()
    old = {"Embank_Epoch": first.post("lookup", {"ids": [1]}).headers["Embank-Epoch"]}
    table.update(IDS, STEP)
    second.kill().start().wait_until_ready()
    # Even a request that no id of the crashed shard is in.
    eventually(lambda: first.post("lookup", {"ids": []}, **old).status == 409)
    for call in (lambda: table.lookup(IDS), lambda: table.update(IDS, STEP), table.checkpoint):
        with pytest.raises(embank.RolledBack, match=saved.id):
            call()
    assert set(first.connect().lookup(IDS).flat) == {1, 2}
    new = {"Embank_Epoch": first.post("lookup", {"ids": []}).headers["Embank-Epoch"]}
    assert second.post("lookup", {"ids": IDS.tolist()}, **new).status == 200


def test_a_shard_whose_data_is_gone_does_not_start(start, manifest, tmp_path):
    marker = tmp_path / "created"
    node = start("-f", manifest(shards=2), "--created-marker", marker).wait_until_ready().stop()
    marker.touch()
    for lost in ("data-0/t/shard-1", "data-0"):
        shutil.rmtree(tmp_path / lost)
        assert node.start().process.wait(60) == 1
        assert "has lost its data" in node.log.read_text()


def test_an_absent_shard_is_a_retryable_error(cluster):
    first, second = cluster(2)
    table = first.connect(patience=0.2)
    second.kill()
    assert first.post("lookup", {"ids": IDS.tolist()}).problem == (503, "Unavailable")
    assert first.post("checkpoints").problem == (503, "Unavailable")
    with pytest.raises(embank.Unavailable, match=second.url):
        table.lookup(IDS)
    assert table.checkpoints() == []


def test_peers_know_a_shard_that_came_back_empty(cluster, tmp_path):
    first, second = cluster(2)
    first.connect().update(IDS, STEP)
    second.kill()
    shutil.rmtree(tmp_path / "data-1")
    for _ in ("told by its peer", "and remembered without it"):
        assert second.start().process.wait(60) == 1
        assert "has lost its data" in second.log.read_text()
        first.kill()


def test_a_client_notices_a_table_made_anew(serve, tmp_path):
    node = serve()
    table = node.connect()
    node.kill()
    shutil.rmtree(tmp_path / "data-0")
    node.start()
    with pytest.raises(embank.RolledBack, match="its creation"):
        table.lookup(IDS)


def test_a_rollback_is_announced_by_a_node_whose_clock_is_behind(cluster, tmp_path):
    first, second = cluster(2, durability="checkpoint")
    first.stop()
    path = tmp_path / "data-0/t/shard-0/state.json"
    state = json.loads(path.read_text())
    state["knowledge"]["epoch"]["number"] += 3_600_000
    path.write_text(json.dumps(state))
    table = first.start().connect()
    second.kill().start()
    with pytest.raises(embank.RolledBack):
        table.lookup(IDS)


def test_a_silent_peer_does_not_hold_up_a_stop(cluster):
    first, second = cluster(2, durability="checkpoint", **COUNTING)
    table = first.connect()
    table.update(IDS, STEP)
    second.process.send_signal(signal.SIGSTOP)
    with socket.create_connection(("127.0.0.1", first.port)) as asker:
        asker.sendall(b"POST /v1/tables/t/checkpoints HTTP/1.1\r\nHost: t\r\n\r\n")
        assert first.request("GET", "/v1/tables/t/checkpoints").status == 200
        first.stop()
    second.process.send_signal(signal.SIGCONT)
    first.start()
    np.testing.assert_array_equal(table.lookup(IDS), -STEP)
