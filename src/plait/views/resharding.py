"""A resharding's plan in words and as JSON."""

from __future__ import annotations

from collections.abc import Iterator

from plait.cost import units
from plait.cost.model import PARTS
from plait.sharding.report import Report
from plait.topology.printable import printable

_RANKS_SHOWN, _BOXES_SHOWN = 8, 8


def lines(report: Report) -> Iterator[str]:
    plan, topology, method, price, received, peak, gathered = report
    place = printable(topology.name)
    yield f"{plan.shape} of {plan.dtype} from {plan.src} to {plan.dst} on {place}: {method}"
    for rank in range(min(plan.size, _RANKS_SHOWN)):
        boxes, replica = plan.overlay.taken_by(rank)
        yield f"\nrank {rank} receives {units.size(received[rank])}"
        for box in boxes[:_BOXES_SHOWN]:
            ranges = ", ".join(f"{s.start}:{s.start + s.length}" for s in box.stretches)
            givers = plan.overlay.givers(box, replica)
            names = " + ".join(f"rank {giver}" for giver in givers[:4]) + " + ..." * (
                len(givers) > 4
            )
            yield f"  [{ranges}] {'it has' if givers == [rank] else f'from {names}'}"
        yield from [f"  and {len(boxes) - _BOXES_SHOWN} more"] * (len(boxes) > _BOXES_SHOWN)
    yield from [f"\nand {plan.size - _RANKS_SHOWN} more ranks"] * (plan.size > _RANKS_SHOWN)
    bound = units.size(plan.least_received * plan.dtype.itemsize)
    parts = ", ".join(f"{part} {units.duration(getattr(price, part))}" for part in PARTS)
    yield f"\nreceived: {units.size(sum(received))} in all, and no plan can do with under {bound}"
    yield f"peak memory: {units.size(peak)} a rank, which is the output"
    yield f"cost: {units.duration(price.seconds)}; {parts}"
    if gathered:
        time, memory = units.duration(gathered[0]), units.size(gathered[1])
        yield f"gathering and then copying: {time}, and {memory}"


def as_json(report: Report) -> dict[str, object]:
    plan, _, method, price, received, peak, gathered = report
    return {
        "method": method,
        "received_bytes": received,
        "bound_bytes": plan.least_received * plan.dtype.itemsize,
        "peak_bytes": peak,
        "predicted_us": price.seconds * 1e6,
        **{f"{part}_us": getattr(price, part) * 1e6 for part in PARTS},
        "gather_then_copy_us": gathered and gathered[0] * 1e6,
    }
