"""How each of Keras's backends calls a function of NumPy arrays, eagerly or from a graph."""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from plait.calls import tensors
from plait.calls.operands import Array
from plait.errors import UsageError

Tensor = Any
Variable = Any
HostFunction = Callable[[list[Array]], list[Array]]


class Backend(abc.ABC):
    def read(self, variable: Variable) -> Tensor:
        """The variable's value, which may follow later assignments."""
        return variable.value

    def snapshot(self, variable: Variable) -> Tensor:
        """The variable's value, which stays as it is."""
        return self.read(variable)

    @abc.abstractmethod
    def call(
        self, function: HostFunction, inputs: Sequence[Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        """Run `function` exactly once, in program order. Its results look like `like`."""

    def is_in_graph(self) -> bool:
        """Whether assignments take effect later, where no `except` can undo them."""
        return False

    def eagerly(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def finish_calls(self) -> None:
        """Wait for the calls that run behind the program's back."""
        return


class _TensorFlow(Backend):
    def __init__(self) -> None:
        self.tf = importlib.import_module("tensorflow")

    def read(self, variable: Variable) -> Tensor:
        return self.tf.convert_to_tensor(variable)  # it is copied only once it is overwritten

    @functools.cached_property
    def _turn(self) -> Variable:
        """A graph orders two `cond`s only if they share a variable, so all calls touch this one."""
        with self.tf.init_scope():
            return self.tf.Variable(0, trainable=False, name="plait_turn")

    def call(
        self, function: HostFunction, inputs: Sequence[Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        tf = self.tf
        if tf.distribute.has_strategy():
            raise UsageError("plait.keras takes the place of a tf.distribute strategy; use one")
        if tf.executing_eagerly():
            return list(map(tf.convert_to_tensor, function([np.asarray(x) for x in inputs])))
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise UsageError(
                "TensorFlow's XLA cannot call plait: pass jit_compile=False, or compile only the "
                "function that computes the gradients"
            )

        def flat(*arrays: Array) -> list[Array]:
            return function(list(map(np.asarray, arrays)))

        with tf.control_dependencies([self._turn.assign(0, read_value=False)]):
            results = tf.numpy_function(flat, inputs, [x.dtype for x in like], name="plait")
        results = tf.nest.flatten(results)
        with tf.control_dependencies(results):
            self._turn.assign(0, read_value=False)
        for result, model in zip(results, like, strict=True):
            result.set_shape(model.shape)
        return list(results)

    def is_in_graph(self) -> bool:
        return not self.tf.executing_eagerly()

    def eagerly(self) -> contextlib.AbstractContextManager[object]:
        scope: contextlib.AbstractContextManager[object] = self.tf.init_scope()
        return scope


class _Jax(Backend):
    def __init__(self) -> None:
        self.jax = importlib.import_module("jax")
        self.io_callback = importlib.import_module("jax.experimental").io_callback

    def call(
        self, function: HostFunction, inputs: Sequence[Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        def on_host(arrays: Sequence[Tensor]) -> list[Array]:
            return function(list(map(np.asarray, arrays)))

        if not any(isinstance(x, self.jax.core.Tracer) for x in inputs):
            self.finish_calls()
            return list(map(self.jax.device_put, on_host(inputs)))
        shapes = [self.jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
        return list(self.io_callback(on_host, shapes, inputs, ordered=True))

    def finish_calls(self) -> None:
        self.jax.effects_barrier()


class _Torch(Backend):
    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")

    def read(self, variable: Variable) -> Tensor:
        return variable.value.detach()

    def snapshot(self, variable: Variable) -> Tensor:
        return self.read(variable).clone()

    def call(
        self, function: HostFunction, inputs: Sequence[Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        torch = self.torch

        def run() -> list[Tensor]:
            arrays = [tensors.as_array(x.cpu(), "a variable", writable=False) for x in inputs]
            # By way of integers, since torch does not know NumPy's bfloat16.
            return [
                torch.from_numpy(result.view(f"i{result.itemsize}")).view(x.dtype).to(x.device)
                for result, x in zip(function(arrays), like, strict=True)
            ]

        return list((torch.compiler.disable(run) if torch.compiler.is_compiling() else run)())


_KINDS: dict[str, Callable[[], Backend]] = {
    "tensorflow": _TensorFlow,
    "jax": _Jax,
    "torch": _Torch,
}
_made: dict[str, Backend] = {}  # `torch.compile` warns of a `functools.cache`


def current() -> Backend:
    if keras.distribution.distribution() is not None:
        raise UsageError("plait.keras takes the place of keras.distribution; use one")
    if (name := keras.backend.backend()) not in _made:
        if name not in _KINDS:
            raise UsageError(f"plait.keras runs on {', '.join(_KINDS)}; KERAS_BACKEND is {name}")
        _made[name] = _KINDS[name]()
    return _made[name]
