"""The lane that lets a rank hear from all others where the data does not.

Every message carries the call's signature, so a chain of messages from each rank proves that all
made the same call. Dissemination builds those chains in ceil(log2(size)) rounds of signals.
"""

from __future__ import annotations

from plait.schedule.steps import Lane, Peer, Program, Step

AGREEMENT_CHANNEL = 255


def distances(size: int) -> list[int]:
    """The powers of two below ``size``, smallest first."""
    return [1 << exponent for exponent in range((size - 1).bit_length())]


def agreement_lane(rank: int, size: int) -> Lane:
    steps = []
    for distance in distances(size):
        steps.append(Step(to=(Peer((rank + distance) % size, AGREEMENT_CHANNEL),)))
        steps.append(Step(sources=(Peer((rank - distance) % size, AGREEMENT_CHANNEL),)))
    return tuple(steps)


def with_agreement(program: Program) -> Program:
    """``program`` with the agreement lane after the other lanes of its first phase."""
    if program.size == 1:
        return program
    first, *rest = program.phases
    return program._replace(phases=((*first, agreement_lane(program.rank, program.size)), *rest))
