"""Tensors that stand for others while a module runs, and hand every operator to an interpreter."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from _plait_torch.patches import converting_inputs_of_custom_functions
from plait.errors import UsageError
from plait.sharding.layout import Shape
from plait.torch.autosharding.calls import Call, name_of
from plait.torch.autosharding.rewrites import REWRITES

_METADATA = {"__get__", "is_floating_point", "is_complex", "element_size", "is_contiguous"}
_METADATA |= {"get_device", "is_signed", "is_inference"}
_RESHAPED_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "detach_"}
_REFUSED = {"__set__", "set_", "resize_", "resize_as_", "as_strided", "as_strided_"}


class Interpreter(Protocol):
    def run(self, call: Call) -> Any: ...

    def whole(self, proxy: Any) -> Tensor: ...


class Proxy(Tensor):
    """It has the whole tensor's shape and no data."""

    interpreter: Interpreter
    whole_shape: Shape
    source: str | None
    """The parameter from which alone it was computed, as a transposed weight is."""
    sample: Tensor
    """A tensor that has its dtype and device."""

    def __new__(
        cls, interpreter: Interpreter, shape: Shape, sample: Tensor, source: str | None, *_: Any
    ) -> Self:
        self: Self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=sample.dtype, device=sample.device
        )
        self.interpreter, self.whole_shape = interpreter, shape
        self.sample, self.source = sample, source
        return self

    # These are asked for too often to go by `__torch_function__`.
    shape: Any = property(lambda self: torch.Size(self.whole_shape))
    ndim: Any = property(lambda self: len(self.whole_shape))
    dtype: Any = property(lambda self: self.sample.dtype)
    device: Any = property(lambda self: self.sample.device)
    nbytes: Any = property(lambda self: self.numel() * self.sample.itemsize)
    data: Any = property(lambda self: self.detach())
    T: Any = property(lambda self: self.permute(list(range(self.ndim))[::-1]))
    mT: Any = property(lambda self: self.transpose(-2, -1))

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.whole_shape[dim]

    def dim(self) -> int:
        return len(self.whole_shape)

    def numel(self) -> int:
        return math.prod(self.whole_shape)

    def __len__(self) -> int:
        return self.whole_shape[0]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        call = Call(function, tuple(args), kwargs or {})
        if rewrite := REWRITES.get(function):
            if (result := rewrite(call)) is not NotImplemented:
                return result
        elif (name := getattr(function, "__name__", "")) in _SPECIAL:
            return _special(call, name)
        first = args[0] if args else None
        if not isinstance(first, Proxy):
            first = next(each for each in call.describe(id)[0] if isinstance(each, Proxy))
        return first.interpreter.run(call)

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UsageError(f"compiled code called {function} on a tensor of a sharded module")


_SPECIAL = _METADATA | _RESHAPED_IN_PLACE | _REFUSED


def _special(call: Call, name: str) -> Any:
    proxy, *rest = call.args
    if name in _RESHAPED_IN_PLACE:
        proxy.__dict__ = getattr(proxy, name[:-1])(*rest, **call.kwargs).__dict__
        return proxy
    if name in _REFUSED:
        raise UsageError(
            f"{name_of(call.function)} depends on storage, which a split does not keep"
        )
    if name == "__get__" and (attribute := _attribute(call)) in ("real", "imag"):
        return getattr(torch, attribute)(proxy)
    if name == "__get__" and attribute in ("H", "mH"):
        return proxy.mT.conj()
    return call.function(proxy.sample, *rest, **call.kwargs)


def _attribute(call: Call) -> str:
    return str(getattr(getattr(call.function, "__self__", None), "__name__", ""))


def _as_whole(args: Any) -> Any:
    """Autograd cannot see through a proxy, so a custom `Function` gets whole tensors."""
    if not any(isinstance(each, Proxy) for each in args):
        return args
    return tuple(each.interpreter.whole(each) if isinstance(each, Proxy) else each for each in args)


def leader_of(tensors: Sequence[Tensor]) -> int | None:
    """The input whose split an operator follows: the largest, and an activation if there is one."""
    proxies = [(i, each) for i, each in enumerate(tensors) if isinstance(each, Proxy)]
    ranked = [
        (not each.source, each.dtype.is_floating_point, each.numel(), -i) for i, each in proxies
    ]
    return -max(ranked)[-1] if ranked else None


def weight_of(tensors: Sequence[Tensor]) -> int | None:
    """The input under whose name a plan has an operator: the largest from a parameter."""
    proxies = [(i, each) for i, each in enumerate(tensors) if isinstance(each, Proxy)]
    ranked = [(each.ndim, each.numel(), -i) for i, each in proxies if each.source]
    return -max(ranked)[-1] if ranked else None


def batch_of(inputs: Any) -> int:
    """The length of the first tensor."""
    tensors = (each for each in pytree.tree_leaves(inputs) if isinstance(each, Tensor))
    return next((each.shape[0] for each in tensors if each.ndim), 1)


def keeps_split(result: Any, has_gradients: bool) -> Callable[[Tensor], bool]:
    """Which outputs are gathered only if they are used. Training reads only a model's own loss."""
    loss = result.get("loss") if isinstance(result, Mapping) and has_gradients else None
    return lambda output: isinstance(loss, Tensor) and output is not loss


@contextlib.contextmanager
def replaced_parameters(
    module: nn.Module, replace: Callable[[nn.Module, str, Tensor], Tensor]
) -> Iterator[None]:
    """By proxies, while the module runs. One with several names is replaced once."""
    slots = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in owner._parameters.items()
        if parameter is not None
    ]
    made: dict[int, Any] = {}
    try:
        for owner, name, parameter in slots:
            if id(parameter) not in made:
                made[id(parameter)] = replace(owner, name, parameter)
            owner._parameters[name] = made[id(parameter)]
        with converting_inputs_of_custom_functions(_as_whole):
            yield
    finally:
        for owner, name, parameter in slots:
            owner._parameters[name] = parameter
