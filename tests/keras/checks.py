"""KERAS_BACKEND=jax python checks.py FOLDER [CHECK...]: Adasum in Keras, on two ranks."""

import contextlib
import gc
import io
import os
import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from support.adasum import assert_close, tree
from support.job import Job
from support.process import logged_warnings

import plait
from plait.keras import AdasumOptimizer, AverageMetrics, broadcast_variables, load_model

BACKEND = keras.backend.backend()
FOLDER = Path(sys.argv[1])
RANKS = range(2)
SGD = keras.optimizers.SGD
CHECKS = []

if BACKEND == "tensorflow":
    import tensorflow as tf


def on(*backends):
    """A check that reaches no code of a backend's own runs on one, to save time."""
    return lambda check: CHECKS.append(check) if BACKEND in backends else None


everywhere = on("tensorflow", "jax", "torch")


def drawn(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def value(variable):
    return np.array(keras.ops.convert_to_numpy(variable), "float64")


def data(rank, batches):
    return drawn(rank, 4 * batches, 3), drawn(10 + rank, 4 * batches, 2)


def linear(rank, optimizer, **options):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    model.set_weights([drawn(20 + rank, 3, 2), drawn(30 + rank, 2)])
    model.compile(optimizer, loss="mse", **options)
    return model


def fit(model, x, y, **options):
    return model.fit(x, y, batch_size=4, shuffle=False, verbose=0, **options)


def trained(steps, momentum=0.0):
    """The weights of `linear` after each step, which is a rate and the batches that it averages."""
    weights, history = [drawn(20, 3, 2), drawn(30, 2)], []
    velocities = [[0, 0] for _ in RANKS]
    for rate, batches in steps:
        rows = [4 * batch + row for batch in batches for row in range(4)]
        for rank, velocity in enumerate(velocities):
            x, y = (part[rows] for part in data(rank, 8))
            error = 2 * (x @ weights[0] + weights[1] - y) / y.size
            for i, gradient in enumerate([x.T @ error, error.sum(0)]):
                velocity[i] = momentum * velocity[i] - rate * gradient
        weights = [old + tree([own[i] for own in velocities]) for i, old in enumerate(weights)]
        history.append(weights)
    return history


def assert_weights(g, model, expected, tolerance=1e-5):
    for actual, wanted in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=tolerance, rtol=0)
        np.testing.assert_array_equal(*g.allgather(actual, stack=True))


@everywhere
def fit_with_callbacks_and_then_resume(g):
    model = linear(g.rank, AdasumOptimizer(SGD(1.0, momentum=0.5), g))
    slower = keras.callbacks.LearningRateScheduler(lambda epoch: 0.2 / (1 + epoch))
    history = fit(model, *data(g.rank, 2), epochs=2, callbacks=[slower, AverageMetrics(g)]).history
    expected = trained([(rate, [batch]) for rate in (0.2, 0.1, 0.1) for batch in (0, 1)], 0.5)
    assert_weights(g, model, expected[3])
    assert g.allgather_object(history) == [history] * 2

    model.save(path := FOLDER / f"{g.rank}.keras")
    with pytest.raises(plait.UsageError, match="has no group"):
        keras.saving.load_model(path).optimizer.apply([None, None])
    model = load_model(path, g)
    fit(model, *data(g.rank, 2))
    assert_weights(g, model, expected[5])
    assert value(model.optimizer.iterations) == 6

    with pytest.raises(Exception, match=r"ending training on rank 0\. All ranks must take"):
        fit(model, *data(g.rank, 1 + g.rank))
    if BACKEND == "jax":
        import jax

        with contextlib.suppress(Exception):
            jax.effects_barrier()
    else:
        np.testing.assert_array_equal(*g.allgather(model.get_weights()[0], stack=True))


@everywhere
def accumulation_with_a_schedule_and_averages(g):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([2], [0.2, 0.1])
    averaging = {"use_ema": True, "ema_momentum": 0.75, "ema_overwrite_frequency": 2}
    inner = SGD(schedule, gradient_accumulation_steps=2, **averaging)
    model = linear(g.rank, AdasumOptimizer(inner, g), steps_per_execution=2)
    fit(model, *data(g.rank, 4))
    first, second = trained([(0.2, [0, 1]), (0.1, [2, 3])])
    assert_weights(g, model, [0.75 * a + 0.25 * b for a, b in zip(first, second, strict=True)])


@everywhere
def all_skip_a_step_that_overflows_on_one(g):
    keras.config.set_dtype_policy("mixed_float16")
    model = linear(g.rank, AdasumOptimizer(SGD(0.1), g))
    keras.config.set_dtype_policy("float32")
    model.optimizer.initial_scale = 16.0
    x, y = data(g.rank, 3)
    y[4] *= 1e6 if g.rank == 1 else 1
    fit(model, x, y)
    assert_weights(g, model, trained([(0.1, [0]), (0.1, [2])])[-1], tolerance=3e-3)
    assert value(model.optimizer.dynamic_scale) == 8


