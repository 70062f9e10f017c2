"""Each rank's state of an AdasumOptimizer, through torch.distributed.checkpoint."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

from plait.torch import AdasumOptimizer

SAVED = Path(__file__).parents[1] / "formats" / "saved"


class CountingAdam(torch.optim.Adam):
    """Its state also has a value that is no tensor."""

    def step(self, closure=None):
        super().step(closure)
        for state in self.state.values():
            state["count"] = int(state["step"])


def fresh():
    model = nn.Linear(3, 2)
    return model, AdasumOptimizer(CountingAdam(model.parameters()))


def state_of(rank):
    """It differs by rank in every entry."""
    model = nn.Linear(3, 2)
    optimizer = CountingAdam(model.parameters())
    for _ in range(2 + rank):
        model(torch.arange(3.0) + rank).sum().backward()
        optimizer.step()
    return optimizer.state_dict()


def trained():
    model, optimizer = fresh()
    optimizer.load_state_dict(state_of(dist.get_rank()))
    return model, optimizer


def assert_holds(optimizer, rank):
    assert_close(optimizer.optimizer.state_dict()["state"], state_of(rank)["state"], rtol=0, atol=0)


def resumed(folder, options=None):
    model, optimizer = fresh()
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    return optimizer


def test_every_rank_resumes_on_any_number_of_ranks(ranks, tmp_path):
    forms = {
        "nested": None,
        "flat": StateDictOptions(flatten_optimizer_state_dict=True),
        "offloaded": StateDictOptions(cpu_offload=True),
    }

    def save(_):
        for name, options in forms.items():
            state = get_optimizer_state_dict(*trained(), options=options)
            dcp.async_save(state, checkpoint_id=tmp_path / name).result()
        dcp.save({"optimizer": trained()[1]}, checkpoint_id=tmp_path / "whole")

    def load(_):
        source = dist.get_rank() % 3
        for name, options in forms.items():
            assert_holds(resumed(tmp_path / name, options), source)
        model, optimizer = fresh()
        get_optimizer_state_dict(model, optimizer)  # it makes the state to load into
        dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path / "whole")
        assert_holds(optimizer, source)
        for options in (None, StateDictOptions(full_state_dict=True)):
            model, optimizer = fresh()
            converted = torch.load(tmp_path / "one.pt")
            set_optimizer_state_dict(model, optimizer, converted, options=options)
            assert_holds(optimizer, source)

    (job := ranks(3)).run(save)
    dcp_to_torch_save(tmp_path / "nested", tmp_path / "one.pt")
    for each in (job, ranks(2, "gloo"), ranks(5)):
        each.run(load)


def test_a_state_of_one_rank_goes_to_all(ranks, tmp_path):
    def work(_):
        model = nn.Linear(3, 2)
        (plain := CountingAdam(model.parameters())).load_state_dict(state_of(7))
        state = get_optimizer_state_dict(model, plain)
        dcp.save(state, checkpoint_id=tmp_path)
        assert_holds(resumed(tmp_path), 7)

        for broadcasts in (False, True):
            model, optimizer = fresh()
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
            given = {} if broadcasts and dist.get_rank() else state
            set_optimizer_state_dict(model, optimizer, given, options=options)
            assert_holds(optimizer, 7)

    ranks(2).run(work)


@pytest.mark.parametrize("version", [1, 2])
def test_saved_files_open_on_every_rank(ranks, version):
    def work(_):
        saved = torch.load(SAVED / f"adasum-optimizer-{version}.pt")
        assert saved["plait_adasum"]["version"] == version
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).double()
        optimizer = AdasumOptimizer(torch.optim.Adam(model.parameters()))
        optimizer.load_state_dict(saved)
        expected = torch.load(SAVED / "adasum-optimizer-1.pt")["state"]
        assert_close(optimizer.optimizer.state_dict()["state"], expected, rtol=0, atol=0)

    ranks(2).run(work)


def test_a_gathered_state_gives_each_rank_its_own(ranks):
    """As in Lightning's checkpoints. It is from three ranks, whose momentum was 1, 2 and 3."""

    def work(_):
        parameter = nn.Parameter(torch.zeros(2))
        optimizer = AdasumOptimizer(torch.optim.SGD([parameter], 1.0))
        optimizer.load_state_dict(torch.load(SAVED / "adasum-gathered-2.pt"))
        return optimizer.state[parameter]["momentum_buffer"][0].item()

    assert ranks(4).run(work) == [1, 2, 3, 1]
