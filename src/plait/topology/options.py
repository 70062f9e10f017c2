"""The `:key=value` endings of a topology's name or file, for what it does not say itself."""

from __future__ import annotations

import re

from plait.errors import UsageError
from plait.topology.quantities import parse_bandwidth, parse_latency


class Options:
    def __init__(self, given: dict[str, str]) -> None:
        self._given = given

    def allow(self, *keys: str) -> None:
        for key in (key for key in self._given if key not in keys):
            known = f"its options are {', '.join(keys)}" if keys else "it takes none"
            raise UsageError(f"this topology has no option {key!r}; {known}")

    def text(self, key: str) -> str | None:
        return self._given.get(key)

    def bandwidth(self, key: str, default: float) -> float:
        return parse_bandwidth(self._given[key]) if key in self._given else default

    def latency(self, default: float = 1e-6) -> float:
        return parse_latency(self._given["latency"]) if "latency" in self._given else default

    def count(self, key: str, most: int) -> int:
        word = self._given.get(key, "1")
        if not (re.fullmatch("[0-9]{1,9}", word) and 1 <= int(word) <= most):
            raise UsageError(f"{key} must be a whole number from 1 to {most}, not {word[:40]!r}")
        return int(word)


def split_options(text: str) -> tuple[str, Options]:
    given: dict[str, str] = {}
    while found := re.fullmatch(r"(.+):([a-z_]+)=([^:]*)", text, re.DOTALL):
        text, key, value = found.groups()
        if key in given:
            raise UsageError(f"the option {key!r} is given twice")
        given[key] = value
    return text, Options(given)
