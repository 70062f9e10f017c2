"""Adasum for Keras 3, on TensorFlow, JAX or PyTorch, and for TensorFlow's own training loops."""

from plait.utils.extras import how_to_install

try:
    import keras  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"plait.keras needs Keras 3 and its backend ({error}): "
        + how_to_install("keras tensorflow", "keras")
    ) from error

from plait.keras._metrics import AverageMetrics
from plait.keras._optimizer import AdasumOptimizer, load_model
from plait.keras._variables import broadcast_variables

__all__ = ["AdasumOptimizer", "AverageMetrics", "broadcast_variables", "load_model"]