@everywhere
def dtypes_masks_constraints_and_missing_gradients(g):
    dtypes = ["float32", "bfloat16", "float16", "float32"]
    variables = [keras.Variable(np.zeros(5), dtype=dtype) for dtype in dtypes]
    scalar = keras.Variable(0.0)
    mask = keras.Variable(np.array([-np.inf, 0, 0]), dtype="float32")
    bounded = keras.Variable(np.zeros((2, 1)), dtype="float32")
    bounded.constraint = keras.constraints.MaxNorm(1)
    gradients = [
        keras.ops.cast(drawn(g.rank, 5), dtype) if i < 3 or g.rank else None
        for i, dtype in enumerate(dtypes)
    ]
    unit = np.eye(2, dtype="float32")[g.rank]
    others = [np.float32(1 + 2 * g.rank), np.insert(unit, 0, 1), unit[:, None]]
    gradients += map(keras.ops.convert_to_tensor, others)
    AdasumOptimizer(SGD(1.0), g).apply(gradients, [*variables, scalar, mask, bounded])
    for variable in variables[:3]:
        assert_close(value(variable), -tree([drawn(rank, 5) for rank in RANKS]), variable.dtype)
    assert_close(value(variables[3]), -drawn(1, 5), "float32")
    assert value(scalar) == -2 and value(mask).tolist() == [-np.inf, -1, -1]
    np.testing.assert_allclose(value(bounded), -(0.5**0.5), rtol=1e-6)


@on("tensorflow")
def a_function_that_returns_nothing_with_sparse_gradients(g):
    table, other = tf.Variable(drawn(g.rank, 4, 2)), tf.Variable(drawn(g.rank, 3))
    count = tf.Variable(g.rank + 5)
    optimizer = AdasumOptimizer(SGD(0.5), g, transfer_dtype="float16")
    second = keras.optimizers.LossScaleOptimizer(AdasumOptimizer(SGD(1.0), g), initial_scale=2.0)

    @tf.function(autograph=False)
    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(tf.gather(table, rows))
        gradient = tape.gradient(loss, table)
        assert isinstance(gradient, tf.IndexedSlices)
        optimizer.apply_gradients([(gradient, table)])
        second.apply([tf.ones(3) * 2], [other])
        broadcast_variables([count], g, root=1)

    expected = drawn(0, 4, 2)
    for _ in range(2):
        step(tf.constant([g.rank, 2]))
        steps = [-0.5 * expected * np.isin(range(4), [rank, 2])[:, None] for rank in RANKS]
        expected = expected + tree(steps)
    assert_close(value(table), expected, "float16")
    assert not np.allclose(value(table), expected, rtol=1e-6, atol=0)
    assert_close(value(other), drawn(0, 3) - 2, "float32")
    assert value(count) == 6


@on("tensorflow")
def a_plain_checkpoint_and_weights_set_on_one_rank(g):
    model = linear(0, SGD(0.1))
    model.optimizer.build(model.trainable_variables)
    model.save(path := FOLDER / f"plain{g.rank}.keras")
    model = load_model(path, g)
    if g.rank == 1:
        model.weights[1].assign([7, 7])
    with logged_warnings() as warnings:
        model.optimizer.apply([tf.zeros((3, 2)), tf.fill([2], 10.0 + 20 * g.rank)])
    assert_weights(g, model, [drawn(20, 3, 2), drawn(30, 2) - 2])
    assert ["variables of rank 1 differed" in text for text in warnings] == [True] * (1 - g.rank)


@on("tensorflow")
def refusals(g):
    variable, optimizer = tf.Variable([1.0]), AdasumOptimizer("sgd", g)
    compiled = tf.function(lambda: optimizer.apply([tf.ones(1)], [variable]), jit_compile=True)
    for words, call in {
        "pass jit_compile=False": compiled,
        "goes outside": lambda: AdasumOptimizer(keras.optimizers.LossScaleOptimizer(SGD()), g),
        "Adasum already": lambda: AdasumOptimizer(optimizer, g),
        "unknown op 'sum'": lambda: AdasumOptimizer("sgd", g, op="sum"),
        "must be a float's": lambda: AdasumOptimizer("sgd", g, transfer_dtype="int8"),
        "expected the plait.Group": lambda: broadcast_variables([variable], 0),
        "build the model first": lambda: broadcast_variables([], g),
        "version 2": lambda: AdasumOptimizer.from_config(optimizer.get_config() | {"version": 2}),
    }.items():
        with pytest.raises(plait.UsageError, match=words):
            call()
    with pytest.raises(plait.MismatchError):
        AdasumOptimizer("sgd", g).build([tf.Variable(tf.ones(2 + g.rank))])


@on("tensorflow")
def the_manuals_program(_):
    page = Path(__file__).parents[2] / "docs" / "keras.md"
    program = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[0]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(program, {})
    assert program.endswith(f"  # {printed.getvalue()}")


@everywhere
def a_dead_rank_is_named(g):
    variable, optimizer = keras.Variable([1.0, 2.0]), AdasumOptimizer(SGD(1.0), g)
    optimizer.build([variable])
    g.barrier()
    if g.rank == 1:
        os._exit(9)

    def step():
        optimizer.apply([keras.ops.ones(2)])

    if BACKEND == "tensorflow":
        step = tf.function(step, autograph=False)
    with pytest.raises(Exception, match="rank 1"):
        step()
    assert value(variable).tolist() == [1, 2]
    optimizer.group = g.shrink()
    step()
    assert value(variable).tolist() == [0, 1]


if __name__ == "__main__":
    gc.freeze()
    with Job(len(RANKS), start="fork") as job:
        for check in CHECKS:
            if check.__name__ in sys.argv[2:] or not sys.argv[2:]:
                job.start(check)
                job.results([0] if check is CHECKS[-1] else None, patience=120)
                print("passed", check.__name__, flush=True)
