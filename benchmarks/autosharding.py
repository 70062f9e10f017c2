"""Time a language model's training step under autoshard's plan, by turns with plans made by hand.

    export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
    plait run -n 2 --bind benchmarks/autosharding.py --model distilbert/distilgpt2 --batch 8x128
    python benchmarks/netlab.py --hosts 2 --ranks-per-host 2 --mbit 1000 -- \\
        python benchmarks/autosharding.py --mesh 2x2

All run on plait, with one thread a rank and the same whole batch. malloc keeps what it frees, which
spares all of them page faults. `--memory` gives each one's peak instead, as the growth of a rank's
resident memory. `--limit` adds a plan under so many MiB.

A ratio moves by several percent from run to run. The plan loses where DDP is nearly ideal, as each
operator of a sharded module passes through Python.
"""

import argparse
import contextlib
import copy
import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from harness import emit, memory_mib, slowest_seconds
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM

import plait.torch

LIBC = ctypes.CDLL(None)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
STATES = {"adamw": 2, "sgd": 0}


def blocks_of(model: nn.Module) -> nn.ModuleList:
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))


def as_linear(layer: nn.Module, order: torch.Tensor | slice = slice(None)) -> nn.Linear:
    """GPT-2's layers hold their weights transposed, and torch's styles do not take them."""
    linear = nn.Linear(*layer.weight.shape, device="meta")
    linear.weight = nn.Parameter(layer.weight.detach().t()[order].contiguous())
    linear.bias = nn.Parameter(layer.bias.detach()[order].clone())
    return linear


def tensor_parallel(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """As Megatron-LM's, with the vocabulary and the loss, and attention if the heads divide."""
    ranks, config = mesh.size(), model.config
    for block in blocks_of(model):
        if config.model_type == "gpt2":
            attention, mlp = block.attn, block.mlp
            by_rank = torch.arange(3 * config.n_embd).view(3, ranks, -1).transpose(0, 1).flatten()
            attention.c_attn = as_linear(attention.c_attn, by_rank)
            attention.c_proj = as_linear(attention.c_proj)
            attention.split_size //= ranks
            mlp.c_fc, mlp.c_proj = as_linear(mlp.c_fc), as_linear(mlp.c_proj)
            columns, rows = ["attn.c_attn", "mlp.c_fc"], ["attn.c_proj", "mlp.c_proj"]
        else:
            columns, rows = ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]
            if config.num_key_value_heads % ranks == 0:
                columns += [f"self_attn.{name}_proj" for name in "qkv"]
                rows += ["self_attn.o_proj"]
        styles = {n: ColwiseParallel() for n in columns} | {n: RowwiseParallel() for n in rows}
        parallelize_module(block, mesh, styles)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = embedding.weight is head.weight
    parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate()))
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    head.weight = embedding.weight if is_tied else head.weight
    return model


def fsdp(model: nn.Module, mesh: DeviceMesh, regathers: bool) -> nn.Module:
    for each in (*blocks_of(model), model):
        fully_shard(each, mesh=mesh, reshard_after_forward=regathers and each is not model)
    return model


def by_hand(
    mesh: DeviceMesh,
) -> dict[str, tuple[Callable[[nn.Module], nn.Module], DeviceMesh | None]]:
    """What shards a copy of the model, and the mesh over which the batch is split."""
    flat = init_device_mesh("cpu", (mesh.size(),))
    ddp = nn.parallel.DistributedDataParallel
    ways = {
        "DDP": (
            lambda model: ddp(model, gradient_as_bucket_view=True, forward_sync_buffers=False),
            flat,
        ),
        "FSDP2": (lambda model: fsdp(model, flat, True), flat),
        "FSDP2, weights kept": (lambda model: fsdp(model, flat, False), flat),
        "TP": (lambda model: tensor_parallel(model, flat), None),
    }
    if mesh.ndim == 2:
        hosts, local = mesh["0"], mesh["1"]
        ways["HSDP"] = lambda model: fsdp(model, mesh, False), flat
        ways["TP in hosts, FSDP2 across"] = (
            lambda model: fsdp(tensor_parallel(model, local), hosts, False),
            hosts,
        )
    return ways


