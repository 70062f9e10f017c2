"""The verifier's short way, on arrays, for schedules whose data flows along trees.

In such a schedule there is one phase. Steps read only the input and messages, and write each chunk
of the output once. An input or a partial result goes into one reduction at most. That leaves no
race to look for: the only memory with two accesses is a chunk that is both input and output, and
what is written there has been made from what was read.

Whatever is not such a schedule, or is wrong, is left to the general passes, which name the fault.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from plait.schedule.agreement import AGREEMENT_CHANNEL
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.graph import Flags, Graph, Numbers, Runs, grouped, places_in, starts_of
from plait.schedule.steps import CALLERS_BUFFERS, Buffer
from plait.schedule.verifiable import Verifiable


class Forest(NamedTuple):
    """The fields of a `Proof` that differ between such schedules."""

    uneven: bool
    agrees: bool
    rounds_once: bool


class _NoForestError(Exception):
    pass


class _Chunks(NamedTuple):
    buffer: Numbers
    number: Numbers


def may_be_forest(schedule: Verifiable) -> bool:
    name = schedule.definition.name
    return (
        name in COLLECTIVES
        and name not in ("scan", "barrier")
        and schedule.size > 1
        and all(len(p.phases) == 1 and not p.lengths[Buffer.SCRATCH] for p in schedule.programs)
    )


def prove_forest(schedule: Verifiable, graph: Graph) -> Forest | None:
    try:
        return _Flow(schedule, graph).prove()
    except _NoForestError:
        return None


def _require(holds: Flags | np.bool_ | bool) -> None:
    if not np.all(holds):
        raise _NoForestError


def _ends(links: Numbers) -> Numbers:
    """Where following the links leads from each place. At an end, a place links to itself."""
    while not np.array_equal(further := links[links], links):
        links = further
    return links


class _Flow:
    """A *cell* is one chunk of one step's result. Inputs are numbered after the cells."""

    def __init__(self, schedule: Verifiable, graph: Graph) -> None:
        self._graph, self._root = graph, schedule.root
        self._collective = collective = schedule.definition
        self._size, self._chunks = size, chunks = schedule.size, schedule.programs[0].chunks
        self._lengths = np.array(schedule.programs[0].lengths[:2])
        self._held = chunks * np.array(
            [
                [collective.held(b, r, size, self._root) for r in range(size)]
                for b in CALLERS_BUFFERS
            ]
        )
        self._first_cell = starts_of(graph.width)
        self._rank = np.repeat(graph.rank, graph.width)
        self._cells = len(self._rank)

    def prove(self) -> Forest:
        graph = self._graph
        operands = np.bincount(graph.source_step, minlength=len(graph.steps))
        _require(not any(graph.column("after")) and not any(graph.column("action")))
        _require((graph.width > 0) & (operands > 0))
        _require(graph.messages.channel != AGREEMENT_CHANNEL)
        _require(self._collective.reduces or bool((operands == 1).all()))
        writers, written = self._writes()
        cell, operand, inputs = self._operands()

        # A cell is a copy of its origin, which is an input or a reduction.
        is_reduced = np.repeat(operands > 1, graph.width)[cell]
        links = np.arange(self._cells + len(inputs))
        links[cell[~is_reduced]] = operand[~is_reduced]
        origin = _ends(links.copy())
        # Any one of its inputs tells which chunk it is, and so its length.
        links[cell] = operand
        given_by, number = np.divmod(
            inputs[_ends(links)[: self._cells] - self._cells], self._lengths[Buffer.INPUT]
        )
        del links

        rank, (block, index) = self._rank[writers], np.divmod(written.number, self._chunks)
        owed = rank * (Buffer.INPUT in self._collective.per_rank) * self._chunks + index
        _require(number[writers] == owed)
        reduction, term = cell[is_reduced], origin[operand[is_reduced]]
        if self._collective.reduces:
            self._check_sums(reduction, term, origin[writers], inputs, number)
        else:
            is_roots = self._collective.root_only == Buffer.INPUT
            _require(given_by[writers] == (self._root if is_roots else block))
            self._check_own_copies(cell, operand, writers[given_by[writers] == rank])

        like = self._expand(graph.like, np.arange(len(graph.steps)))
        _require(like.number % self._chunks == number % self._chunks)
        counts = self._counts(_Chunks(np.zeros_like(number), number), given_by)
        uneven = np.array_equal(self._counts(like, self._rank), counts) and np.array_equal(
            self._counts(written, rank), counts[writers]
        )
        return Forest(
            uneven=self._collective.has_counts and uneven,
            agrees=not self._collective.rooted or self._all_hear_all(),
            rounds_once=bool((term >= self._cells).all()),
        )

    def _expand(self, runs: Runs, step_of_list: Numbers) -> _Chunks:
        """The chunks of lists that each have one for every cell of their step."""
        _require(runs.chunks(len(step_of_list)) == self._graph.width[step_of_list])
        _require((runs.buffer == Buffer.INPUT) | (runs.buffer == Buffer.OUTPUT))
        total = self._lengths[runs.buffer]
        _require((runs.first >= 0) & (runs.first < total))
        _require((runs.length >= 1) & (runs.length <= total))
        first = runs.first + self._graph.turn[step_of_list[runs.owner]] * runs.move
        buffer = np.repeat(runs.buffer, runs.length)
        number = (np.repeat(first, runs.length) + places_in(runs.length)) % self._lengths[buffer]
        return _Chunks(buffer, number)

    def _cells_of(self, steps: Numbers) -> Numbers:
        width = self._graph.width[steps]
        return np.repeat(self._first_cell[steps], width) + places_in(width)

    def _writes(self) -> tuple[Numbers, _Chunks]:
        """The cells that are stored, and where: every chunk of every output, once."""
        graph = self._graph
        into = graph.column("into")
        is_used = np.fromiter(map(bool, into), bool, len(into))
        steps = np.flatnonzero(is_used)
        is_used[graph.messages.sender] = True
        _require(is_used)
        written = self._expand(Runs.of(list(filter(None, into))), steps)
        cells = self._cells_of(steps)
        rank, held = self._rank[cells], self._held[Buffer.OUTPUT]
        _require((written.buffer == Buffer.OUTPUT) & (written.number < held[rank]))
        _require(len(cells) == held.sum())
        _require(np.bincount(starts_of(held)[rank] + written.number) == 1)
        return cells, written

    def _operands(self) -> tuple[Numbers, Numbers, Numbers]:
        """Pairs of a cell and an operand of it, and the rank and number of each input, as one."""
        graph, messages = self._graph, self._graph.messages
        is_local = ~graph.is_message
        steps = graph.source_step[is_local]
        local = itertools.compress(graph.sources, is_local.tolist())
        read = self._expand(Runs.of(list(local)), steps)  # type: ignore[arg-type]
        readers = self._cells_of(steps)
        rank = self._rank[readers]
        _require((read.buffer == Buffer.INPUT) & (read.number < self._held[Buffer.INPUT][rank]))
        inputs, which = np.unique(
            rank * self._lengths[Buffer.INPUT] + read.number, return_inverse=True
        )
        cell = np.append(readers, self._cells_of(messages.receiver))
        return cell, np.append(self._cells + which, self._cells_of(messages.sender)), inputs

    def _check_sums(
        self, reduction: Numbers, term: Numbers, stored: Numbers, inputs: Numbers, number: Numbers
    ) -> None:
        """What is stored is a tree whose leaves are one chunk of every rank's input."""
        _require(np.bincount(term) <= 1)
        links = np.arange(self._cells + len(inputs))
        links[term] = reduction
        top = _ends(links)[self._cells :]
        _require(np.bincount(top, minlength=len(links))[stored] == self._size)
        _require(top < self._cells)
        _require(number[top] == inputs % self._lengths[Buffer.INPUT])

    def _check_own_copies(self, cell: Numbers, operand: Numbers, own: Numbers) -> None:
        """A rank's own data comes straight from its input, so that in place nothing is written."""
        reads_input = np.zeros(self._cells, bool)
        reads_input[cell[operand >= self._cells]] = True
        _require(reads_input[own])

    def _counts(self, chunks: _Chunks, rank: Numbers) -> Numbers:
        """`Collective.count_of`, as one number."""
        block, per_rank = chunks.number // self._chunks, self._collective.per_rank
        if len(per_rank) == 2:
            is_input = chunks.buffer == Buffer.INPUT
            return np.where(is_input, rank * self._size + block, block * self._size + rank)
        return np.where(chunks.buffer == per_rank[0], block, rank) if per_rank else 0 * rank

    def _all_hear_all(self) -> bool:
        graph = self._graph
        before, after = graph.waits()
        by_step, starts = grouped(before, len(graph.steps))
        waiters, ranks = after[by_step].tolist(), graph.rank.tolist()
        by_rank = [1 << rank for rank in range(self._size)]
        heard = [by_rank[rank] for rank in ranks]
        for step in graph.order.tolist():
            by_rank[ranks[step]] |= heard[step]
            for waiter in waiters[starts[step] : starts[step + 1]]:
                heard[waiter] |= heard[step]
        return all(each.bit_count() == self._size for each in by_rank)
