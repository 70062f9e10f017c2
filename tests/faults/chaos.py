"""Strike a random rank at a random moment of a random sequence of collectives.

Each call, on ordinary or shared arrays, must give the right result or raise a plait error, and none
may hang. After a kill the survivors shrink the group and grow it back, often through a second fault
in a member or a newcomer, and all must see the same groups and errors. A seed fixes the plan,
though not the timing. To run many: python tests/faults/chaos.py --seeds 1000 --jobs 3
"""

import argparse
import collections
import contextlib
import logging
import math
import multiprocessing
import os
import queue
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from support.arrays import LAYOUTS, REDUCTIONS, SHARED_LAYOUTS
from support.cases import COLLECTIVES, Call, Case, block_for, check, forms
from support.job import PRELOADED, TRANSPORTS, Hang
from support.network import Network
from support.pool import Pool, PooledJob
from support.process import signal_after

import plait
from plait.launch import admission, growing, newcomer
from plait.runtime.recovery import Survivors

FAULTS = [
    *[(fault, "", "") for fault in ("kill", "pause", "stop", "delay")],
    ("kill", "kill", "shrink"),
    ("kill", "kill", "grow"),
    ("kill", "kill", "join"),
    ("kill", "pause", "any"),
]
"""The first fault, the second, and the call in which that strikes."""
MOMENTS = {
    "shrink": [(Survivors, "agree"), (Survivors, "_heard")],
    "grow": [
        *[(growing._Growth, step) for step in ("_wait", "_invite", "_agree_on_roster")],
        (admission, "commit"),
        (Survivors, "agree"),
        (Survivors, "_heard"),
    ],
    "join": [
        *[(newcomer.Newcomer, step) for step in ("_apply", "_open")],
        (admission, "commit"),
        (Survivors, "agree"),
        (Survivors, "_heard"),
    ],
}
"""The functions from whose start the time to the second fault is counted."""
CALLS = 8
STOP_TIMEOUT = 0.15
AFTERWARDS = contextlib.ExitStack()
"""What a process does once all have answered."""


class Second(NamedTuple):
    fault: str
    call: str
    victim: int
    """The first newcomer's number is the group's size."""
    moment: int
    after: float
    lasting: float

    def __str__(self):
        step = MOMENTS[self.call][self.moment][1]
        return f"{self.fault} process {self.victim}, {self.after:.6f} s into {self.call}'s {step}"


class Plan(NamedTuple):
    size: int
    transport: str
    slice_bytes: int
    fault: str
    victim: int
    at_call: int
    after: float
    """Seconds from the start of that call to the fault."""
    lasting: float
    cases: list
    second: Second | None
    sponsors: list
    """The members at which a newcomer asks, in turn."""
    lateness: float
    """Seconds from the start of the calls to that of the first newcomer."""

    def __str__(self):
        where = f"rank {self.victim} of {self.size} on {self.transport}"
        then = f"; then {self.second}" if self.second else ""
        return f"{self.fault} {where}, {self.after:.6f} s into call {self.at_call}{then}"


