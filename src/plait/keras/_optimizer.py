"""Adasum of the steps that each rank's own Keras optimizer takes."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from keras.optimizers import LossScaleOptimizer, Optimizer

from plait.errors import UsageError
from plait.keras import _backends
from plait.keras._backends import Tensor, Variable
from plait.keras._exchange import Exchange, checked_group
from plait.keras._variables import broadcast_variables
from plait.runtime.group import Group
from plait.schedule.adasum import OPERATORS

_VERSION = 1
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_OWN = ("built", "group", "inner_optimizer", "name")


class AdasumOptimizer(Optimizer):
    """Each rank steps `optimizer` on its own gradients, and all then move by Adasum of the steps.

    Variables start as rank 0's and stay equal on all ranks, but each rank has its own optimizer
    state. Settings such as `learning_rate` are the inner optimizer's. `group` can be set later.

    Schedules, clipping and weight decay act on the inner optimizer, and constraints and `use_ema`
    on the combined step. With its `gradient_accumulation_steps=k`, only every k-th step is
    exchanged. The exchange runs on the host, and the step of a sparse gradient travels dense.

    Variables that are not trained stay each rank's own. Each step compares a few entries of the
    others, and if they differ, all ranks take rank 0's, with a warning. A failed step leaves the
    variables as they were, but the inner optimizer's state has advanced. From inside a graph,
    plait's errors arrive as the backend's, with plait's message.
    """

    def __init__(
        self,
        optimizer: Optimizer | str,
        group: Group | None,
        *,
        op: str = "adasum",
        transfer_dtype: str | None = None,
        name: str | None = None,
    ) -> None:
        _backends.current()
        inner = keras.optimizers.get(optimizer)
        _check_inner(inner)
        if op not in OPERATORS:
            raise UsageError(f"unknown op {op!r}; choose from {', '.join(OPERATORS)}")
        if transfer_dtype is not None:
            with contextlib.suppress(ValueError):
                transfer_dtype = keras.backend.standardize_dtype(transfer_dtype)
            if transfer_dtype not in _FLOATS:
                raise UsageError(f"transfer_dtype must be a float's, not {transfer_dtype!r}")
        super().__init__(learning_rate=0.0, name=name)
        for setting in list(filter(_is_inners, vars(self))):
            del self.__dict__[setting]
        self.inner_optimizer = inner
        self._exchange = Exchange(op, transfer_dtype)
        self.group = group
        _make_loss_scaling_collective()

    def __getattr__(self, name: str) -> Any:
        # `SwapEMAWeights` looks for the averages here if a `LossScaleOptimizer` is outside.
        is_shared = _is_inners(name) or name == "_model_variables_moving_average"
        if is_shared and "inner_optimizer" in vars(self):
            return getattr(self.inner_optimizer, name)
        raise AttributeError(f"AdasumOptimizer has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_inners(name) and "inner_optimizer" in vars(self):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> Iterable[str]:
        """Keras saves what it finds here, and would store the inner optimizer's state twice."""
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    @property
    def group(self) -> Group | None:
        """The ranks that train together. Set it after a `shrink` or a `grow`."""
        return self._exchange.group

    @group.setter
    def group(self, group: Group | None) -> None:
        self._exchange.group = None if group is None else checked_group(group)

    @property
    def variables(self) -> list[Variable]:
        return list(self.inner_optimizer.variables)

    @property
    def iterations(self) -> Tensor:
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Tensor:
        return self.inner_optimizer.learning_rate

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        self.inner_optimizer.set_weights(weights)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.inner_optimizer.scale_loss(loss)

    def build(self, variables: Sequence[Variable]) -> None:
        """All ranks call it, or the first step does. It broadcasts rank 0's variables."""
        for variable in variables:
            if keras.backend.standardize_dtype(variable.dtype) not in _FLOATS:
                raise UsageError(f"Adasum is not defined for {variable.name}, of {variable.dtype}")
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
            self.inner_optimizer.built = True
        self.__dict__["_trainable_variables"] = list(variables)  # untracked: they are the model's
        if self.group is not None and variables:
            with _backends.current().eagerly():
                broadcast_variables(variables, self.group)
        self.built = True

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, Variable]]) -> Tensor:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """All ranks call it. A variable without a gradient takes a step of zero.

        If this builds the optimizer, a rank whose variables were not rank 0's drops its gradients.
        """
        backend, inner = _backends.current(), self.inner_optimizer
        self._exchange.required_group()
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        if not self.built:
            if not (known := inner._trainable_variables or trainable_variables):
                raise UsageError("pass the variables with the gradients, or call `build` first")
            # A graph has yet to compute its gradients. Others are those of the values until now.
            before = [] if backend.is_in_graph() else list(map(backend.snapshot, known))
            self.build(known)
            if not all(map(_still_has, known, before)):
                grads = _dropped(grads, trainable_variables or known)
        variables = [x for x in self._trainable_variables if not _is_statistic(x)]
        old = list(map(backend.snapshot, variables))
        steps_before = [ops.add(each.iterations, 0) for each in _stepping(inner)]
        with _without_averages(inner):
            inner.apply(grads, trainable_variables)
        stepped = list(map(backend.read, variables))

        if backend.is_in_graph():
            # A failed exchange ends the graph, and must leave the variables as they were.
            _assign(variables, old)
            old = list(map(backend.read, variables))
        combine = functools.partial(backend.call, self._exchange.step, old + stepped, old)
        try:
            if inner.gradient_accumulation_steps:
                has_stepped = ops.not_equal(inner.iterations, steps_before[0])
                combined = ops.cond(has_stepped, lambda: combine(), lambda: stepped)
            else:
                combined = combine()
        except BaseException:
            _assign(variables, old)
            raise
        _assign(variables, combined)

        for variable in variables:
            if variable.constraint is not None:  # a sum of allowed steps need not be allowed
                variable.assign(variable.constraint(variable))
        for each, steps in zip(_stepping(inner), steps_before, strict=True):
            if each.use_ema:
                _update_averages(each, steps)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """All ranks call it, as `fit` does at its end. It raises if some are still training."""
        _backends.current().finish_calls()
        self._exchange.end()
        self.inner_optimizer.finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "optimizer": keras.optimizers.serialize(self.inner_optimizer),
            "op": self._exchange.op,
            "transfer_dtype": self._exchange.transfer_dtype,
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        options = dict(config)
        if (version := options.pop("version", None)) not in range(1, _VERSION + 1):
            raise UsageError(f"the optimizer has version {version}; plait reads up to {_VERSION}")
        inner = keras.optimizers.deserialize(options.pop("optimizer"), custom_objects)
        return cls(inner, None, **options)


