"""Runs MSCCL's XML on NumPy arrays as its runtime would. It shares no code with plait's reader."""

from collections import defaultdict, deque
from xml.etree import ElementTree

import numpy as np


def interpret(path, inputs, output_lengths, in_place, rng):
    """Each rank's output. A chunk is one element, and threadblocks run in a random order."""
    algo = ElementTree.parse(path).getroot()
    memory, blocks = [], []
    for rank, gpu in enumerate(algo):
        given, length = inputs[rank], output_lengths[rank]
        buffers = {"i": given.copy(), "o": np.full(length, np.nan)}
        if in_place and length and len(given):
            short, long = sorted("io", key=lambda name: len(buffers[name]))
            start = rank * len(buffers[short]) if len(given) != length else 0
            buffers[short] = buffers[long][start : start + len(buffers[short])]
            buffers["i"][:] = given
        memory.append(buffers | {"s": np.full(int(gpu.get("s_chunks")), np.nan)})
        blocks += [(rank, block) for block in gpu]
    done, published, wires = defaultdict(int), defaultdict(lambda: -1), defaultdict(deque)

    def advance(rank, block):
        lane, channel = int(block.get("id")), block.get("chan")
        if done[rank, lane] == len(block):
            return False
        step = block[done[rank, lane]].attrib
        kind = step["type"]
        incoming, outgoing = (
            wires[int(block.get("recv")), rank, channel],
            wires[rank, int(block.get("send")), channel],
        )
        receives, sends = kind[0] == "r" and kind != "re", kind[-1] == "s"
        is_early = int(step["depid"]) >= 0 and published[rank, int(step["depid"])] < int(
            step["deps"]
        )
        if is_early or (receives and not incoming) or (sends and len(outgoing) == 2):
            return False

        def chunks(side):
            return memory[rank][step[side + "buf"]][int(step[side + "off"]) :][: int(step["cnt"])]

        value = incoming.popleft() if receives else 0
        if kind in ("s", "rrs", "rrc", "rrcs", "cpy", "re"):
            value = value + chunks("src") + (chunks("dst") if kind == "re" else 0)
        if kind in ("r", "rcs", "rrc", "rrcs", "cpy", "re"):
            chunks("dst")[:] = value
        if sends:
            outgoing.append(value)
        if step["hasdep"] == "1":
            published[rank, lane] = done[rank, lane]
        done[rank, lane] += 1
        return True

    while sum(advance(*blocks[at]) for at in rng.permutation(len(blocks))):
        pass
    assert all(done[rank, int(block.get("id"))] == len(block) for rank, block in blocks), "deadlock"
    return [buffers["o"] for buffers in memory]