def stepper(
    model: nn.Module, tokens: torch.Tensor, name: str, optimizer_name: str
) -> Callable[[], None]:
    kind = torch.optim.AdamW if optimizer_name == "adamw" else torch.optim.SGD
    optimizer = kind(model.parameters(), 1e-5)

    def step() -> None:
        with loss_parallel() if name.startswith("TP") else contextlib.nullcontext():
            output = model(input_ids=tokens, labels=tokens, use_cache=False)
            loss = output.loss
            (loss.to_local() if isinstance(loss, DTensor) else loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_mib(build: Callable[[], Callable[[], None]]) -> float:
    gc.collect()
    LIBC.malloc_trim(0)
    before, step = memory_mib("VmRSS"), build()
    step()
    gc.collect()
    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    step()
    return plait.torch.group().allreduce(memory_mib("VmHWM") - before, op="max")


def work(options: argparse.Namespace) -> None:
    if options.memory:
        LIBC.mallopt(M_MMAP_THRESHOLD, 64 << 10)
    else:
        LIBC.mallopt(M_MMAP_MAX, 0)
        LIBC.mallopt(M_TRIM_THRESHOLD, -1)
    torch.set_num_threads(1)
    dist.init_process_group("plait")
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    shape = options.mesh or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=tuple(map(str, range(len(shape)))))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    model = copy.deepcopy(model)  # or its file's pages would count towards the first peak
    tokens = torch.randint(1000, 20000, options.batch, generator=torch.Generator().manual_seed(0))
    example = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    builders, planned = {}, {}

    def add(name: str, shard: Callable[[], nn.Module], over: DeviceMesh | None) -> None:
        own = tokens.chunk(over.size())[over.get_local_rank()] if over else tokens
        builders[name] = lambda: stepper(shard(), own, name, options.optimizer)

    for limit in [None, *options.limit]:
        start, states = time.perf_counter(), STATES[options.optimizer]
        plan = plait.torch.autoshard(
            model, example, mesh, memory_limit=limit and limit << 20, optimizer_states=states
        )
        planning = time.perf_counter() - start
        say(plan, flush=True)
        add(
            name := f"plan under {limit} MiB" if limit else "plan",
            lambda p=plan: p.apply(model),
            None,
        )
        planned[name] = {
            "planning_s": planning,
            "price_s": plan.seconds,
            "predicted_mib": plan.peak_bytes >> 20,
        }
    for name, (shard, over) in by_hand(mesh).items():
        if re.search(options.rivals, name):
            add(name, lambda shard=shard: shard(copy.deepcopy(model)), over)
    if options.memory:
        found = [{"peak_mib": peak_mib(build)} for build in builders.values()]
    else:
        steps, g = [build() for build in builders.values()], plait.torch.group()
        _, *turns = ([slowest_seconds(g, step) for step in steps] for _ in range(1 + options.turns))
        found = [{"step_s": statistics.median(each)} for each in zip(*turns, strict=True)]
    case = {
        "model": Path(options.model).name,
        "mesh": "x".join(map(str, shape)),
        "batch": "x".join(map(str, options.batch)),
        "optimizer": options.optimizer,
    }
    for name, figure in zip(builders, found, strict=True):
        if dist.get_rank() == 0:
            emit(**case, way=name, **figure, **planned.get(name, {}))
    dist.destroy_process_group()


def main() -> None:
    def shape(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split("x")))

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="GPT-2 or Llama")
    parser.add_argument("--batch", type=shape, default=(4, 128), help="sequences x tokens")
    parser.add_argument("--mesh", type=shape, help="such as 2x2")
    parser.add_argument("--optimizer", choices=STATES, default="adamw")
    parser.add_argument("--limit", type=int, nargs="*", default=[])
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--rivals", default="", help="a pattern of their names")
    parser.add_argument("--turns", type=int, default=5, help="after one to warm up")
    work(parser.parse_args())


if __name__ == "__main__":
    main()
