"""Checks Adasum's kernels: `interpret` with TRITON_INTERPRET=1, `compile`, or `cuda` on a GPU."""

import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from plait.torch._adasum import kernels

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.adasum import assert_close, pair

DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
SIZES = (3, 0, 18_000, 1, 900, 5, 4)


def compare(device):
    for name in DTYPES:
        torch.manual_seed(0)
        a, b = (torch.randn(2, sum(SIZES), device=device) + 1).to(getattr(torch, name))
        a[-9:-4], b[-1] = 0, torch.nan
        products, out = torch.zeros(len(SIZES), 3, dtype=torch.float64, device=device), a.clone()
        spans = range(17_000), range(17_000, len(a))
        for span in spans:
            kernels.Triton().measure(a, b, SIZES, span, products)
        for span in spans:
            kernels.Triton().blend(out, b, SIZES, span, products, out)
        *good, spoiled = zip(*(t.double().cpu().split(SIZES) for t in (out, a, b)), strict=True)
        for actual, x, y in good:
            assert_close(actual.numpy(), pair(x.numpy(), y.numpy()), name)
        assert spoiled[0].isnan().all()


def compile_all():
    tables = {"tiles": "*i64", "firsts": "*i64", "partials": "*fp64", "products": "*fp64"}
    builds = [(kernels.add_tiles, "")]
    builds += [
        (k, t) for k in (kernels.measure_tiles, kernels.blend_tiles) for t in DTYPES.values()
    ]
    for architecture in (80, 90):
        for kernel, dtype in builds:
            signature = {name: tables.get(name, f"*{dtype}") for name in kernel.arg_names}
            source = ASTSource(kernel, signature | {"block": "constexpr"}, {"block": kernels.BLOCK})
            built = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
            assert built.asm["cubin"] and f".target sm_{architecture}" in built.asm["ptx"]


if __name__ == "__main__":
    task = sys.argv[1]
    compile_all() if task == "compile" else compare({"interpret": "cpu", "cuda": "cuda"}[task])
    print("passed")
