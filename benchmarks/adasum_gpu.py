"""Check Adasum's GPU kernels against the CPU's result, and time them against plain torch.

    python benchmarks/adasum_gpu.py

It needs the extra `cuda` and 10 GiB on a GPU. The exit status is 1 if a result is wrong, and 2 if
there is no such GPU. With TRITON_INTERPRET=1, the same checks run on the CPU with small tiles.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (it gives NumPy, and so the interpreter, the name bfloat16)
import torch
from torch import Tensor

from plait.torch._adasum.arithmetic import Arithmetic, PlainTorch, weights_of
from plait.torch._adasum.calls import FLOATS

try:
    import triton

    from plait.torch._adasum import kernels
except ModuleNotFoundError as error:
    print(f"{error}: the kernels need `pip install triton`", file=sys.stderr)
    sys.exit(2)

INTERPRETED = triton.knobs.runtime.interpret
if INTERPRETED:  # it is slow, and a few elements then reach every loop
    kernels.BLOCK, kernels.TILE = 4, 8
MANY = 6 if INTERPRETED else 5000
TURNS = 21
PRODUCT_ERROR = 1e-11
"""Of a sum in float64, over the product of the norms. A sum in float32 is far outside it."""


class Case(NamedTuple):
    name: str
    pairs: list[Tensor]
    """Each tensor's a and b, as two rows."""
    offset: int = 1
    """The elements before the first tensor, which no kernel may touch."""


