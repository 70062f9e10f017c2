"""Time a training step under autoshard's plan, by turns with DDP, tensor parallelism and FSDP2.

    plait run -n 2 --bind benchmarks/autosharding.py [mlp] [transformer] [distilbert]

All run on plait, on two ranks of one thread, with the same whole batch and plain SGD.
`--solve` times `autoshard` itself on a transformer of 12 layers, tracing included.
"""

import argparse
import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import plait
import plait.torch

WIDTH, HEAD = 512, 64
COLUMNS = ("q", "k", "v", "up", "q_lin", "k_lin", "v_lin", "lin1")
ROWS = ("o", "down", "out_lin", "lin2")


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.first, self.second, self.mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.first(x)
        heads = (f(y).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


def build(name: str, tokens: int, layers: int = 2) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    shape = (2, tokens // 2) if tokens < 256 else (tokens // 128, 128)
    if name == "distilbert":
        from transformers import AutoModel

        module = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
        return module, torch.randint(1000, 20000, shape)
    kind = Mlp if name == "mlp" else Block
    return nn.Sequential(*(kind() for _ in range(layers))), torch.randn(*shape, WIDTH)


def rivals(module: nn.Module, mesh: DeviceMesh) -> dict[str, nn.Module]:
    split, sharded = copy.deepcopy(module), copy.deepcopy(module)
    styles = dict.fromkeys(COLUMNS, ColwiseParallel) | dict.fromkeys(ROWS, RowwiseParallel)
    names = [name for name, _ in module.named_modules()]
    plan = {n: styles[n.rpartition(".")[2]]() for n in names if n.rpartition(".")[2] in styles}
    for layer in sharded if isinstance(sharded, nn.Sequential) else sharded.transformer.layer:
        fully_shard(layer, mesh=mesh)
    return {
        "DDP": nn.parallel.DistributedDataParallel(copy.deepcopy(module)),
        "TP": parallelize_module(split, mesh, plan),
        "FSDP2": fully_shard(sharded, mesh=mesh),
    }


def stepper(module: nn.Module, x: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(module.parameters(), 1e-4, foreach=False)

    def step() -> None:
        optimizer.zero_grad()
        y = module(x)
        getattr(y, "last_hidden_state", y).square().mean().backward()
        optimizer.step()

    return step


def compare(name: str, tokens: int, mesh: DeviceMesh, seconds: float) -> str:
    g, (module, x) = plait.torch.group(), build(name, tokens)
    plan, own = plait.torch.autoshard(module, x, mesh), x.chunk(g.size)[g.rank]
    steps = {"plan": stepper(plan.apply(module), x)}
    steps |= {n: stepper(each, x if n == "TP" else own) for n, each in rivals(module, mesh).items()}
    times: dict[str, list[float]] = {rival: [] for rival in steps}
    while len(times["plan"]) < 4 or sum(map(sum, times.values())) < seconds:
        for rival, step in steps.items():
            g.barrier()
            start = time.perf_counter()
            step()
            times[rival].append(g.allreduce(np.array([time.perf_counter() - start]), op="max")[0])
    ours, *theirs = (statistics.median(each[1:]) * 1e3 for each in times.values())
    chosen = ", ".join(f"{n} {each}" for each, n in Counter(plan.layers.values()).most_common())
    cells = " | ".join(f"{each:.1f}" for each in (ours, *theirs))
    return f"| {name} | {tokens} | {cells} | {ours / min(theirs):.2f} | {chosen} |"


def work(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("plait")
    mesh = DeviceMesh("cpu", list(range(dist.get_world_size())))
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    if options.solve:
        module, x = build("transformer", 2048, layers=12)
        whole = sum(parameter.nbytes for parameter in module.parameters())
        for limit in (None, None, int(0.7 * whole)):
            start = time.perf_counter()
            plait.torch.autoshard(module, x, mesh, memory_limit=limit)
            say(f"12 layers, memory limit {limit}: {time.perf_counter() - start:.1f} s")
    else:
        say("| Model | Tokens | Plan, ms | DDP | TP | FSDP2 | Plan over the best | Layers |")
        for name in options.models or ["mlp", "transformer", "distilbert"]:
            for tokens in options.tokens:
                say(compare(name, tokens, mesh, options.seconds), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 2048])
    parser.add_argument("--seconds", type=float, default=10, help="for each row, at least")
    parser.add_argument("--solve", action="store_true")
    work(parser.parse_args())


if __name__ == "__main__":
    main()
