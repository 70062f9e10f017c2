"""Strike a random rank at a random moment of a random sequence of collectives.

Each call, on ordinary or shared arrays, must give the right result or raise a plait error, and none
may hang. A seed fixes the plan, though not the timing.
To run many: python tests/faults/chaos.py --seeds 1000 --jobs 3
"""

import argparse
import collections
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from support.arrays import LAYOUTS, REDUCTIONS, SHARED_LAYOUTS
from support.cases import COLLECTIVES, Call, Case, block_for, check, forms
from support.job import Hang, Job
from support.process import signal_after

import plait

FAULTS = ["kill", "pause", "stop", "delay"]
CALLS = 12
STOP_TIMEOUT = 0.15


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

    def __str__(self):
        where = f"rank {self.victim} of {self.size} on {self.transport}"
        return f"{self.fault} {where}, {self.after:.6f} s into call {self.at_call}"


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


def draw_plan(seed):
    draw = random.Random(seed)
    size, slice_bytes = draw.choice([2, 3, 3, 4, 5]), draw.choice([0, 0, 0, 1024])
    largest = 2**16 if slice_bytes else 2**21
    return Plan(
        size,
        transport=draw.choice(["shm", "staged", "tcp"]),
        slice_bytes=slice_bytes,
        fault=FAULTS[seed % len(FAULTS)],
        victim=draw.randrange(size),
        at_call=draw.randrange(CALLS),
        after=10 ** draw.uniform(-5.5, -2.3),
        lasting=draw.uniform(0.001, 0.05),
        cases=[draw_case(draw, size, largest, index) for index in range(CALLS)],
    )


def strike(plan):
    if plan.fault == "delay":
        time.sleep(plan.lasting)
        return
    if plan.fault == "pause":  # set first, as a stopped process can set nothing
        for extra in (0, 0.2, 2, 10):  # the later ones in case this rank is slow to set the stop
            signal_after(plan.after + plan.lasting + extra, signal.SIGCONT)
    signal_after(plan.after, signal.SIGKILL if plan.fault == "kill" else signal.SIGSTOP)


def take_part(g, plan):
    """Return how many calls gave a result, the first error, and the ranks left after a shrink."""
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
    survivors = None
    if plan.fault == "kill":
        smaller = g.shrink()
        check(smaller, plan.cases[:3])
        survivors = list(smaller.parent_ranks)
    return finished, errors, survivors


def run_seed(seed):
    """Raise AssertionError if plait misbehaves; else say what happened."""
    plan = draw_plan(seed)
    with Job(plan.size, plan.transport, slice_bytes=plan.slice_bytes) as job:
        lethal = plan.fault in ("kill", "stop")
        watched = job.without(plan.victim) if lethal else job.without()
        job.start(take_part, plan)
        reports = job.results(watched)
    for finished, errors, survivors in reports:
        if not lethal:
            assert (finished, errors) == (CALLS, []), f"a harmless fault gave {errors}"
        elif plan.fault == "stop":
            assert {type(error) for error in errors} == {plait.Timeout}, errors
        else:
            blamed = {(type(error), *error.ranks) for error in errors}
            assert blamed == {(plait.PeerError, plan.victim)}, errors
            assert survivors == watched, f"shrink kept {survivors}"
    return f"{plan.fault}: " + ("every survivor raised" if lethal else "every result right")


def judge(seed):
    try:
        return run_seed(seed)
    except Exception as failure:
        print(f"seed {seed} ({draw_plan(seed)}): {failure}", flush=True)
        return "FAILED: " + ("hang" if isinstance(failure, Hang) else "wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        seeds = range(options.first, options.first + options.seeds)
        tally = collections.Counter(pool.map(judge, seeds))
    for verdict, count in sorted(tally.items()):
        print(f"{count:6} {verdict}")
    return any(verdict.startswith("FAILED") for verdict in tally)


if __name__ == "__main__":
    sys.exit(main())
