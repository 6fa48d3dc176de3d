"""The HTTP API, as curl or another language would use it."""

import json

import numpy as np
import pytest
import safetensors.numpy
from servers import free_ports

import embank

AWKWARD = [0, -1, -2, -3, 2**53, 2**53 + 1, -(2**63), 2**63 - 1]
SAFETENSORS = {"Content_Type": "application/x-safetensors"}
ZEROED = {"initializer": {"type": "constant"}, "optimizer": {"learningRate": 1}}


def test_any_node_keeps_every_id_apart_in_both_formats(cluster):
    first, second = cluster(2)
    rows = np.arange(16, dtype=np.float32).reshape(8, 2) / 3
    assert first.post("put", {"ids": [str(id) for id in AWKWARD], "values": rows.tolist()}).status == 200
    np.testing.assert_array_equal(np.float32(second.post("lookup", {"ids": AWKWARD}).json["values"]), rows)
    reply = second.post("lookup", safetensors.numpy.save({"ids": np.int64(AWKWARD)}), **SAFETENSORS)
    assert reply.headers["Content-Type"] == "application/x-safetensors"
    np.testing.assert_array_equal(safetensors.numpy.load(reply.body)["values"], rows)
    status = first.request("GET", "/v1/tables/t").json
    assert [shard["address"] for shard in status["shards"]] == [first.url, second.url]
    assert status["rows"] == 8 > max(shard["rows"] for shard in status["shards"])


def test_safetensors_takes_int32_and_scalars_in_its_metadata(serve):
    node = serve(shards=2, **ZEROED)
    bags = {"ids": np.int32([1, 2, 2, 3]), "offsets": np.int32([0, 0, 2])}
    gradients = {"gradients": np.float32([[9, 9], [2, 4], [8, 0]])}
    body = safetensors.numpy.save(
        bags | gradients, {"pooling": "mean", "learningRate": "0.5", "format": "np"}
    )
    assert safetensors.numpy.load(node.post("update", body, **SAFETENSORS).body) == {}
    assert node.post("lookup", {"ids": [1, 2, 3]}).json == {"values": [[-0.5, -1], [-2.5, -1], [-2, 0]]}
    reply = node.post(
        "lookup", safetensors.numpy.save(bags | {"weights": np.float32([2, 0, 1, 1])}), **SAFETENSORS
    )
    assert safetensors.numpy.load(reply.body)["values"].tolist() == [[0, 0], [-1, -2], [-4.5, -1]]


def test_a_long_reply_is_whole_and_its_errors_keep_their_status(serve):
    node = serve(dimension=48)
    ids, rows = np.arange(20_001), np.random.default_rng(0).random((20_001, 48), dtype=np.float32)
    node.connect().put(ids, rows)
    reply = node.post("lookup", safetensors.numpy.save({"ids": ids}), **SAFETENSORS)
    np.testing.assert_array_equal(safetensors.numpy.load(reply.body)["values"], rows)
    body = safetensors.numpy.save({"ids": ids + 1}, {"missing": "error"})
    assert node.post("lookup", body, **SAFETENSORS).problem == (404, "RowNotFound")


def test_an_invalid_request_is_explained_and_changes_no_shard(cluster):
    node, _ = cluster(2)
    ids, rows = list(range(8)), [[1, 1]] * 8
    for route, body, explanation in [
        ("put", {"ids": ids, "values": rows[1:]}, "7 rows for 8 ids"),
        ("put", {"ids": ids, "values": [[1, 1, 1]] * 8}, "dimension is 2"),
        ("put", {"ids": ids, "values": [*rows[1:], [1]]}, "row 7 has 1 numbers"),
        ("put", {"ids": ids, "values": [*rows[1:], [1, 1e39]]}, "range"),
        ("put", {"ids": [*ids[1:], 2**63], "values": rows}, "int64"),
        ("put", {"ids": [*ids[1:], 1.5], "values": rows}, "int64"),
        ("put", {"ids": ids, "values": rows, "step": 1}, "put doesn't take step"),
        ("put", {"ids": ids, "value": rows}, "unknown field `value`"),
        ("update", {"ids": ids}, "gradients is required"),
        ("update", {"ids": ids, "gradients": rows, "learningRate": -1}, "learningRate"),
        ("update", {"ids": ids, "gradients": rows, "pooling": "sum"}, "need offsets"),
        ("update", {"ids": ids, "gradients": rows[:2], "offsets": [1, 2]}, "start at 0"),
        ("update", {"ids": ids, "gradients": rows[:3], "offsets": [0, 5, 4]}, "offsets[2]"),
        ("update", {"ids": ids, "gradients": rows[:2], "offsets": [0, 9]}, "8 ids"),
        ("lookup", {"ids": ids, "offsets": [0], "weights": [1]}, "1 weights for 8 ids"),
        ("lookup", {"ids": ids, "missing": "skip"}, "unknown variant"),
        ("lookup", b"[[1]]", "JSON object"),
        ("lookup", b'{"ids": ' + b"[" * 100_000, "invalid"),
        ("delete", b"", "JSON object"),
    ]:
        reply = node.post(route, body)
        assert reply.problem == (400, "InvalidRequest"), body
        assert explanation in reply.json["detail"]
    whole = {"ids": np.int64(ids), "values": np.float32(rows)}
    for body, explanation in [
        (safetensors.numpy.save(whole)[:-1], "invalid safetensors"),
        (safetensors.numpy.save(whole | {"values": np.float64(rows)}), "2-D F32"),
        (safetensors.numpy.save(whole | {"values": np.full((8, 2), np.nan, np.float32)}), "values[0][0]"),
        (json.dumps({"ids": ids}), "not safetensors"),
    ]:
        assert explanation in node.post("put", body, **SAFETENSORS).json["detail"]
    assert len(node.connect()) == 0


