import contextlib

import pytest
from support.job import PATIENCE
from support.relay import Relay, divert


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as running:
        yield running


@pytest.fixture
def relayed(launch, relay):
    """Start a job in which every rank is a host of its own, and multicasts through the relay."""

    def start(size, multicast="auto", join=True, **settings):
        job = launch(size, "tcp", join=False, multicast=multicast, timeout=PATIENCE / 2, **settings)
        job.run(divert, relay.station, relay.port)
        if join:
            job.start_joining()
            job.results()
        return job

    return start
