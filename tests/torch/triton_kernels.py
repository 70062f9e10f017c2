"""Checks Adasum's kernels without a GPU: `interpret` with TRITON_INTERPRET=1, or `compile`."""

import contextlib
import io
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from plait.torch._adasum import kernels

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import adasum_gpu

CPU = torch.device("cpu")


def command():
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            return adasum_gpu.main(), output.getvalue()
        except SystemExit as error:
            return error.code, output.getvalue()


@triton.jit
def load_as_float32(values, at, stop):
    return tl.load(values + at, mask=at < stop, other=0.0).to(tl.float32).to(tl.float64)


@triton.jit
def weight_without_guard(product, squared_norm):
    return 1 - product / (2 * squared_norm)


def command_on(*chosen):
    """The interpreter is slow, so only these pairs of a dtype and a case run."""
    every = adasum_gpu.cases
    with patch.object(
        adasum_gpu, "cases", lambda dtype: [c for c in every(dtype) if (dtype, c.name) in chosen]
    ):
        return command()


def interpret():
    extremes = torch.float64, "extreme values"
    status, output = command_on(
        (torch.float16, "beyond 2^31 elements"),
        (torch.bfloat16, "many tensors"),
        (torch.float32, "awkward sizes"),
        (torch.float32, "more tiles than a block"),
        extremes,
    )
    assert status == 0 and output.count(": right\n") == 5 and "not a GPU" in output, output

    for name, wrong, case, complaint in [
        ("_load", load_as_float32, (torch.float64, "many tensors"), "products are wrong"),
        ("_weight", weight_without_guard, extremes, "elements are wrong"),
    ]:
        with patch.object(kernels, name, wrong):
            status, output = command_on(case)
        assert status == 1 and complaint in output, output

    with (
        patch.multiple(adasum_gpu, FLOATS=[torch.float32], TURNS=1),
        contextlib.redirect_stdout(io.StringIO()) as table,
    ):
        adasum_gpu.print_times(CPU, 12, [2])
    assert re.search(r"\| float32 \| 2( \| [\d.]+){4} \|", table.getvalue())


def compile_for(architecture):
    """By way of the real launches, so that Triton itself derives each kernel's signature."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    built, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        built.append(run(kernel, *args, **options | {"warmup": True}))

    with patch.object(triton.JITFunction, "run", compile_only):
        for dtype in adasum_gpu.FLOATS:
            a, products = torch.zeros(5, dtype=dtype), torch.zeros(2, 3, dtype=torch.float64)
            kernels.Triton().measure(a, a, (2, 3), range(5), products)
            kernels.Triton().blend(a, a, (2, 3), range(5), products, a)
    assert len(built) == 12
    for kernel in built:
        assert kernel.asm["cubin"] and f".target sm_{architecture}" in kernel.asm["ptx"]
        # The interpreter would hide atomics, flushed subnormals and inexact division.
        assert not re.findall(r"\b(?:atom|red)\.\w+|\.ftz|\.approx|div\.full", kernel.asm["ptx"])


def compile_all():
    with patch.object(torch.cuda, "is_available", lambda: False):
        status, output = command()
    assert status == 2 and "no CUDA GPU" in output, output
    for architecture in (80, 90) if os.environ.get("PLAIT_TEST_EVERY_CASE") else (90,):
        compile_for(architecture)


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv.pop()]()
    print("passed")