def cases(dtype: torch.dtype) -> Iterator[Case]:
    def pair(size: int, scale: float = 1.0) -> Tensor:
        values = torch.rand(2, size, dtype=torch.float64) + 0.5
        return (values * torch.where(torch.rand(2, size) < 0.25, -1, 1) * scale).to(dtype)

    torch.manual_seed(0)
    block, tile, info = kernels.BLOCK, kernels.TILE, torch.finfo(dtype)
    yield Case("awkward sizes", [pair(n) for n in (1, 0, block - 1, block + 1, tile, tile + 1, 0)])
    yield Case("more tiles than a block", [pair(block * tile * 5 // 4)], offset=0)
    yield Case("many tensors", [pair(n) for n in torch.randint(block, [MANY]).tolist()])
    # The interpreter converts bfloat16's subnormal numbers wrongly.
    least = info.tiny * (256 if INTERPRETED and dtype == torch.bfloat16 else 1 / 4)
    scales = [least, min(info.max / 8, 1e150)]
    if dtype == torch.float64:
        scales += [2.0**-254, 2.0**-258]  # on both sides of the least squared norm
    zero, nan, infinite = pair(3), pair(3), pair(3)
    zero[0], nan[1, 2], infinite[0, 0] = 0, torch.nan, torch.inf
    yield Case("extreme values", [nan, zero, infinite, *(pair(3, scale) for scale in scales)])
    if dtype == torch.float16:  # the type that needs least memory for it
        yield Case("beyond 2^31 elements", [pair(tile + 3), pair(2)], offset=2**31 - 3)


def mismatch(what: str, actual: Tensor, expected: Tensor, bound: Tensor) -> Iterator[str]:
    actual, expected = actual.cpu().double(), expected.double()
    wrong = ~torch.where(
        expected.isfinite(), (actual - expected).abs() <= bound, ~actual.isfinite()
    )
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        yield (
            f"{int(wrong.sum())} of {wrong.numel()} {what} are wrong; "
            f"{list(at)} is {actual[at].item()!r}, and {expected[at].item()!r} on the CPU"
        )


def faults(case: Case, device: torch.device) -> Iterator[str]:
    """Each step is compared by itself, which allows tight bounds."""
    a, b = torch.cat(case.pairs, 1)
    sizes, expected = tuple(pair.shape[1] for pair in case.pairs), torch.empty_like(a)
    products = torch.zeros(len(sizes), 3, dtype=torch.float64)
    PlainTorch().measure(a, b, sizes, range(len(a)), products)
    PlainTorch().blend(a, b, sizes, range(len(a)), products, expected)

    # A tensor that no span reaches lies on each side. As between ranks, the spans cut anywhere.
    start, stop = case.offset, case.offset + len(a)
    fused = (start, *sizes, 1)
    cuts = start, start + len(a) // 10 + 1, stop
    spans = [range(*ends) for ends in itertools.pairwise(cuts)]
    borders = [start - 1, stop] if start else [stop]
    # One buffer is off the alignment that Triton compiles for where it can.
    x, y = (torch.empty(stop + 1 + k, dtype=a.dtype, device=device)[k:] for k in (0, 1))
    x[start:stop], y[start:stop], x[borders], y[borders] = a, b, 7, 7

    measured = torch.zeros(1 if INTERPRETED else 3, len(fused), 3, dtype=torch.float64).to(device)
    for run, span in itertools.product(measured, spans):
        kernels.Triton().measure(x, y, fused, span, run)
    if (measured.view(torch.int64) != measured[0].view(torch.int64)).any():
        yield "the products differ from run to run"
    norms = products[:, 1:].sqrt()
    bound = PRODUCT_ERROR * torch.cat([norms.prod(1, keepdim=True), products[:, 1:]], 1)
    yield from mismatch("products", measured[0, 1:-1], products, bound)

    settled = torch.nn.functional.pad(products, (0, 0, 1, 1)).to(device)
    for span, into in zip(spans, (x, y), strict=True):  # in place, on either side
        kernels.Triton().blend(x, y, fused, span, settled, into)
    blended = torch.cat([x[start : cuts[1]], y[cuts[1] : stop]])
    # One unit in the last place, and what a fused multiply-add changes where the terms cancel.
    info, weights = (
        torch.finfo(a.dtype),
        weights_of(products).repeat_interleave(torch.tensor(sizes), 0),
    )
    terms = (weights * torch.stack([a, b], 1)).abs().sum(1)
    bound = info.eps * expected.double().abs().clamp(min=info.tiny) + 2.0**-51 * terms
    yield from mismatch("elements", blended, expected, bound)
    if (x[borders] != 7).any() or (y[borders] != 7).any():
        yield "an element outside the spans was written"


def check(device: torch.device) -> bool:
    passed, module = True, torch.get_device_module(device)
    # Neither the default stream nor, with several GPUs, the current device.
    with module.stream(module.Stream(device) if device.type == "cuda" else None):
        module.set_device(0)
        for dtype in FLOATS:
            for case in cases(dtype):
                found = list(faults(case, device))
                print(f"{dtype}, {case.name}: {'; '.join(found) or 'right'}", flush=True)
                passed &= not found
    return passed


def seconds(device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> list[float]:
    """Of the kernels, plain torch and one addition, by turns. The host's time counts too."""
    a, b, into = torch.randn(3, sum(sizes), dtype=dtype, device=device)

    def combine(arithmetic: Arithmetic) -> None:
        products = a.new_zeros(len(sizes), 3, dtype=torch.float64)
        arithmetic.measure(a, b, sizes, range(len(a)), products)
        arithmetic.blend(a, b, sizes, range(len(a)), products, into)

    calls = {
        lambda: combine(kernels.Triton()): [],
        lambda: combine(PlainTorch()): [],
        lambda: torch.add(a, b, out=into): [],
    }
    synchronize = torch.get_device_module(device).synchronize
    for _, (call, times) in itertools.product(range(1 + TURNS), calls.items()):
        synchronize(device)
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in calls.values()]  # the first turn compiles


def print_times(device: torch.device, nbytes: int, counts: list[int]) -> None:
    print("\n| dtype | Tensors | Kernels, ms | Plain torch, ms | Ratio | `a + b`, ms |")
    print("|---" * 6 + "|")
    for dtype, count in itertools.product(FLOATS, counts):
        each, rest = divmod(nbytes // dtype.itemsize, count)
        own, plain, added = seconds(device, dtype, (each + rest, *[each] * (count - 1)))
        figures = (f"{figure:.3f}" for figure in (own * 1e3, plain * 1e3, plain / own, added * 1e3))
        print("", str(dtype).removeprefix("torch."), count, *figures, "", sep=" | ", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=256, help="the size of each timed vector")
    parser.add_argument("--tensors", type=int, nargs="+", default=[1, 200], help="fused in it")
    options = parser.parse_args()
    if min(options.mib, *options.tensors) < 1:
        parser.error("--mib and --tensors must be at least 1")
    if INTERPRETED:
        device, name = torch.device("cpu"), "Triton's interpreter, not a GPU"
    elif torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        name = torch.cuda.get_device_name(device)
    else:
        parser.error(f"torch {torch.__version__} finds no CUDA GPU, so nothing was checked")
    print(f"On {name}, with torch {torch.__version__} and Triton {triton.__version__}")
    try:
        if not check(device):
            print("The kernels gave wrong results.", file=sys.stderr)
            return 1
        if not INTERPRETED:
            print_times(device, options.mib << 20, options.tensors)
    except torch.OutOfMemoryError as error:
        parser.error(f"the GPU has too little free memory to finish: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
