"""The lane that lets a rank hear from all others where the data does not.

Every message carries the call's signature, so a chain of messages from each rank proves that all
made the same call. Dissemination builds those chains in ceil(log2(size)) rounds of signals. A few
ranks do it in one round, with a signal wherever the program has no message of its own.
"""

from __future__ import annotations

from plait.schedule.steps import Lane, Peer, Program, Step

AGREEMENT_CHANNEL = 255

_ONE_ROUND_UP_TO = 4


def distances(size: int) -> list[int]:
    """The powers of two below ``size``, smallest first."""
    return [1 << exponent for exponent in range((size - 1).bit_length())]


def with_agreement(program: Program) -> Program:
    """``program`` with the agreement lane after the other lanes of its first phase."""
    if program.size == 1:
        return program
    lane = _one_round(program) if program.size <= _ONE_ROUND_UP_TO else _dissemination(program)
    first, *rest = program.phases
    return program._replace(phases=((*first, lane), *rest))


def without_last_lane(program: Program) -> Program:
    """Undoes `with_agreement`."""
    first, *rest = program.phases
    return program._replace(phases=(first[:-1], *rest))


def _dissemination(program: Program) -> Lane:
    rank, size = program.rank, program.size
    steps = []
    for distance in distances(size):
        steps.append(Step(to=(Peer((rank + distance) % size, AGREEMENT_CHANNEL),)))
        steps.append(Step(sources=(Peer((rank - distance) % size, AGREEMENT_CHANNEL),)))
    return tuple(steps)


def _one_round(program: Program) -> Lane:
    steps = [step for lane in program.phases[0] for step in program.unroll(lane)]
    told = {peer.rank for step in steps for peer in step.to}
    heard = {each.rank for step in steps for each in step.sources if isinstance(each, Peer)}
    others = [Peer(rank, AGREEMENT_CHANNEL) for rank in range(program.size) if rank != program.rank]
    signals = [Step(to=(peer,)) for peer in others if peer.rank not in told]
    waits = [Step(sources=(peer,)) for peer in others if peer.rank not in heard]
    return (*signals, *waits)
