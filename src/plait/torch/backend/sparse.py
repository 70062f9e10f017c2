"""Allreduce of sparse tensors: every rank gathers all entries, and adds them in rank order."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait.calls.tensors import as_array
from plait.errors import MismatchError, UsageError
from plait.runtime.group import Group
from plait.torch.backend import averages, reductions

_HEADER = np.dtype([("entries", "i8"), ("terms", "S248")])


def allreduce(group: Group, tensor: Tensor, reduce_op: Any, limit: float | None) -> None:
    """It blocks, since a rank cannot size its buffers until it has heard from all."""
    op, factor = reductions.operator_of(reduce_op)
    if op not in ("sum", "avg"):
        raise UsageError(f"sparse tensors can be summed or averaged, but not reduced by {op!r}")
    own = tensor.detach().coalesce().cpu()
    values = reductions.scaled(own.values(), factor)
    if op == "avg" and values.dtype == torch.bool:
        raise UsageError(f"op 'avg' is not defined for dtype {values.dtype}")

    terms = f"op={op}, {own.dtype}, sparse_dim={own.sparse_dim()}, shape={tuple(own.shape)}"
    headers = group.allgather(np.array([(len(values), terms.encode())], _HEADER), timeout=limit)
    if len(set(headers["terms"])) > 1:
        said = (f"rank {rank} gave {text.decode()}" for rank, text in enumerate(headers["terms"]))
        raise MismatchError(f"ranks disagree about a sparse allreduce: {'; '.join(said)}")

    counts = headers["entries"]
    indices = group.allgather(own.indices().t(), counts=counts, timeout=limit).t()
    values = group.allgather(values, counts=counts, timeout=limit)
    if op == "avg" and not (values.is_floating_point() or values.is_complex()):
        total = _integer_average(indices, values, own.shape, group.size)
    else:
        total = _summed(indices, values, own.shape)
        total = total / group.size if op == "avg" else total
    # It may be a parameter, or have been made in inference mode.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total.to(tensor.device))


def _summed(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()


def _integer_average(indices: Tensor, values: Tensor, shape: tuple[int, ...], ranks: int) -> Tensor:
    array = as_array(values, "the values", writable=False)
    terms = averages.to_terms(array.ravel(), ranks)
    width = terms.shape[1]
    sums = _summed(indices, torch.from_numpy(terms).view(*values.shape, width), (*shape, width))
    average = averages.from_sums(sums.values().numpy().reshape(-1, width), ranks, array.dtype)
    entries = torch.from_numpy(average).view(sums.values().shape[:-1])
    return torch.sparse_coo_tensor(
        sums.indices(), entries, shape, is_coalesced=True, check_invariants=False
    )
