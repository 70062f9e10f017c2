"""Metrics that are the same on all ranks."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from plait.errors import MismatchError
from plait.keras import _backends, _exchange
from plait.runtime.group import Group


class AverageMetrics(keras.callbacks.Callback):
    """Replaces an epoch's metrics by their mean over the ranks, for the callbacks after it.

    `EarlyStopping` and `ReduceLROnPlateau` then decide alike on all ranks.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = _exchange.checked_group(group)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Keras calls it."""
        _backends.current().finish_calls()
        logs = {} if logs is None else logs
        own = {
            name: keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else x
            for name, x in logs.items()
        }
        try:
            everyones = self._group.allgather_object(own)
        except MismatchError as error:
            raise MismatchError(f"{error}\n{_exchange.UNEVEN}") from None
        # A rank also gets the metrics that only others have, as when one of them validates.
        for name in dict.fromkeys(name for each in everyones for name in each):
            values = np.array([each[name] for each in everyones if name in each])
            if values.dtype.kind not in "OSU":
                mean = values.mean(axis=0, dtype=np.float64)
                logs[name] = mean if mean.ndim else float(mean)
