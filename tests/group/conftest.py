import os

import pytest
from support.cases import EVERY_CASE
from support.job import PATIENCE

LOCAL = ["shm", "staged", "tcp"]
SHAPES = [("shm", 1), *((name, size) for name in LOCAL for size in (2, 3, 5)), ("mixed", 4)]
SHAPES += [("fabric", 3), ("rails", 3), ("fabric-rails", 4)]
FEW_SHAPES = [("shm", 1), ("shm", 2), ("staged", 3), ("tcp", 3), ("mixed", 4), ("fabric", 2)]
SLICED = [
    ("shm", 1, 16),
    ("shm", 2, 16),
    ("shm", 3, 64),
    ("shm", 5, 16),
    ("staged", 2, 64),
    ("staged", 3, 16),
    ("tcp", 2, 16),
    ("tcp", 5, 64),
    ("mixed", 4, 64),
    ("fabric", 3, 64),
]
if not EVERY_CASE:  # each transport, size and slice still runs
    SHAPES = [each for each in SHAPES if each not in [("staged", 5), ("tcp", 2), ("tcp", 5)]]
    SLICED = [each for each in SLICED if each[:2] not in [("shm", 5), ("staged", 2), ("tcp", 2)]]
if os.environ.get("PLAIT_TEST_SANITIZER"):  # it is slow, so each transport gets one shape
    SHAPES = [("shm", 2), ("staged", 3), ("mixed", 4), ("rails", 3), ("fabric-rails", 4)]
    FEW_SHAPES = [("shm", 2), ("mixed", 4), ("fabric", 2)]
    SLICED = [("shm", 3, 64), ("tcp", 2, 16)]


def _job_fixture(shapes):
    @pytest.fixture(params=shapes, ids=lambda shape: "-".join(map(str, shape)))
    def fixture(request, launch):
        transport, size, slice_bytes = (*request.param, 0)[:3]
        # A stuck call times out before the job does, so that the failure names its case.
        return launch(size, transport, slice_bytes=slice_bytes, timeout=PATIENCE / 2)

    return fixture


every_job = _job_fixture(SHAPES)
sliced_job = _job_fixture(SLICED)
job = _job_fixture(FEW_SHAPES)
