"""A sharded module computes what the plain one does, under plans that are drawn at random."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from support.cases import by_turns, naming
from support.errors import raises
from support.sharded import SLOW, assert_matches, randomly_sharded, whole
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import plait
from plait.torch import autoshard
from plait.torch.autosharding.moves import mesh_of
from plait.torch.autosharding.splits import TERM, Cut

MESHES = {"3": [2, 0, 1], "2x2": [[3, 1], [0, 2]]}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, gradient):
        return -gradient


def writes_through_a_view(x):
    y = x * 1
    row, flat = y[0], y.view(-1)
    row.mul_(2)
    y[:, 1] = y[:, 0] + 1
    y += 3
    flat[::5] = 0
    y.reshape(-1)[1] = 7
    return y, row, flat


def writes_to_a_copy(x):
    y = x * 1
    copy = y.transpose(0, 1).contiguous()
    copy += 1
    plain = torch.zeros(x.shape, dtype=x.dtype)
    plain += functional.relu(copy, inplace=True).transpose(0, 1)
    y.mT.reshape(-1).zero_()
    return y, plain.unsqueeze_(0), (y + 1).unsqueeze_(1).squeeze_(1)


def attends(x):
    q = x.unflatten(-1, (6, 2)).transpose(1, 2)
    mask = torch.arange(len(x) * 16).view(-1, 1, 4, 4) % 3 > 0
    attend = functional.scaled_dot_product_attention
    return attend(q, q[:, :3], q[:, 3:], mask, enable_gqa=True), attend(q, q, q, is_causal=True)


def classifies(x):
    targets = torch.arange(len(x) * 4).view(-1, 4) % 13 - 1
    loss = functional.cross_entropy
    return (
        loss(x.reshape(-1, 12), targets.view(-1), ignore_index=-1),
        loss(x.transpose(1, 2), targets, ignore_index=-1, reduction="none"),
        loss(x.mT, targets, ignore_index=-1, label_smoothing=0.1),
    )


# Each takes a batch of 4 by 12 matrices.
CASES = {
    "pointwise": lambda x: (1 - x.sin() / (2 + x[:, :1] ** 2), torch.where(x > 0, x, 2.0 * x[0])),
    "views": lambda x: (x.reshape(-1, 3, 4).flatten(1), x[:, None].expand(-1, 2, -1, -1).squeeze()),
    "merged": lambda x: x.reshape(-1, 12).tanh().view_as(x).permute(2, 0, 1).flatten(0, 1).T,
    "indices": lambda x: (x[..., ::2], x[-1], x[:, torch.tensor([2, 0])], x[x > 0], x[:9, None, 1]),
    "pieces": lambda x: (torch.cat(x.chunk(3, -1)[::-1], 1), torch.stack(x.unbind(1), dim=-1)),
    "sums": lambda x: (x.sum(), x.mean((0, 2)), x.mean(-1, keepdim=True), x.amax(1), x.sum(0)),
    "norms": lambda x: (functional.layer_norm(x, [12]), x.softmax(1), functional.pad(x, (1, 2))),
    "products": lambda x: (x @ x.mT, x[0].t() @ x, x.new_ones(4, 4) @ x.type_as(x)),
    "no rule": lambda x: (x.sort(0).values, x.cumprod(-1), x * float(x.detach().max())),
    "custom Function": lambda x: Reversed.apply(x) * x,
    "writes through a view": writes_through_a_view,
    "writes to a copy": writes_to_a_copy,
    "attention": attends,
    "cross entropy": classifies,
}


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.embed, self.mix = nn.Embedding(5, 6, padding_idx=3), nn.Linear(6, 12)
        self.function = function

    def forward(self, tokens):
        return self.function(self.mix(self.embed(tokens)))


@pytest.mark.parametrize("name", MESHES)
def test_each_kind_of_operator(ranks, tmp_path, name):
    def work(_):
        torch.manual_seed(0)
        mesh, batches = DeviceMesh("cpu", MESHES[name]), (1, 2, 5, 6)
        for number, (case, function) in enumerate(CASES.items()):
            # The other mesh gets the other pair. Each has a plan that overlaps, by its odd seed.
            for place in itertools.chain(*by_turns([(0, 3), (1, 2)], number + mesh.ndim)):
                module, seed = Around(function).double(), len(batches) * number + place
                with naming(f"{case}, a batch of {batches[place]}, seed {seed}"):
                    sharded = randomly_sharded(module, mesh, seed, tmp_path)
                    assert_matches(module, sharded, torch.randint(5, (batches[place], 4)))

    ranks(torch.tensor(MESHES[name]).numel()).run(work, patience=100)


def test_every_move_gives_each_rank_its_part(ranks):
    def work(_):
        mover = mesh_of(DeviceMesh("cpu", [[[0, 1], [2, 3]]] * 1)).mover
        grid, rng, full = mover.grid, random.Random(0), torch.arange(120.0).view(10, 12)

        def draw(*others):
            blocks = rng.choice([5, 10, 2]), rng.choice([3, 4, 6])
            return grid.split(rng.choices([None, *map(Cut, (0, 1), blocks), *others], k=3))

        def part(split):
            rows, columns = (grid.extent(full.shape[i], i, split, mover.place) for i in (0, 1))
            return full[list(rows)][:, list(columns)]

        for source, target in ((draw(TERM), draw()) for _ in range(150)):
            terms = part(source) / 2 ** source.count(TERM)
            assert mover.move(terms, (10, 12), source, target).equal(part(target)), (source, target)

    ranks(4).run(work)


class TwoShifts(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.ones(4)) for _ in range(2))

    def forward(self, x):
        return x * (self.a + self.b)


def test_gradients_accumulate_apart_though_autograd_gives_one_tensor(ranks, tmp_path):
    def work(_):
        for seed in range(4):
            sharded = randomly_sharded(TwoShifts(), DeviceMesh("cpu", [0, 1]), seed, tmp_path)
            for _ in range(2):
                sharded(torch.ones(4)).sum().backward()
            assert [whole(each.grad).tolist() for each in sharded.parameters()] == [[2] * 4] * 2

    ranks(2).run(work)


def test_gathers_start_ahead_and_gradients_are_awaited_late(ranks):
    def work(_):
        mesh, events = DeviceMesh("cpu", [0, 1]), []
        module = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
        plan = autoshard(
            module, x := torch.ones(2, 4), mesh, rates=SLOW, pins={"*": "gather-on-use"}
        )
        sharded, on = plan.apply(module), mesh_of(mesh)
        on.overlaps, start = True, on.start
        sharded(x)  # it learns the order
        on.start = lambda task: events.append("start") or start(task)
        for layer in sharded:
            layer.register_forward_hook(lambda *_: events.append("used"))
            layer.weight.register_post_accumulate_grad_hook(lambda _: events.append("summed"))
        sharded(x).sum().backward()
        return " ".join(events)

    forward, backward = "start start used start used used", "start start summed start summed summed"
    assert ranks(2).run(work) == [f"{forward} {backward}"] * 2


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.first, self.is_reentrant = nn.Linear(6, 8), is_reentrant
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)

    def forward(self, x):
        return checkpoint(self.layer, self.first(x), use_reentrant=self.is_reentrant)


def test_checkpoints_and_torchs_own_layers(ranks, tmp_path):
    def work(_):
        torch.manual_seed(0)
        mesh, x = DeviceMesh("cpu", [0, 1]), torch.randn(3, 4, 6).double()
        image = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4))
        for seed, module in itertools.product(range(4), [Checkpointed(False), nn.GRU(6, 5), image]):
            sharded = randomly_sharded(module.double(), mesh, seed, tmp_path)
            for _ in range(2):  # the second starts its gathers ahead
                assert_matches(module, sharded, x)
            torch.testing.assert_close(list(sharded.buffers()), list(module.buffers()))
        with raises(plait.UsageError, "use_reentrant=False"):
            randomly_sharded(Checkpointed(True).double(), mesh, 0, tmp_path)(x)
        with raises(plait.UsageError, "saved alias"):
            randomly_sharded(Around(Reversed.apply), mesh, 0, tmp_path)(torch.ones(2, 4).long())

    ranks(2).run(work)


def test_dropout_agrees_among_replicas_and_differs_among_shards(ranks, tmp_path):
    def work(_):
        torch.manual_seed(dist.get_rank())
        module = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5))
        mesh, masks = DeviceMesh("cpu", [[0, 1], [2, 3]]), []
        for seed in range(6):
            sharded = randomly_sharded(module, mesh, seed, tmp_path)
            masks += [(sharded(torch.ones(4, 4)) == 0).tolist() for _ in range(2)]
            assert sharded.eval()(torch.ones(4, 4)).all()
        return masks

    first, *others = ranks(4).run(work)
    quarters = [tuple(row[i : i + 32]) for mask in first for row in mask for i in (0, 32)]
    assert all(each == first for each in others) and len(set(quarters)) == len(quarters)
