"""Sizes, rates and times as people read them."""

from __future__ import annotations


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= step
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:,.0f} {unit}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def rate(bytes_a_second: float) -> str:
    return _scaled(bytes_a_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("µs", "ms", "s"))
