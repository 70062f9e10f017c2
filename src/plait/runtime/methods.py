"""What wraps the methods of a `Group`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from plait import _engine
from plait.calls.dispatch import KIND

Method = TypeVar("Method", bound=Callable[..., Any])

_ARRAYS, _OBJECTS, _SENDRECV = range(3)  # `Form` in fast_path.cpp


def collective(method: Method) -> Method:
    """A call that fails before it starts still takes its turn, and the other ranks learn why.

    Otherwise this rank's next call would pair with the one that the others are making.
    """

    @functools.wraps(method)
    def guarded(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = group._communicator.collectives
        try:
            return method(group, *args, **kwargs)
        except BaseException as error:
            group._refuse_unless_started(before, method.__name__, error)
            raise

    return guarded  # type: ignore[return-value]


def fast(method: Method) -> Method:
    """The engine runs the plain case of this method itself, with the same result."""
    name = method.__name__.removesuffix("_object")
    if name == "sendrecv":
        kind, form = KIND["send"], _SENDRECV
    else:
        kind, form = KIND[name], _ARRAYS if name == method.__name__ else _OBJECTS
    accelerated = _engine.fast_path(kind, method, form)
    functools.update_wrapper(accelerated, method)
    return accelerated
