"""The `plait` logger. Importing `logging` is slow, so that waits until something is logged."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


def _logger() -> logging.Logger:
    import logging

    return logging.getLogger("plait")


def print_from(level: str) -> None:
    import logging

    logger = _logger()
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s plait %(levelname)s: %(message)s"))
        logger.addHandler(handler)


def warn(text: str) -> None:
    _logger().warning("%s", text)


def info(template: str, *values: object) -> None:
    if "logging" in sys.modules:  # otherwise nobody can have asked for this level
        _logger().info(template, *values)


def debug(template: str, *values: object) -> None:
    if "logging" in sys.modules:
        _logger().debug(template, *values)
