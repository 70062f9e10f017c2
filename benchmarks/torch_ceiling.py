"""torch_workloads.py with communication made free: no backend can give a shorter step.

It takes the same options, with `--backend plait`. A workload is set up and checked as usual. While
it is timed, the four collectives that carry its floats return at once. Integers still travel, since
a step's work depends on them. torch_steps.py runs this with `--ceiling`.
"""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch_workloads

from plait import Group
from plait.torch.backend import shortcuts

median_ms = torch_workloads.median_ms


def made_free(call: Callable[..., Any]) -> Callable[..., Any]:
    def free(group: Group, x: Any, **options: Any) -> Any:
        first = x[0] if isinstance(x, list) else x
        return None if first.is_floating_point() else call(group, x, **options)

    return free


def free_median_ms(step: torch_workloads.Step, steps: int) -> float:
    with contextlib.ExitStack() as patches:
        for name in ("allreduce", "allgather", "reduce_scatter", "alltoall"):
            for owner, call in ((Group, name), (shortcuts, f"_{name}")):
                patches.enter_context(
                    mock.patch.object(owner, call, made_free(getattr(owner, call)))
                )
        return median_ms(step, steps)


if __name__ == "__main__":
    torch_workloads.median_ms = free_median_ms
    raise SystemExit(torch_workloads.main())
