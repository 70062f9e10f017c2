"""Bandwidths and latencies as people write them."""

import re

from plait.errors import UsageError

_QUANTITY = re.compile(r"([0-9][0-9.,' ]*(?:[eE][-+]?[0-9]{1,3})?|[.,][0-9]+) ?(.*)")
# Thousands that cannot be decimals, as another mark follows: 1,200.5 or 1.200.000.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}(?=[.,])(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
_BANDWIDTH = re.compile(r"([kmgt]i?)?(b|bits?|bytes?) ?(?:ps|/ ?s|/ ?sec|/ ?second)", re.I)
_SECONDS = {"s": 1.0, "ms": 1e3, "us": 1e6, "µs": 1e6, "μs": 1e6, "ns": 1e9}


def parse_bandwidth(text: str) -> float:
    """Bytes a second. A capital B is a byte, and a small one a bit."""
    number, unit = _split(text, "bandwidth", "25 GB/s or 100 Gbit/s")
    if not (found := _BANDWIDTH.fullmatch(unit)):
        raise UsageError(f"the bandwidth {text[:40]!r} needs a unit, as in 25 GB/s or 100 Gbit/s")
    prefix, what = (found[1] or " ").lower(), found[2]
    scale: int = (1024 if prefix.endswith("i") else 1000) ** " kmgt".index(prefix[0])
    is_bytes = what == "B" or what.lower().startswith("byte")
    return number * scale / (1 if is_bytes else 8)


def parse_latency(text: str) -> float:
    """Seconds."""
    number, unit = _split(text, "latency", "1 us")
    parts = _SECONDS.get(re.sub(r"sec(ond)?s?$", "s", unit.lower()))
    if parts is None and (number or unit):
        raise UsageError(f"the latency {text[:40]!r} needs a unit: s, ms, us or ns")
    return number / (parts or 1)


def _split(text: str, what: str, example: str) -> tuple[float, str]:
    if found := _QUANTITY.fullmatch(" ".join(text.split())):
        digits = found[1].strip()
        if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", digits):
            raise UsageError(
                f"the comma in the {what} {text[:40]!r} may mark thousands or decimals; "
                f"write {digits.replace(',', '')} or {digits.replace(',', '.')}"
            )
        if grouped := _GROUPED.fullmatch(digits):
            digits = digits.replace(grouped[1], "")
        digits = re.sub(r"[' ](?=[0-9]{3}(?![0-9]))", "", digits).replace(",", ".")
        if re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE].*)?", digits):
            return float(digits), found[2]
    raise UsageError(f"expected a {what} such as {example}, not {text[:40]!r}")