keras.saving.register_keras_serializable("plait")(AdasumOptimizer)


def load_model(path: str | os.PathLike[str], group: Group, **options: Any) -> keras.Model:
    """`keras.saving.load_model`, for a model that goes on training by Adasum in `group`.

    A plain optimizer in the file gets wrapped, and keeps its state.

    Any number of ranks can load one file, and then share its state. Without plait, the file opens
    with `compile=False`.
    """
    checked_group(group)
    model = keras.saving.load_model(path, **options)
    if (optimizer := getattr(model, "optimizer", None)) is None:
        return model
    is_scaled = isinstance(optimizer, LossScaleOptimizer)
    inner = optimizer.inner_optimizer if is_scaled else optimizer
    if not isinstance(inner, AdasumOptimizer):
        inner = AdasumOptimizer(inner, None)
        if optimizer.built:
            inner.build(model.trainable_variables)
        if is_scaled:
            optimizer.inner_optimizer = inner
        else:
            model.optimizer = inner
    inner.group = group
    return model


def _is_inners(name: str) -> bool:
    return not name.startswith("_") and name not in _OWN


def _stepping(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and the parts of a `MultiOptimizer`."""
    return [optimizer, *getattr(optimizer, "optimizers", ())]


def _check_inner(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"expected an optimizer of Keras 3, not {optimizer!r}")
    if isinstance(optimizer, LossScaleOptimizer):
        raise UsageError(
            "loss scaling goes outside, so that all ranks skip a step together: write "
            "LossScaleOptimizer(AdasumOptimizer(...)), or leave it to `compile`"
        )
    if any(isinstance(each, AdasumOptimizer) for each in _stepping(optimizer)):
        raise UsageError("the optimizer uses Adasum already")


def _is_statistic(variable: Variable) -> bool:
    """What a gradient overwrites, such as a scale of float8, takes no step."""
    return getattr(variable, "overwrite_with_gradient", False)


def _still_has(variable: Variable, value: Tensor) -> bool:
    now, before = map(ops.convert_to_numpy, (_backends.current().read(variable), value))
    return np.asarray(now).tobytes() == np.asarray(before).tobytes()


def _dropped(grads: Sequence[Tensor], variables: Sequence[Variable]) -> list[Tensor]:
    read = _backends.current().read
    return [
        grad if grad is None or _is_statistic(variable) else ops.zeros_like(read(variable))
        for grad, variable in zip(grads, variables, strict=True)
    ]


def _assign(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@contextlib.contextmanager
def _without_averages(optimizer: Optimizer) -> Iterator[None]:
    """Keras would average this rank's own steps, and end `fit` with other weights on each rank."""
    averaging = [each for each in _stepping(optimizer) if each.use_ema]
    for each in averaging:
        each.use_ema = False
    try:
        yield
    finally:
        for each in averaging:
            each.use_ema = True


def _update_averages(optimizer: Optimizer, steps_before: Tensor) -> None:
    backend = _backends.current()
    averages = getattr(optimizer, "_model_variables_moving_average", ())
    for variable, average in zip(optimizer._trainable_variables, averages, strict=True):
        if average is None:
            continue
        value = backend.read(variable)
        momentum = ops.cast(steps_before != 0, variable.dtype) * optimizer.ema_momentum
        updated = momentum * backend.read(average) + (1 - momentum) * value
        average.assign(updated)
        if period := optimizer.ema_overwrite_frequency:
            variable.assign(ops.where((steps_before + 1) % period == 0, updated, value))


@functools.cache
def _make_loss_scaling_collective() -> None:
    """A `LossScaleOptimizer` around ours skips a step if any rank overflows. Others are as before.

    `compile` adds one unasked, and it tells its inner optimizer nothing of a step that it skips.
    """
    check_own = LossScaleOptimizer.check_finite

    @functools.wraps(check_own)
    def check_finite(scaler: LossScaleOptimizer, grads: Sequence[Tensor]) -> Tensor:
        is_finite = check_own(scaler, grads)
        for each in _stepping(scaler.inner_optimizer):
            if isinstance(each, AdasumOptimizer):
                flags = [ops.convert_to_tensor(is_finite)]
                (is_finite,) = _backends.current().call(each._exchange.all_finite, flags, flags)
        return is_finite

    LossScaleOptimizer.check_finite = check_finite
