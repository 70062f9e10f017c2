"""Measuring the topology that a group runs on."""

from plait.calibration.survey import Progress, calibrate

__all__ = ["Progress", "calibrate"]
