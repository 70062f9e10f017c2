import contextlib

import pytest
from faults.chaos import draw_plan, run_seed
from support.cases import naming
from support.pool import Pool


@pytest.mark.processes
@pytest.mark.parametrize("first", range(0, 32, 8))
def test_no_fault_makes_a_call_hang_or_go_wrong(first, network):
    with contextlib.closing(Pool(network)) as pool:
        for seed in range(first, first + 8):
            with naming(f"seed {seed}: {draw_plan(seed)}"):
                run_seed(seed, pool)
