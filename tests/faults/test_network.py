"""Hosts that vanish, ranks that only seem to, and firewalls."""

import signal
import subprocess
import time

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.job import Job

import plait

HOST_IS_NAMED_WITHIN = 30


@pytest.mark.timeout(120)  # so it begins early
def test_a_vanished_host_is_named_and_a_stopped_rank_is_not(launch, network):
    """The two share a test because each takes as long as plait's patience with a host."""

    def lose_the_other_host(g):
        with raises(plait.PeerError, "cannot be reached", ranks=[1 - g.rank]):
            g.allreduce(np.ones(1 << 22)) if g.rank else g.recv(np.ones(1), None)

    def sum_much(g):
        return g.allreduce(np.ones(1 << 22))[-1]

    across, stopped = launch(2, "mixed"), launch(2, "tcp")
    across.run(assert_usable)
    stopped.run(assert_usable)
    stopped.signal(1, signal.SIGSTOP)
    stopped.start(sum_much)
    network.unplug()
    across.run(lose_the_other_host, patience=HOST_IS_NAMED_WITHIN)
    time.sleep(2)
    stopped.signal(1, signal.SIGCONT)
    assert stopped.results() == [2, 2]


FIREWALL = """
table inet wall {
  chain input {
    type filter hook input priority 0;
    tcp flags & rst == rst accept
    meta l4proto tcp ct state invalid reject with tcp reset
  }
}
"""


def late_barrier(g):
    time.sleep(0.2 * g.rank)  # so that rank 0 uses the control connection
    g.barrier()


def test_a_firewall_that_forgets_idle_connections_harms_nothing(network):
    tune = "echo {} > /proc/sys/net/netfilter/nf_conntrack_{}".format
    script = f"nft -f -; {tune(0, 'tcp_loose')}; {tune(2, 'tcp_timeout_established')}"
    script = f"PATH=$PATH:/usr/sbin; {script}"
    command = [*network.hosts[0].prefix(), "sh", "-ec", script]
    subprocess.run(command, input=FIREWALL, text=True, check=True)
    with Job(2, "mixed", network=network) as job:
        job.run(late_barrier)
        time.sleep(3)
        job.run(late_barrier)
        job.run(assert_usable)
