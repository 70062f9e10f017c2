"""Runs MSCCL's XML on NumPy arrays as its runtime would. It shares no code with plait's reader."""

import itertools
from collections import defaultdict, deque
from xml.etree import ElementTree

import numpy as np


def assert_loads(path, target):
    """The checks of a runtime's parser, and what its interpreter takes for granted."""
    algo = ElementTree.parse(path).getroot()
    size, loop, kind = len(algo), int(algo.get("nchunksperloop")), algo.get("coll")
    share = loop // size
    lengths = {
        "allgather": (share, loop),
        "reduce_scatter": (loop, share),
        "reducescatter": (loop, share),
        "gather": (loop, loop * size),
        "scatter": (loop * size, loop),
    }.get(kind, (loop, loop))
    most = int(algo.get("maxBytes"))
    assert int(algo.get("minBytes")) <= most and int(algo.get("nthreads", 0)) % 32 == 0
    sends, receives = [], []
    for rank, gpu in enumerate(algo):
        assert len(gpu) and all(
            int(gpu.get(f"{b}_chunks")) in (0, n) for b, n in zip("io", lengths, strict=True)
        )
        assert target == "rccl-xml" or most * int(gpu.get("s_chunks")) // loop <= 1 << 30
        for block in gpu:
            sends.append((rank, int(block.get("send")), block.get("chan")))
            receives.append((int(block.get("recv")), rank, block.get("chan")))
            _assert_steps_load(gpu, [step.attrib for step in block])
    sends, receives = ([each for each in ends if -1 not in each] for ends in (sends, receives))
    assert sorted(sends) == sorted(set(receives)) and all(a != b for a, b, _ in sends)


def _assert_steps_load(gpu, steps):
    fused = 1
    for step, following in itertools.zip_longest(steps, steps[1:], fillvalue={}):
        for side in ("src", "dst"):
            assert int(step[side + "off"]) < int(gpu.get(step[side + "buf"] + "_chunks"))
        if step["type"] == "nop":
            assert step["hasdep"] == "0" and "-1" not in (step["depid"], following.get("depid"))
        same = all(
            step[key] == following.get(key) for key in ("type", "dstbuf", "dstoff", "srcbuf")
        )
        if same and (step["type"], step["hasdep"], following["depid"]) == ("re", "0", "-1"):
            fused += 1
            assert fused <= 16 and step["cnt"] == following["cnt"]
        else:
            fused = 1


def interpret(path, inputs, output_lengths, in_place, rng):
    """Each rank's output. A chunk is an element and a message. Threadblocks take random turns."""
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
    moved = defaultdict(int)  # chunks of the current step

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
            return memory[rank][step[side + "buf"]][int(step[side + "off"]) + moved[rank, lane] :][
                :1
            ]

        value = incoming.popleft() if receives else 0
        if kind in ("s", "rrs", "rrc", "rrcs", "cpy", "re"):
            value = value + chunks("src") + (chunks("dst") if kind == "re" else 0)
        if kind in ("r", "rcs", "rrc", "rrcs", "cpy", "re"):
            chunks("dst")[:] = value
        if sends:
            outgoing.append(value)
        moved[rank, lane] += 1
        if moved[rank, lane] < int(step["cnt"]):
            return True
        moved[rank, lane] = 0
        if step["hasdep"] == "1":
            published[rank, lane] = done[rank, lane]
        done[rank, lane] += 1
        return True

    while sum(advance(*blocks[at]) for at in rng.permutation(len(blocks))):
        pass
    assert all(done[rank, int(block.get("id"))] == len(block) for rank, block in blocks), "deadlock"
    return [buffers["o"] for buffers in memory]
