"""embank.torch.Optimizer with PyTorch's training tools, and saving and loading."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import embank
from embank.torch import Embedding, EmbeddingBag, Optimizer, _optimizer, load, save

IDS = 20
RULES = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def spec(rule="adagrad"):
    return {
        "dimension": 3,
        "optimizer": {"type": rule, "learningRate": 0.1},
        "caches": {"memory": {"rows": 4}},
    }


def rows_of(table):
    return table.lookup(torch.arange(IDS))


def batch(step, bags=8):
    return torch.randint(IDS, (bags, 3), generator=torch.Generator().manual_seed(step))


def loss_of(module, ids):
    return (module(ids) - 1).square().sum()


def twins(table, sparse=True):
    """Our bag and PyTorch's, each with its optimiser."""
    ours, plain = EmbeddingBag(table), nn.EmbeddingBag(IDS, 3, _weight=rows_of(table), sparse=sparse)
    rule = RULES[table.spec["optimizer"]["type"]]
    return (ours, Optimizer([ours])), (plain, rule(plain.parameters(), lr=0.1))


@pytest.mark.parametrize("rule", RULES)
def test_micro_batches_under_a_scheduler_equal_one_large_batch(open_table, rule):
    table = open_table(**spec(rule))
    sides = twins(table)
    for (module, optimizer), parts in zip(sides, (4, 1), strict=True):
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        for step in range(6):
            optimizer.zero_grad()
            for ids in batch(step).chunk(parts):
                loss_of(module, ids).backward()
            optimizer.step()
            scheduler.step()
    assert_close(rows_of(table), sides[1][0].weight.detach())


def test_modules_on_one_table_take_one_step_between_them(open_table):
    table = open_table(**spec())
    single, bag = Embedding(table), EmbeddingBag(table, "sum")
    optimizer, before = Optimizer([single, bag]), rows_of(table)
    (single(tensor([7, 7])).sum() + bag(tensor([[7]])).sum()).backward()
    optimizer.step()
    optimizer.step()
    assert_close(rows_of(table)[7], before[7] - 0.1)


def test_groups_have_their_own_rates_and_zero_grad_discards(open_table):
    first, second = (Embedding(open_table(name, **spec("sgd"))) for name in "ab")
    optimizer = Optimizer([{"params": [first], "lr": 0.5}, second])
    before = rows_of(first.table)
    first(tensor([1])).sum().backward()
    optimizer.zero_grad()
    optimizer.step(lambda: (first(tensor([0])) + second(tensor([0]))).sum().backward())
    assert_close((before - rows_of(first.table))[:2, 0], tensor([0.5, 0]))
    assert_close((before - rows_of(second.table))[:2, 0], tensor([0.1, 0]))


