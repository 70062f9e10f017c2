"""Data-parallel training in which a new process takes the place of one that is killed.

    plait run -n 4 --respawn examples/replace_a_killed_rank.py --kill 0 --at-step 20

The survivors shrink the group, grow it back, and hand the newcomer the model and its momentum. The
loss comes out as if nobody had died, to the last bit.
"""

import argparse
import contextlib
import os
import signal
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import plait

Array = NDArray[np.float64]

FEATURES, BATCH, STEPS, LEARNING_RATE, MOMENTUM = 16, 240, 60, 0.02, 0.9
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES)


@dataclass
class State:
    step: int
    weights: Array
    velocity: Array


def errors_on(inputs: Array, weights: Array) -> Array:
    return np.asarray(inputs @ (weights - TRUE_WEIGHTS))


def batch(step: int) -> Array:
    return np.random.default_rng(step).standard_normal((BATCH, FEATURES))


def train_one_step(g: plait.Group, state: State) -> State:
    inputs = batch(state.step)[g.rank :: g.size]
    gradient = g.allreduce(2 * inputs.T @ errors_on(inputs, state.weights) / BATCH)
    velocity = MOMENTUM * state.velocity + gradient
    return State(state.step + 1, state.weights - LEARNING_RATE * velocity, velocity)


def furthest(g: plait.Group, state: State) -> State:
    """The call that a death interrupts may finish on some ranks, which are then a step ahead."""
    steps = g.allgather(np.array([state.step]))
    arrays = g.broadcast(np.stack([state.weights, state.velocity]), root=int(steps.argmax()))
    return State(int(steps.max()), *arrays)


def recover(g: plait.Group, size: int) -> plait.Group:
    while True:
        with contextlib.suppress(plait.PeerError):  # another rank died meanwhile
            g = g.shrink()
            try:
                return g.grow(size - g.size, timeout=60)
            except plait.Timeout:  # nobody came, so the others share the work
                return g


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a linear model, and replace a killed rank.")
    parser.add_argument("--kill", type=int, nargs="*", default=[], help="the ranks that are killed")
    parser.add_argument("--at-step", type=int, default=STEPS // 2)
    options = parser.parse_args()

    g = plait.init()  # in a rank that was started again, this joins the running job
    is_doomed = g.rank in options.kill and not g.newcomers
    size, is_in_step = int(os.environ.get("WORLD_SIZE", "1")), not g.newcomers
    state = State(0, np.zeros(FEATURES), np.zeros(FEATURES))
    while state.step < STEPS:
        if is_doomed and state.step >= options.at_step:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            state = train_one_step(g, state) if is_in_step else furthest(g, state)
            is_in_step = True
        except plait.PeerError as error:
            print(f"step {state.step}: {error}")
            g, is_in_step = recover(g, size), False
    loss = np.mean(errors_on(batch(STEPS), state.weights) ** 2)
    print(f"finished as rank {g.rank} of {g.size}, with a loss of {float(loss)!r}")


if __name__ == "__main__":
    main()
