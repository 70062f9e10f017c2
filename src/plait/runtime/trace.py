"""Writing a rank's calls and steps in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plait import _engine
from plait.utils import logs

_serials: dict[str, Iterator[int]] = {}  # a process has an endpoint for each `init` and `grow`


def write(endpoint: _engine.Endpoint, folder: str, rank: int) -> None:
    spans, dropped = endpoint.take_trace()
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    ]
    tracks: dict[tuple[int, int], int] = {}
    for number, (call, group, begin, end, lane, step, slice_number) in enumerate(spans):
        if call:
            # Calls overlap without nesting, which only asynchronous events may.
            name = call.partition("(")[0]
            shared = {"name": name, "cat": "call", "pid": rank, "tid": 0, "id": number}
            events.append(shared | {"ph": "b", "ts": begin, "args": {"call": call}})
            events.append(shared | {"ph": "e", "ts": end})
        else:
            track = tracks.setdefault((group, lane), len(tracks) + 1)
            place = {"pid": rank, "tid": track, "ts": begin, "dur": end - begin}
            facts = {"name": f"step {step}", "cat": "step", "args": {"slice": slice_number}}
            events.append({"ph": "X"} | place | facts)
    for (group, lane), track in tracks.items():
        label = {"name": f"group {group:x}, lane {lane}"}
        events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": label})
    if dropped:
        logs.warn(f"the trace of rank {rank} is full, and lacks its last {dropped} spans")

    stem = f"plait-{rank}-{os.getpid()}"
    serial = next(_serials.setdefault(stem, itertools.count(1)))
    path = Path(folder, f"{stem}.json" if serial == 1 else f"{stem}-{serial}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        logs.warn(f"cannot write the trace: {error}")
