"""`use_adasum` under Trainer, accelerate and Lightning, against a loop written by hand."""

import copy
import logging
import os
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from support.adasum import tree
from support.errors import raises
from torch import nn
from torch.utils.data import DataLoader

import plait
from plait.torch import use_adasum

STEPS, ACCUMULATED, CLIP, RATE = 4, 2, 0.3, 0.01
ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))  # two steps an epoch


class Net(nn.Module):
    """Its loss depends on a buffer, leaves a layer unused on one rank, and overflows there once."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("shift", torch.zeros(4))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        y = self.first(x - self.shift)
        y = self.second(y.tanh()) if dist.get_rank() or self.calls < 5 else y
        self.shift = (self.shift + x.mean(0)) / 2
        return (y.float() - 1).square().mean() * (1e9 if dist.get_rank() and self.calls == 3 else 1)


def adam(model):
    optimizer = torch.optim.Adam(model.parameters(), RATE, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def by_hand(model, batches, loss_of, scaler, schedules_skipped=False):
    """`loss_of` gets a batch and all those of its step."""
    optimizer, scheduler = adam(model)
    assert len(batches) == STEPS * ACCUMULATED
    for start in range(0, len(batches), ACCUMULATED):
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)
        optimizer.zero_grad()
        for batch in (together := batches[start : start + ACCUMULATED]):
            (loss_of(model, batch, together) * scaler).backward()
        gradients = [p.grad.div_(scaler) for p in model.parameters() if p.grad is not None]
        overflows = torch.tensor(sum(not each.isfinite().all() for each in gradients))
        dist.all_reduce(overflows)
        if overflows:
            scaler /= 2
        else:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            old = [parameter.detach().clone() for parameter in model.parameters()]
            optimizer.step()
            for parameter, before in zip(model.parameters(), old, strict=True):
                deltas = [torch.empty_like(before) for _ in range(2)]
                dist.all_gather(deltas, parameter.data - before)
                parameter.data = before + torch.tensor(tree(deltas)).float()
        if schedules_skipped or not overflows:
            scheduler.step()
    return model


def in_float16(model, batch, _):
    with torch.autocast("cpu", torch.float16):
        return model(batch) / ACCUMULATED


def assert_right(whole, resumed, expected):
    values = [list(model.parameters()) for model in (whole, resumed, expected)]
    torch.testing.assert_close(values[0], values[2], rtol=0, atol=RATE / 1000)
    torch.testing.assert_close(values[1], values[0], rtol=0, atol=0)


def under_accelerate(folder):
    from accelerate import Accelerator

    def run(first, batches):
        accelerator = Accelerator(
            cpu=True,
            mixed_precision="fp16",
            gradient_accumulation_steps=ACCUMULATED,
        )
        # As on a GPU, which is where accelerate makes one.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 256)
        use_adasum(accelerator)
        optimizer, _ = adam(net := Net())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)  # it steps once a rank
        optimizer, model, scheduler, loader = accelerator.prepare(
            optimizer, net, scheduler, DataLoader(ROWS, 2)
        )
        if first:
            accelerator.load_state(folder)
        for epoch in range(first, 2):
            for batch in loader:
                batches.append(batch)
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), CLIP)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            if epoch == 0:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        assert accelerator.scaler.get_scale() == 128
        with raises(plait.UsageError, "before"):
            use_adasum(accelerator)
        return net

    whole = run(0, batches := [])
    assert_right(whole, run(1, []), by_hand(Net(), batches, in_float16, 256))

    # A rank's file from another step is not taken for this checkpoint's.
    if dist.get_rank():
        stale = torch.load(file := folder / "adasum_0_rank_1.pt")
        stale["plait_adasum"]["steps"] += 1
        torch.save(stale, file)
    assert not torch.equal(run(1, []).first.weight, whole.first.weight)

    use_adasum(accelerator := Accelerator(cpu=True))
    with raises(plait.UsageError, "twice"):
        use_adasum(accelerator)
    with raises(plait.UsageError, "accelerator.prepare"):
        accelerator.backward(accelerator.prepare(Net())(ROWS))
    with raises(plait.UsageError, "plain one"):
        accelerator.prepare(plait.torch.AdasumOptimizer(adam(Net())[0]))

    # An optimizer that skips `prepare` must not let the ranks drift apart.
    use_adasum(accelerator := Accelerator(cpu=True))
    layer = nn.Linear(1, 1)
    model, _ = accelerator.prepare(layer, torch.optim.SGD([layer.weight], 0.1))
    accelerator.backward(model(torch.ones(1)).sum() * (1 + dist.get_rank()))
    assert (layer.weight.grad.item(), layer.bias.grad.item()) == (1 + dist.get_rank(), 1.5)


def under_trainer(folder):
    from accelerate.state import AcceleratorState
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    start = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2))
    texts = [  # with unequal numbers of labels
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < row % 7, -100)}
        for row, ids in enumerate(torch.randint(20, (24, 8)))
    ]

    def run(checkpoint, batches):
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            bf16=True,
            ddp_static_graph=True,
            max_steps=STEPS,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=ACCUMULATED,
            max_grad_norm=CLIP,
            disable_tqdm=True,
        )
        model = copy.deepcopy(start)
        model.register_forward_pre_hook(
            lambda _, __, given: batches.append(given), with_kwargs=True
        )
        trainer = Trainer(model, arguments, train_dataset=texts, optimizers=adam(model))
        use_adasum(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
        return model

    def per_own_token(model, batch, together):
        count = sum((each["labels"][:, 1:] != -100).sum() for each in together)
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch | {"num_items_in_batch": count}).loss

    whole = run(None, batches := [])
    resumed = run(str(folder / "checkpoint-2"), [])
    assert_right(whole, resumed, by_hand(copy.deepcopy(start), batches, per_own_token, 1))


def under_lightning(folder):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Automatic(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.batches = Net(), []

        def training_step(self, batch):
            self.batches.append(batch)
            return self.net(batch)

        def configure_optimizers(self):
            optimizer, scheduler = adam(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    class Manual(Automatic):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.net.first(batch).square().mean())
            self.optimizers().step()

    def trainer_for(epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            enable_checkpointing=False,
            **quiet | options,
        )
        use_adasum(trainer)
        return trainer

    def run(epochs, checkpoint=None):
        trainer = trainer_for(
            epochs,
            plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256)),
            accumulate_grad_batches=ACCUMULATED,
            gradient_clip_val=CLIP,
        )
        trainer.fit(module := Automatic(), DataLoader(ROWS, 2), ckpt_path=checkpoint)
        if epochs == 1:
            trainer.save_checkpoint(folder / "first.ckpt")
        return module

    whole, _ = run(2), run(1)
    expected = by_hand(Net(), whole.batches, in_float16, 256, schedules_skipped=True)
    assert_right(whole, run(2, folder / "first.ckpt"), expected)
    adam(Net())[0].load_state_dict(torch.load(folder / "first.ckpt")["optimizer_states"][0])

    # As "ddp_spawn" does. Averaged gradients would be refused.
    pickle.loads(pickle.dumps(trainer_for(1))).fit(module := Manual(), DataLoader(ROWS, 4))
    assert type(module.optimizers().optimizer).__name__ == "Adasum"
    dist.broadcast(first := module.net.first.weight.detach().clone(), 0)
    assert torch.equal(first, module.net.first.weight)
    assert not torch.equal(first, Net().first.weight)


@pytest.mark.processes
@pytest.mark.timeout(300)
def test_one_line_gives_adasum_and_resumes_exactly(ranks, tmp_path):
    """In one test, so that one worker imports them."""
    import lightning  # noqa: F401
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    def work(_):
        os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
        os.environ.update(TORCHELASTIC_RUN_ID="test")  # or Lightning starts processes itself
        logging.disable(logging.INFO)
        for check in (under_accelerate, under_trainer, under_lightning):
            check(tmp_path / check.__name__)

    ranks(2, "gloo").run(work, patience=280)


def test_it_imports_no_framework(ranks):
    def work(_):
        for name in (names := ("accelerate", "transformers", "lightning", "pytorch_lightning")):
            sys.modules[name] = None  # importing it now fails
        for name in [name for name in sys.modules if name.startswith("plait.torch._adasum")]:
            del sys.modules[name]
        from plait.torch._adasum import frameworks

        with raises(plait.UsageError, "not Linear", "AdasumOptimizer"):
            frameworks.use_adasum(nn.Linear(1, 1))
        assert not any(map(sys.modules.get, names))

    ranks(1).run(work)