def draw_case(draw, size, largest, seed):
    collective = draw.choice(COLLECTIVES)
    algorithm, uneven = draw.choice(list(forms(collective)))
    dtype, op = draw.choice(REDUCTIONS)
    total_bytes = draw.choice([8, 1000, largest // 16, largest]) * draw.random()
    return Case(
        collective,
        shape=block_for(total_bytes, collective, size, dtype),
        dtype=dtype,
        op=op,
        root=draw.randrange(size),
        algorithm=algorithm,
        uneven=uneven,
        layouts=draw.choice(
            [
                ("contiguous",),
                ("shared contiguous",),
                ("shared contiguous", "contiguous", "shared misaligned"),
                tuple(draw.sample(LAYOUTS + SHARED_LAYOUTS, 3)),
            ]
        ),
        out=draw.random() < 0.3,
        async_op=draw.random() < 0.4,
        seed=seed,
    )


def draw_second(draw, fault, call, size, first_victim):
    call = draw.choice(list(MOMENTS)) if call == "any" else call
    victim = size if call == "join" else draw.choice(sorted(set(range(size)) - {first_victim}))
    moment = draw.randrange(len(MOMENTS[call]))
    after, lasting = 10 ** draw.uniform(-5.5, -2.3), draw.uniform(0.001, 0.05)
    return Second(fault, call, victim, moment, after, lasting)


def draw_plan(seed):
    draw = random.Random(seed)
    size, slice_bytes = draw.choice([2, 3, 3, 4, 5]), draw.choice([0, 0, 0, 1024])
    largest = 2**16 if slice_bytes else 2**21
    fault, second_fault, second_call = FAULTS[seed % len(FAULTS)]
    if second_fault:
        size, largest = max(size, 3), 2**16
    victim = draw.randrange(size)
    return Plan(
        size,
        transport=draw.choice(
            os.environ.get("PLAIT_TEST_TRANSPORTS", ",".join(TRANSPORTS)).split(",")
        ),
        slice_bytes=slice_bytes,
        fault=fault,
        victim=victim,
        at_call=draw.randrange(CALLS),
        after=10 ** draw.uniform(-5.5, -2.3),
        lasting=draw.uniform(0.001, 0.05),
        cases=[draw_case(draw, size, largest, index) for index in range(CALLS)],
        second=draw_second(draw, second_fault, second_call, size, victim) if second_fault else None,
        sponsors=draw.sample(range(size), size),
        lateness=draw.choice([0, draw.uniform(0, 0.1)]),
    )


def strike(plan):
    if plan.fault == "delay":
        time.sleep(plan.lasting)
        return
    if plan.fault == "pause":  # set first, as a stopped process can set nothing
        for extra in (0, 0.2, 2, 10):  # the later ones in case this rank is slow to set the stop
            AFTERWARDS.callback(signal_after(plan.after + plan.lasting + extra, signal.SIGCONT))
    number = signal.SIGKILL if plan.fault == "kill" else signal.SIGSTOP
    AFTERWARDS.callback(signal_after(plan.after, number))


def lie_in_wait(plan, process, call):
    """Arrange for the second fault, if it is meant for this process in this call."""
    second = plan.second
    if second and (second.victim, second.call) == (process, call):
        owner, name = MOMENTS[call][second.moment]
        usual = getattr(owner, name)

        def striking(*arguments):
            setattr(owner, name, usual)
            strike(second)
            return usual(*arguments)

        setattr(owner, name, striking)
        AFTERWARDS.callback(setattr, owner, name, usual)


def processes_of(g):
    """As this rank believes, without asking the others."""
    return [g._job.peers[member].pid for member in g._members]


def become_whole(g, plan, process, history):
    """Shrink and grow until a group of the first size works. Return all that came of it."""
    second = plan.second
    is_doomed = second and (second.fault, second.victim) == ("kill", process)
    while True:
        with contextlib.suppress(plait.PeerError):
            if history[-1:] == [("grew to", processes_of(g))]:
                check(g, plan.cases[:3])
                if is_doomed:
                    time.sleep(60)
                assert g.allgather(np.array([os.getpid()])).tolist() == processes_of(g)
                return g, history
        if not history:
            lie_in_wait(plan, process, "shrink")
        g = g.shrink()
        history.append(("shrank to", processes_of(g)))
        try:
            if len(history) == 1:
                with contextlib.suppress(plait.PeerError):
                    check(g, plan.cases[:3])
                lie_in_wait(plan, process, "grow")
            g = g.grow(plan.size - g.size)
            history.append(("grew to", processes_of(g)))
        except plait.PeerError as error:
            history.append(("lost", [processes_of(g)[rank] for rank in error.ranks]))


def come_in(_, plan, process, addresses):
    lie_in_wait(plan, process, "join")
    for sponsor in plan.sponsors:
        with contextlib.suppress(plait.PeerError):  # that member is dead
            g = plait.join(addresses[sponsor])
            break
    return stay(*become_whole(g, plan, process, [("grew to", processes_of(g))]))


def stay(g, history):
    """A rank that closed its group would give the slower ones an error."""
    AFTERWARDS.callback(g.close)
    return history


def tidy_up(_):
    AFTERWARDS.close()


def take_part(g, plan):
    """Return how many calls gave a result, the errors, and the groups after a kill."""
    logging.disable()  # the warnings of long waits
    AFTERWARDS.callback(g.close)
    lethal = plan.fault in ("kill", "stop")
    limit = {"timeout": STOP_TIMEOUT} if plan.fault == "stop" else {}
    calls = [Call(g, case) for case in plan.cases]  # ahead, so that most time is spent in plait
    issued, finished, errors = [], 0, []
    g.barrier()
    try:
        for index, call in enumerate(calls):
            if (g.rank, index) == (plan.victim, plan.at_call):
                strike(plan)
            issued.append(call.issue(**limit))
        if lethal and g.rank == plan.victim:
            time.sleep(60)
        g.barrier(**limit)
    except plait.Error as error:
        errors.append(error)
    if lethal and g.rank == plan.victim:  # on a busy machine a timeout can precede the stop
        time.sleep(60)
    for call in issued:
        try:
            call.verify()
            finished += 1
        except plait.Error as error:
            errors.append(error)
    history = stay(*become_whole(g, plan, g.rank, [])) if plan.fault == "kill" else None
    return finished, errors, history


def run_seed(seed, pool):
    """Raise AssertionError if plait misbehaves; else say what happened."""
    plan = draw_plan(seed)
    second, lethal = plan.second, plan.fault in ("kill", "stop")
    dead = [plan.victim] * lethal + ([second.victim] if second and second.fault == "kill" else [])
    spares = list(range(plan.size, plan.size + len(dead))) if plan.fault == "kill" else []
    with PooledJob(
        pool, plan.size, plan.transport, spares=len(spares), slice_bytes=plan.slice_bytes
    ) as job:
        addresses = job.run(lambda g: g.address) if spares else []
        job.start(take_part, plan)
        for spare in spares:
            time.sleep(plan.lateness) if spare == plan.size else job.exit_status(dead[1])
            job.start(come_in, plan, spare, addresses, ranks=[spare])
        members, newcomers = job.without(*dead), [each for each in spares if each not in dead]
        answers = job.results(members + newcomers)
        reports, later_histories = answers[: len(members)], answers[len(members) :]
        pids = [job.pid(process) for process in range(plan.size + len(spares))]
        if plan.fault == "stop":
            job.kill(plan.victim)
        job.run(tidy_up, ranks=members + newcomers)
        job.hand_on(members + newcomers)
    for finished, errors, _ in reports:
        if not lethal:
            assert (finished, errors) == (CALLS, []), f"a harmless fault gave {errors}"
        elif plan.fault == "stop":
            assert {type(error) for error in errors} == {plait.Timeout}, errors
        else:
            blamed = {(type(error), *error.ranks) for error in errors}
            assert blamed == {(plait.PeerError, plan.victim)}, errors
    if not spares:
        return f"{plan.fault}: " + ("every survivor raised" if lethal else "every result right")
    histories = [history for *_, history in reports]
    check_histories(plan, histories, later_histories, pids, dead)
    fault = f"kill, then {second.fault} in {second.call}" if second else "kill"
    return f"{fault}: all " + ", ".join(event.removesuffix(" to") for event, _ in histories[0])


def check_histories(plan, of_members, of_newcomers, pids, dead):
    history = of_members[0]
    assert all(each == history for each in of_members), f"members differ: {of_members}"
    for each in of_newcomers:
        assert each == history[-len(each) :], f"a newcomer saw {each}, and the members {history}"
    alive = [pid for process, pid in enumerate(pids) if process not in dead]
    survivors = [pid for pid in pids[: plan.size] if pid != pids[plan.victim]]
    may_be_gone = {pids[process] for process in dead[1:]}
    without_second = [pid for pid in survivors if pid not in may_be_gone]
    assert history[0][1] in (survivors, without_second), f"shrink kept {history[0]} of {pids}"
    assert all(set(lost) == may_be_gone for event, lost in history if event == "lost"), history
    last, kept = history[-1][1], len(without_second)
    assert (last[:kept], sorted(last)) == (without_second, sorted(alive)), f"{history} of {pids}"


def judge(seed, pools):
    pool = pools.get()
    try:
        return draw_plan(seed).transport, run_seed(seed, pool)
    except Exception as failure:
        print(f"seed {seed} ({draw_plan(seed)}): {failure}", flush=True)
        return "FAILED", "FAILED: " + ("hang" if isinstance(failure, Hang) else "wrong")
    finally:
        pools.put(pool)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no seed after this")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    multiprocessing.set_forkserver_preload([*PRELOADED, "faults.chaos", "support.warmer"])
    os.environ["XDG_CACHE_HOME"] = os.devnull  # so that no rank measures this busy machine
    with contextlib.ExitStack() as held, ThreadPoolExecutor(options.jobs) as threads:
        pools = queue.SimpleQueue()
        for _ in range(options.jobs):
            network = held.enter_context(contextlib.closing(Network()))
            pools.put(held.enter_context(contextlib.closing(Pool(network))))
        seeds = range(options.first, options.first + options.seeds)
        outcomes = threads.map(
            lambda seed: time.monotonic() < deadline and judge(seed, pools), seeds
        )
        transports, verdicts = zip(*filter(None, outcomes), strict=True)
    tally = collections.Counter(verdicts)
    for verdict, count in sorted(tally.items()):
        print(f"{count:6} {verdict}")
    shares = (f"{count} {name}" for name, count in collections.Counter(transports).items())
    print(f"{len(verdicts):6} in all:", ", ".join(shares))
    return any(verdict.startswith("FAILED") for verdict in tally)


if __name__ == "__main__":
    from faults import chaos  # by this name the ranks have it too

    del __file__  # or each rank would run this script again
    sys.exit(chaos.main())
