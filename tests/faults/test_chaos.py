import pytest
from faults.chaos import draw_plan, run_seed
from support.cases import naming


@pytest.mark.processes
@pytest.mark.parametrize("seed", range(16))
def test_no_fault_makes_a_call_hang_or_go_wrong(seed):
    with naming(draw_plan(seed)):
        run_seed(seed)
