"""embank.torch's modules beside PyTorch's and TorchRec's own."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import embank
from embank.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, Prefetcher

IDS = 12
SPEC = {"dimension": 3, "optimizer": {"type": "sgd", "learningRate": 0.1}, "caches": {"memory": {"rows": 3}}}


@pytest.fixture(params=["here", "served"])
def table(request, open_table, cluster):
    return open_table(**SPEC) if request.param == "here" else cluster(3, **SPEC)[0].connect()


def rows_of(table):
    return table.lookup(torch.arange(IDS))


def coin():
    return bool(torch.rand(()) < 0.5)


def random_bags(bags):
    lengths = torch.randint(4, (bags,))
    return torch.randint(IDS, (int(lengths.sum()),)), torch.cat([tensor([0]), lengths.cumsum(0)])


def test_random_calls_match_pytorch(table):
    torch.manual_seed(0)
    for _ in range(200):
        mode = ["sum", "sum", "mean", "max", None][torch.randint(5, ())]
        options = {"padding_idx": 2 if coin() else None}
        ids, offsets = random_bags(int(torch.randint(1, 6, ())))
        if mode is None or coin():
            arguments = [torch.randint(IDS, (4, 3)).T, None]
        else:
            options["include_last_offset"] = coin()
            arguments = [ids, offsets if options["include_last_offset"] else offsets[:-1]]
        if coin():
            arguments = [None if array is None else array.int() for array in arguments]
        weights = torch.randn(arguments[0].shape, requires_grad=coin()) if mode == "sum" and coin() else None
        before = rows_of(table)
        dense = before.clone().requires_grad_()
        if mode is None:
            module = Embedding(table, **options)
            ours, plain = module(arguments[0]), nn.functional.embedding(arguments[0], dense, **options)
            plain = plain * (arguments[0] != (options["padding_idx"] or -1))[..., None]
        else:
            module = EmbeddingBag(table, mode, **options)
            ours = module(*arguments, weights)
            plain = nn.functional.embedding_bag(
                arguments[0], dense, arguments[1], mode=mode, per_sample_weights=weights, **options
            )
        assert_close(ours, plain)
        optimizer, upstream = Optimizer([module]), torch.randn_like(plain)
        learnt = [weights] if weights is not None and weights.requires_grad else []
        expected = torch.autograd.grad(plain, [dense, *learnt], upstream)
        ours.backward(upstream)
        assert_close([each.grad for each in learnt], list(expected[1:]))
        if coin():
            assert_close(optimizer.parameters()[0].grad.norm(), expected[0].norm())
        optimizer.step()
        assert_close(rows_of(table), before - 0.1 * expected[0])


def test_no_ids_and_empty_bags(table):
    none = tensor([], dtype=torch.int64)
    learnt = torch.ones(0, requires_grad=True)
    for module, arguments, shape in [
        (Embedding(table), [none], (0, 3)),
        (Embedding(table, padding_idx=0), [none.view(2, 0)], (2, 0, 3)),
        (EmbeddingBag(table), [none, none], (0, 3)),
        (EmbeddingBag(table), [none, tensor([0, 0])], (2, 3)),
        (EmbeddingBag(table, "sum"), [none, tensor([0]), learnt], (1, 3)),
        (EmbeddingBag(table, "max"), [none, tensor([0])], (1, 3)),
        (EmbeddingBag(table, padding_idx=0), [none.view(2, 0)], (2, 3)),
        (EmbeddingBag(table), [none.view(0, 5)], (0, 3)),
        (EmbeddingBag(table, include_last_offset=True), [none, tensor([0])], (0, 3)),
    ]:
        optimizer = Optimizer(module)
        for clip in (False, True):
            output = module(*arguments)
            assert_close(output, torch.zeros(shape))
            output.sum().backward()
            assert not clip or nn.utils.clip_grad_norm_(optimizer.parameters(), 1) == 0
            optimizer.step()
    optimizer.step()
    assert len(table) == 0


@pytest.mark.parametrize("padding", [0, -1, -(2**63)])
def test_padding_is_zeros_never_stored_and_left_out_of_a_mean(table, padding):
    bag, single = EmbeddingBag(table, padding_idx=padding), Embedding(table, padding)
    optimizer, (five, six) = Optimizer([bag, single]), table.lookup(tensor([5, 6]))
    ids = tensor([[5, padding, 6], [padding] * 3])
    assert_close(bag(ids), torch.stack([(five + six) / 2, torch.zeros(3)]))
    assert_close(single(ids)[0], torch.stack([five, torch.zeros(3), six]))
    (bag(ids).sum() + single(ids).sum()).backward()
    optimizer.step()
    assert len(table) == 2
    assert_close(table.lookup(tensor([5]), missing="error")[0], five - 0.15)


def test_callers_may_reuse_their_buffers_and_change_outputs(open_table):
    table = open_table(**SPEC)
    bags = EmbeddingBagCollection({"a": table, "b": table})
    optimizer, before = Optimizer(bags), rows_of(table)
    ids, upstream = tensor([[1]]), torch.ones(1, 3)
    outputs = bags({"a": ids, "b": ids + 1})
    ids += 5
    outputs["b"].mul_(2)
    torch.autograd.backward([outputs["a"], outputs["b"]], [upstream, upstream])
    upstream += 100
    optimizer.step()
    assert_close((before - rows_of(table))[:, 0], tensor([0, 0.1, 0.2] + [0] * 9))


def test_only_what_reaches_the_loss_is_trained(open_table):
    table = open_table(**SPEC)
    bags = EmbeddingBagCollection(
        {"used": table, "unused": table, "frozen": EmbeddingBag(table, freeze=True)}
    )
    optimizer = Optimizer(bags)
    outputs = bags({"used": tensor([1]), "unused": tensor([2]), "frozen": tensor([3])})
    (outputs["used"] * outputs["frozen"]).sum().backward()
    weights = torch.ones(1, 1, requires_grad=True)
    torch.autograd.grad(bags.features["used"](tensor([[4]]), None, weights).sum(), weights)
    with torch.inference_mode():
        assert not bags.features["used"](tensor([[5]])).requires_grad
    optimizer.step()
    assert len(table) == 1
    assert (list(bags.parameters()), bags.state_dict()) == ([], {})


def test_gradients_do_not_pile_up_without_an_optimizer(open_table):
    table = open_table(**SPEC)
    module = Embedding(table)
    for number in range(5):
        module(tensor([number])).sum().backward()
    Optimizer(module).step()
    assert len(table) == 1


def test_a_compiled_model_under_autocast_trains(open_table):
    table = open_table(**SPEC)
    model = nn.Sequential(EmbeddingBag(table, "sum"), nn.Linear(3, 1))
    optimizer, before = Optimizer(model), rows_of(table)
    with torch.autocast("cpu"):
        torch.compile(model, backend="eager")(tensor([[0, 1]])).sum().backward()
    optimizer.step()
    assert_close(rows_of(table)[0], before[0] - 0.1 * model[1].weight[0].bfloat16().float())


def test_bad_calls_are_named(open_table):
    table, ids = open_table(**SPEC), tensor([1, 2, 3])
    bags, learnt = EmbeddingBagCollection({"a": table, "b": table}), torch.ones(3, requires_grad=True)
    for call, message in [
        (lambda: Embedding(table)(ids.float()), "int64 or int32, not torch.float32"),
        (lambda: EmbeddingBag(table, "median"), "sum, mean or max"),
        (lambda: EmbeddingBag(table)(ids), "come with"),
        (lambda: EmbeddingBag(table)(ids[None], tensor([0])), "come with"),
        (lambda: EmbeddingBag(table)(ids, tensor([0]), torch.ones(2)), r"shape \(2,\)"),
        (lambda: EmbeddingBag(table)(ids, tensor([0, 4])), "last offset is 4"),
        (lambda: EmbeddingBag(table, padding_idx=1)(ids, tensor([0, 2, 1])), "offsets must rise"),
        (lambda: EmbeddingBag(table)(ids, tensor([0, -1]), learnt), "offsets must rise"),
        (lambda: EmbeddingBag(table, include_last_offset=True)(ids, tensor([0, 4])), "last offset"),
        (lambda: bags({"a": ids}), r"lacks the features \['b'\]"),
        (lambda: bags({"a": ids, "b": "x"}), "feature 'b'"),
        # Joined to a's, these offsets would look sound.
        (lambda: bags({"a": (ids, tensor([0])), "b": (ids, tensor([1]))}), "offsets must rise"),
        (lambda: bags({"a": (ids, tensor([0, 4])), "b": (ids, tensor([0]))}), "offsets"),
        (lambda: Optimizer(nn.Linear(1, 1)), "hold no Embedding"),
        (lambda: Optimizer([{"params": bags, "momentum": 0.9}]), "momentum"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            call()


@pytest.mark.parametrize("form", ["dict", "jagged", "weighted", "deduplicated"])
def test_a_collection_matches_torchrec(form, start, manifest):
    import torchrec

    torch.manual_seed(0)
    node = start("-f", manifest("ab", **SPEC), manifest("c", **SPEC | {"dimension": 2})).wait_until_ready()
    tables, weighted = {name: node.connect(name) for name in ("ab", "c")}, form == "weighted"
    mode = "sum" if weighted else "mean"
    features = {"a": tables["ab"], "b": tables["ab"], "c": EmbeddingBag(tables["c"], mode)}
    ours = EmbeddingBagCollection(features, is_weighted=weighted)
    configs = [
        torchrec.EmbeddingBagConfig(IDS, 3, "ab", feature_names=["a", "b"]),
        torchrec.EmbeddingBagConfig(
            IDS, 2, "c", feature_names=["c"], pooling=torchrec.PoolingType[mode.upper()]
        ),
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    theirs.load_state_dict(
        {f"embedding_bags.{name}.weight": rows_of(table) for name, table in tables.items()}
    )
    optimizers = Optimizer(ours), torch.optim.SGD(theirs.parameters(), lr=0.1)
    keys = ["c", "other", "a", "b"]
    for _ in range(5):
        ids, offsets = random_bags(4 * 5)
        more = {}
        if form == "deduplicated":
            more = {
                "stride_per_key_per_rank": [[4], [6], [3], [7]],
                "inverse_indices": (keys, torch.randint(3, (4, 8))),
            }
        batch = torchrec.KeyedJaggedTensor(keys, ids, torch.rand(len(ids)), offsets.diff(), **more)
        expected = theirs(batch)
        if form == "dict":
            found = ours({key: (batch[key].values(), batch[key].offsets()[:-1]) for key in keys})
            values = torch.cat(list(found.values()), dim=1)
        else:
            found = ours(batch)
            values = found.values()
        assert list(found.keys()) == expected.keys()
        assert_close(values, expected.values())
        (values.sin().sum() + expected.values().sin().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, table in tables.items():
        assert_close(rows_of(table), theirs.embedding_bags[name].weight.detach())


def test_a_collection_asks_each_table_once_and_all_at_the_same_time(start, manifest):
    node = start("-f", manifest("a"), manifest("b"), manifest("c")).wait_until_ready()
    all_arrived, asked = threading.Barrier(3, timeout=30), []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            reply = node.request(self.command, self.path, body, Content_Type="application/x-safetensors")
            self.send_response(reply.status)
            self.end_headers()
            self.wfile.write(reply.body)

        def do_POST(self):
            asked.append(self.path.split("/", 3)[3])
            all_arrived.wait()
            self.do_GET(self.rfile.read(int(self.headers["Content-Length"])))

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        a, b, c = (
            embank.connect(f"http://127.0.0.1:{proxy.server_port}", name, patience=0) for name in "abc"
        )
        bags = EmbeddingBagCollection({"a.1": a, "a.2": EmbeddingBag(a, "mean"), "b": b, "items": c})
        optimizer = Optimizer(bags)
        outputs = bags(dict.fromkeys(bags.features, tensor([[1, 2]])))
        assert_close(outputs["a.1"], 2 * outputs["a.2"])
        sum(outputs.values()).sum().backward()
        optimizer.step()
        proxy.shutdown()
    assert sorted(asked) == [f"{name}/{route}" for name in "abc" for route in ("lookup", "update")]


def test_a_prefetcher_runs_ahead_and_changes_nothing(table, monkeypatch):
    module, asked, prefetch = Embedding(table), [], table.prefetch
    monkeypatch.setattr(table, "prefetch", lambda ids: asked.append(prefetch(ids)))
    optimizer, before = Optimizer(module), rows_of(table)
    loader = torch.utils.data.DataLoader([7] * 10, batch_size=2)
    batches = Prefetcher(loader, lambda ids: {module: ids}, depth=2)
    for step, ids in enumerate(batches):
        assert len(asked) == min(step + 3, len(batches))
        rows = module(ids)
        assert_close(rows[0].detach(), before[7] - 0.2 * step)
        rows.sum().backward()
        optimizer.step()
    assert step == 4


def test_pytorch_stays_optional():
    program = "import embank, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