def test_refusals_are_problems_with_codes(serve):
    node = serve(dimension=4096)
    assert node.request("GET", "/v1/tables/other").problem == (404, "NotFound")
    assert node.request("GET", "/v2").problem == (404, "NotFound")
    assert node.request("GET", "/v1/tables/t/lookup").problem == (405, "MethodNotAllowed")
    assert node.post("lookup", {"ids": [1]}, Content_Type="text/csv").problem == (415, "UnsupportedMediaType")
    assert node.post("lookup", {"ids": [1]}, Embank_Epoch="soon").problem == (400, "InvalidRequest")
    assert node.post("lookup", {"ids": [1]}, Embank_Shard="1").problem == (421, "WrongShard")
    assert node.post("lookup", {"ids": [1]}, Origin="http://localhost:8000").problem == (403, "Forbidden")
    assert node.post("lookup", {"ids": [1] * 2**14}).problem == (413, "TooLarge")
    assert node.post("put", None, Content_Length=str(2**28 + 1)).problem == (413, "TooLarge")
    with pytest.raises(embank.InvalidArgument, match="256 MiB"):
        node.connect().put(np.arange(2**14), np.zeros((2**14, 4096), np.float32))


def test_a_repeated_key_applies_once_by_any_node(cluster):
    nodes = cluster(2, **ZEROED)
    body = {"ids": list(range(8)), "gradients": [[1, 1]] * 8}
    assert [node.post("update", body, Idempotency_Key="a/b").status for node in nodes] == [200, 200]
    assert nodes[0].post("update", body | {"learningRate": 2}, Idempotency_Key="a/b").problem == (
        422,
        "KeyReused",
    )
    assert nodes[0].post("lookup", {"ids": body["ids"]}).json["values"] == [[-1, -1]] * 8


def test_each_token_opens_only_its_own_routes(cluster):
    node = cluster(2, variables={"EMBANK_TOKEN": "a\n", "EMBANK_WRITE_TOKEN": "w", "EMBANK_READ_TOKEN": "r"})[
        1
    ]
    some = {"ids": list(range(8))}
    for method, path, body, first_allowed in [
        ("GET", "", None, "r"),
        ("POST", "/lookup", some, "r"),
        ("POST", "/prefetch", some, "r"),
        ("GET", "/checkpoints", None, "r"),
        ("POST", "/put", {"ids": [], "values": []}, "w"),
        ("POST", "/update", {"ids": [], "gradients": []}, "w"),
        ("POST", "/delete", some, "w"),
        ("POST", "/checkpoints?wait=true", None, "w"),
        ("DELETE", "/checkpoints/latest", None, "a"),
    ]:
        tokens = ["", "wrong", "r", "w", "a"]
        found = [
            node.request(method, f"/v1/tables/t{path}", body, Authorization=f"Bearer {t}").status
            for t in tokens
        ]
        refused = tokens.index(first_allowed)
        assert found[:refused] == [401, 401, 403, 403][:refused], path
        assert all(200 <= status < 300 for status in found[refused:]), path
    assert node.post("shards/1", {}, Authorization="Bearer w").status == 403
    assert node.request("GET", "/v1/tables").status == 401
    with pytest.raises(embank.PermissionDenied):
        node.connect(token="r").delete([1])


def test_a_peer_with_another_manifest_is_named(start, manifest):
    ports, nodes = free_ports(2), []
    peers = ",".join(f"http://127.0.0.1:{port}" for port in ports)
    for shard, port in enumerate(ports):
        path = manifest(shards=2, initializer={"seed": shard})
        nodes.append(start("-f", path, "--shard", shard, "--peers", peers, port=port).wait_until_ready())
    with pytest.raises(embank.InvalidArgument, match=r'shard 1.*"seed":1.*"seed":0'):
        nodes[0].connect()
