"""The broadcast of variables."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import keras

from plait.errors import UsageError
from plait.keras import _backends, _exchange
from plait.keras._backends import Variable
from plait.runtime.group import Group


def broadcast_variables(variables: Iterable[Variable], group: Group, *, root: int = 0) -> None:
    """Give Keras's or TensorFlow's variables the values that they have on `root`.

    All ranks call it, eagerly or inside a `tf.function`.
    """
    backend, group = _backends.current(), _exchange.checked_group(group)
    if not isinstance(variables, Iterable) or hasattr(variables, "assign"):
        raise UsageError(f"expected a list of variables, such as model.weights, not {variables!r}")
    if not (chosen := list(variables)):
        raise UsageError("there are no variables to broadcast; build the model first")
    for variable in chosen:
        if not hasattr(variable, "assign"):
            raise UsageError(f"expected variables, and got a {type(variable).__name__}")
        if keras.backend.standardize_dtype(variable.dtype) == "string":
            raise UsageError(f"{variable.name} holds strings; send those with broadcast_object")
    values = list(map(backend.read, chosen))
    results = backend.call(functools.partial(_exchange.broadcast, group, root), values, values)
    for variable, result in zip(chosen, results, strict=True):
        variable.assign(result)
