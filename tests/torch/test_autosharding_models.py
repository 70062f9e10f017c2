"""`autoshard` on the models of Transformers."""

import contextlib
import copy
import io
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from support.cases import by_turns, naming
from support.sharded import SLOW, assert_matches, randomly_sharded, whole
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh

from plait.torch import autoshard

WORDS = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 6}
SIZES |= {"num_hidden_layers": 3, "initializer_range": 0.3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT2_NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_layer=3, n_embd=24, n_head=6, n_positions=32, **WORDS, **GPT2_NO_DROPOUT)
    ),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(num_key_value_heads=3, tie_word_embeddings=True, **SIZES, **WORDS)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **WORDS, **NO_DROPOUT)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(image_size=8, patch_size=4, num_labels=5, **SIZES, **NO_DROPOUT)
    ),
}
# Llama's norms and the causal loss compute in float32.
TOLERANCE = 2e-4


@pytest.fixture(autouse=True)
def imported_models():
    """Once for all forked ranks, and only in a worker that runs these tests."""
    return hf.GPT2LMHeadModel, hf.LlamaForCausalLM, hf.BertForMaskedLM, hf.ViTForImageClassification


def build(name):
    torch.manual_seed(0)
    return MODELS[name]().double()


def batch_for(name, rows, length=6):
    if name == "vit":
        return {
            "pixel_values": torch.randn(rows, 3, 8, 8).double(),
            "labels": torch.arange(rows) % 5,
        }
    tokens, mask = torch.randint(3, 37, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    mask[0, :2] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize(
    ("places", "names"),
    [
        ([[0, 1], [2, 3]], ["llama", "vit"]),
        ([0, 1], ["gpt2", "bert"]),
        pytest.param([[0, 1], [2, 3]], ["gpt2", "bert"], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_any_batch_in_either_mode(ranks, tmp_path, places, names):
    def work(_):
        mesh = DeviceMesh("cpu", places)
        for name in names:
            model, seed = build(name), list(MODELS).index(name)
            plan = autoshard(model, batch_for(name, 4), mesh, rates=SLOW)
            assert not plan.unknown, name
            both = plan.apply(model), randomly_sharded(model, mesh, seed, tmp_path)
            for turn, sharded in enumerate(both, names.index(name)):
                assert type(sharded) is type(model) and sharded.config.hidden_size == 24
                for rows, length, mode in by_turns([(3, 7, True), (1, 4, False)], turn):
                    with naming(f"{name}, {rows} by {length}"):
                        batch = batch_for(name, rows, length)
                        assert_matches(
                            model.train(mode), sharded.train(mode), **batch, tolerance=TOLERANCE
                        )

    ranks(torch.tensor(places).numel()).run(work, patience=110)


@pytest.mark.exhaustive  # the manual's program generates too
def test_generating_gives_the_tokens_of_one_process(ranks, tmp_path):
    def work(_):
        mesh = DeviceMesh("cpu", [0, 1])
        for seed, name in by_turns(enumerate(["gpt2", "llama"] * 2), among=3):
            model, prompts = build(name).eval(), batch_for(name, 1 + seed)
            del prompts["labels"]
            sharded = randomly_sharded(model, mesh, seed, tmp_path)
            for options in ({}, {"num_beams": 2}, {"do_sample": True}):
                torch.manual_seed(0)
                expected = model.generate(**prompts, max_new_tokens=4, **options)
                torch.manual_seed(dist.get_rank())
                assert sharded.generate(**prompts, max_new_tokens=4, **options).equal(expected)

    ranks(2).run(work, patience=110)


def test_training_saving_and_resuming_from_the_meta_device(ranks, tmp_path):
    def step(model, optimizer, batch):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    def assert_same_values(sharded, model):
        found = {name: whole(each) for name, each in sharded.named_parameters()}
        torch.testing.assert_close(found, dict(model.named_parameters()), atol=1e-5, rtol=0)

    def work(_):
        mesh, model, batch = DeviceMesh("cpu", [1, 0]), build("llama"), batch_for("llama", 4)
        sharded = autoshard(model, batch, mesh, rates=SLOW).apply(model)
        sharded.gradient_checkpointing_enable()
        with torch.device("meta"):
            empty = build("llama")
        pins = {"*.mlp.*_proj": "gather-on-use"}
        resumed = autoshard(empty, batch, mesh, rates=SLOW, pins=pins).apply(empty)
        assert 0.25 < whole(resumed.lm_head.weight).std() < 0.35 and resumed(**batch).loss < 20
        models = model, sharded, resumed
        optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-4) for each in models]
        for each, optimizer in zip(models[:2], optimizers, strict=False):
            step(each, optimizer, batch)
        saved, loaded = (
            dict(zip("mo", get_state_dict(models[i], optimizers[i]), strict=True)) for i in (1, 2)
        )
        dcp.save(saved, checkpoint_id=tmp_path / "step")
        dcp.load(loaded, checkpoint_id=tmp_path / "step")
        set_state_dict(
            resumed, optimizers[2], model_state_dict=loaded["m"], optim_state_dict=loaded["o"]
        )
        for each, optimizer in zip(models, optimizers, strict=True):
            step(each, optimizer, batch)
        assert_same_values(copy.deepcopy(sharded), model)
        resumed.save_pretrained(tmp_path / "model")
        assert_same_values(resumed, hf.LlamaForCausalLM.from_pretrained(tmp_path / "model"))
        assert_same_values(resumed, model)

    ranks(2).run(work, patience=110)


@pytest.mark.resources
def test_the_manuals_program_on_a_public_model(launch, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "autosharding.md").read_text(encoding="utf-8")
    [program] = re.findall(r"```python\n(.*?)\n```", page, re.DOTALL)

    def work(_):
        os.chdir(tmp_path)
        torch.set_num_threads(1)
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec(program, {})
        return printed.getvalue()

    first, second = launch(2, start="fork", join=False).run(work, patience=110)
    assert first == second and "column" in first and "tensor([[2000, 2001" in first
    assert (tmp_path / "tuned" / "model.safetensors").exists()