@pytest.mark.parametrize("clip", [None, nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_a_scaler_skips_an_overflow_and_clipping_sees_summed_gradients(open_table, clip):
    table = open_table(**spec("sgd"))
    sides, norms = twins(table, sparse=False), []
    for module, optimizer in sides:
        scaler = torch.amp.GradScaler("cpu")
        for step in range(5):
            before = rows_of(table)
            # The model's own zero_grad can't reach a table, so an overflow must not linger there.
            nn.Sequential(module).zero_grad()
            for ids in batch(step).chunk(2):
                scaler.scale(loss_of(module, ids) * (1e38 if step == 2 else 1)).backward()
            if clip:
                scaler.unscale_(optimizer)
                norms.append(clip(optimizer.param_groups[0]["params"], 0.9))
            scaler.step(optimizer)
            scaler.update()
            assert step != 2 or torch.equal(rows_of(table), before)
        assert scaler.get_scale() == 2**15
    assert_close(norms[:5], norms[5:], equal_nan=True)
    assert_close(rows_of(table), sides[1][0].weight.detach())


def test_one_gradient_that_is_not_finite_changes_no_table(open_table):
    first, second = (Embedding(open_table(name, **spec())) for name in "ab")
    optimizer = Optimizer([first, second])
    (first(tensor([0])) + second(tensor([0])) * torch.nan).sum().backward()
    with pytest.raises(embank.InvalidArgument, match="table b isn't finite"):
        optimizer.step()
    assert (len(first.table), len(second.table)) == (0, 0)


def test_the_gradient_of_an_empty_bag_may_be_anything(open_table):
    bag = EmbeddingBag(open_table(**spec("sgd")), "sum")
    optimizer, before = Optimizer(bag), rows_of(bag.table)
    (bag(tensor([1]), tensor([0, 0])) / tensor([[0], [1]])).nan_to_num().sum().backward()
    optimizer.step()
    assert_close(rows_of(bag.table)[1], before[1] - 0.1)


def test_a_failed_step_leaves_no_scale_behind(serve):
    node = serve(**spec("sgd"))
    module, other = Embedding(node.connect()), node.connect()
    optimizer, scaler, before = Optimizer(module), torch.amp.GradScaler("cpu"), rows_of(other)
    scaler.scale(module(tensor([0])).sum()).backward()
    other.restore(other.checkpoint().id)
    with pytest.raises(embank.RolledBack):
        scaler.step(optimizer)
    module.table.reconnect()
    scaler.scale(module(tensor([0])).sum()).backward()
    scaler.step(optimizer)
    assert_close(rows_of(other)[0], before[0] - 0.1)


def test_an_update_too_large_for_one_request_still_takes_one_step(serve, monkeypatch):
    monkeypatch.setattr(_optimizer, "PIECE_BYTES", 100)
    table = serve(**spec()).connect()
    sides = twins(table)
    for module, optimizer in sides:
        loss_of(module, batch(0, bags=50)).backward()
        optimizer.step()
    assert_close(rows_of(table), sides[1][0].weight.detach())


class Trainer:
    def __init__(self, table):
        self.model = nn.Sequential(EmbeddingBag(table), nn.Linear(3, 1))
        sparse, dense = Optimizer(self.model), torch.optim.Adam(self.model.parameters())
        self.steppers = (sparse, dense, torch.optim.lr_scheduler.MultiStepLR(sparse, [2, 6]))

    def train(self, steps):
        losses = []
        for step in steps:
            self.model.zero_grad()
            losses.append(loss_of(self.model, batch(step)))
            losses[-1].backward()
            for stepper in self.steppers:
                stepper.step()
        return [loss.item() for loss in losses]


@pytest.mark.parametrize("served", [False, True], ids=["in process", "three shards"])
def test_stopping_restoring_and_going_on_equals_an_unbroken_run(served, open_table, cluster, tmp_path):
    nodes = cluster(3, **spec("adam")) if served else []
    reach = nodes[1].connect if served else lambda: open_table(**spec("adam"))
    with reach() as table:
        trainer = Trainer(table)
        trainer.train(range(4))
        save(tmp_path / "run.pt", trainer.model, *trainer.steppers, step=4)
        unbroken = trainer.train(range(4, 9)), rows_of(table).tolist()
    for node in nodes:
        node.kill().start()
    with reach() as table:
        trainer = Trainer(table)
        step = load(tmp_path / "run.pt", trainer.model, *trainer.steppers)
        assert (trainer.train(range(step, 9)), rows_of(table).tolist()) == unbroken


def test_a_file_keeps_its_checkpoints_until_it_is_replaced(open_table, tmp_path):
    table = open_table(checkpoints={"keep": 1, "keepLocal": 1})
    model = Embedding(table)
    table.put([0], [[0, 0]])
    save(tmp_path / "best.pt", model)
    shutil.copy(tmp_path / "best.pt", tmp_path / "last.pt")
    for step in range(1, 4):
        table.put([0], [[step, step]])
        save(tmp_path / "last.pt", model, step=step)
        table.checkpoint()
    assert [saved.step for saved in table.checkpoints() if saved.name] == [None, 3]
    load(tmp_path / "best.pt", model)
    assert table.lookup([0]).tolist() == [[0, 0]]


def test_a_failed_save_or_load_loses_nothing(open_table, tmp_path):
    table, path = open_table(**spec()), tmp_path / "run.pt"
    trainer = Trainer(table)
    save(path, trainer.model, step=np.int64(3))
    trainer.train(range(2))
    rows = rows_of(table)
    with pytest.raises(FileNotFoundError):
        save(tmp_path / "absent" / "run.pt", trainer.model)
    trainer.steppers[2].unloadable = tmp_path
    with pytest.raises(embank.InvalidArgument, match="PosixPath"):
        save(path, trainer.model, *trainer.steppers)
    (checkpoint,) = table.checkpoints()
    with pytest.raises(RuntimeError, match="size mismatch"):
        load(path, nn.Sequential(EmbeddingBag(table), nn.Linear(3, 2)))
    with pytest.raises(embank.InvalidArgument, match="0 states besides the model's, not 3"):
        load(path, trainer.model, *trainer.steppers)
    (tmp_path / "cut.pt").write_bytes(path.read_bytes()[:200])
    with pytest.raises(embank.InvalidArgument, match="can't be loaded"):
        load(tmp_path / "cut.pt", trainer.model)
    table.delete_checkpoint(checkpoint.id)
    with pytest.raises(embank.NotFound, match=checkpoint.id):
        load(path, trainer.model)
    assert load(path, trainer.model, restore=False) == 3
    assert torch.equal(rows_of(table), rows)
