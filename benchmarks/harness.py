"""What the benchmarks share: how a figure is reported, a call timed, and memory read."""

import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RECORDS_VARIABLE = "BENCHMARK_RECORDS"


def rounded(value: Any) -> Any:
    """To four digits, which is more than any timing repeats."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def emit(**fields: Any) -> None:
    """Print a record, and append it to the file of measure.py, if that runs this. On one rank."""
    fields = rounded(fields)
    print(*(f"{name}={value}" for name, value in fields.items()), sep="  ", flush=True)
    if path := os.environ.get(RECORDS_VARIABLE):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")


def slowest_seconds(group: Any, call: Callable[[], object]) -> float:
    """From a barrier to the call's end on the slowest rank."""
    group.barrier()
    start = time.perf_counter()
    call()
    return float(group.allreduce(time.perf_counter() - start, op="max"))


def memory_mib(field: str) -> float:
    """This process's VmRSS, VmHWM or RssAnon."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
