"""Data-parallel training that goes on when ranks are killed.

    plait run -n 4 --keep-going examples/train_through_a_kill.py --kill 0 --at-step 20

The ranks share out each step's batch among however many they are, so the model comes out as if
nobody had died.
"""

import argparse
import os
import signal

import numpy as np
from numpy.typing import NDArray

import plait

Array = NDArray[np.float64]

FEATURES, BATCH, STEPS, LEARNING_RATE = 16, 240, 60, 0.05
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES)


def local_gradient(g: plait.Group, weights: Array, step: int) -> Array:
    """This rank's share of the gradient of a linear model's squared error."""
    batch = np.random.default_rng(step).standard_normal((BATCH, FEATURES))
    inputs = batch[g.rank :: g.size]
    errors = inputs @ weights - inputs @ TRUE_WEIGHTS
    return np.asarray(2 * inputs.T @ errors / BATCH)


def recover(g: plait.Group, weights: Array, step: int) -> tuple[plait.Group, Array, int]:
    """Form a group of the survivors, and bring all to the furthest step that any has reached.

    The call that a death interrupts may finish on some ranks and raise on others, so some can be
    a step ahead.
    """
    while True:
        try:
            g = g.shrink()
            steps = g.allgather(np.array([step]))
            # Into a new array, because a failed call leaves its output undefined.
            latest = np.empty_like(weights)
            g.broadcast(weights, root=int(steps.argmax()), out=latest)
            return g, latest, int(steps.max())
        except plait.PeerError:
            continue  # another rank died meanwhile


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a linear model through a kill -9.")
    parser.add_argument("--kill", type=int, default=1, help="the rank that is killed")
    parser.add_argument("--at-step", type=int, default=STEPS // 2)
    parser.add_argument("--kill-in-recovery", type=int, help="a rank that is killed just after")
    options = parser.parse_args()

    g = plait.init()
    first_rank, weights, step = g.rank, np.zeros(FEATURES), 0
    while step < STEPS:
        if (first_rank, step) == (options.kill, options.at_step):
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = local_gradient(g, weights, step)
        try:
            g.allreduce(gradient)
        except plait.PeerError as error:
            print(f"step {step}: {error}", flush=True)
            if first_rank == options.kill_in_recovery:
                os.kill(os.getpid(), signal.SIGKILL)
            g, weights, step = recover(g, weights, step)
        else:
            weights -= LEARNING_RATE * gradient
            step += 1
    distance = np.linalg.norm(weights - TRUE_WEIGHTS)
    print(f"finished on {g.size} ranks, {distance:.9f} from the true weights")


if __name__ == "__main__":
    main()
