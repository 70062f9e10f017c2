"""Calls that could lose a message, a death or a result without an error."""

import asyncio

import ml_dtypes
import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.process import until

import plait


@pytest.mark.parametrize("canceller", ["task", "timeout"])
def test_a_task_that_is_cancelled_too_late_gets_its_message(launch, canceller):
    async def main(g):
        got = []

        async def receive():
            try:
                async with asyncio.timeout(None) as limit:
                    got.append(limit)
                    got.append(await g.recv_object(0, async_op=True))
                await asyncio.sleep(0.01)
                got.append("went on")
            except asyncio.CancelledError:
                got.append("cancelled")

        task = asyncio.create_task(receive())
        await asyncio.sleep(0)
        task.cancel() if canceller == "task" else got[0].reschedule(0)
        g.send_object("first", 0, synchronous=True)  # it matches before the task runs again
        await task
        return got[1:]

    after = {"task": "cancelled", "timeout": "went on"}[canceller]
    assert launch(1).run(lambda g: asyncio.run(main(g))) == [["first", after]]


def test_polling_for_any_source_sees_a_stranger_die(launch):
    def poll(g):
        with raises(plait.PeerError, ranks=[1]):
            until(lambda: g.probe(None, block=False))

    job = launch(2)
    job.kill(1)
    job.run(poll, ranks=[0])


def test_ranks_do_not_overwrite_each_other_in_their_hosts_array(launch):
    def work(g):
        table, own = g.shared(6, "float32"), np.ones(6, "float32")
        g.allreduce(own.copy()), g.alltoall(own)  # the next such calls take the fast path
        for call in [
            lambda: g.allreduce(table),
            lambda: g.allreduce([table[::2]], async_op=True),
            lambda: g.scan(own, out=table),
            lambda: g.alltoall(own, out=table),
        ]:
            with raises(plait.UsageError, "g.shared"):
                call()
        g.allgather(own[:2] + g.rank, out=table)
        assert g.allreduce(table, out=own).tolist() == [3, 3, 6, 6, 9, 9]
        if g.rank == 0:  # it has no neighbour in this group
            g.subgroup([0]).allreduce(table)
        assert_usable(g)

    launch(3).run(work)


def test_exscan_rounds_bfloat16_once_on_one_host(launch):
    def work(g):
        x = np.full(4, 256 if g.rank == 0 else 1, ml_dtypes.bfloat16)
        g.exscan(x)
        return float(x[0])

    assert launch(10).run(work)[-1] == 264
