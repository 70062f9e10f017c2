"""Each rank's optimizer state under names of its own, such as "exp_avg.plait_rank_3".

`torch.distributed.checkpoint` takes equal names for replicas, and stores one of them. Rank 0
keeps the plain names, so its state is also that of the inner optimizer.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from plait.utils import logs

if TYPE_CHECKING:
    from torch.distributed.checkpoint import LoadPlan, Metadata

_SUFFIX = re.compile(r"\.plait_rank_(\d+)(?=\.|$)")


def _suffix(rank: int) -> str:
    return f".plait_rank_{rank}" if rank else ""


def _owner(name: object) -> int:
    found = _SUFFIX.search(name) if isinstance(name, str) else None
    return int(found[1]) if found else 0


def _plain(name: Any) -> Any:
    return _SUFFIX.sub("", name) if isinstance(name, str) else name


def _source(rank: int, saved: Collection[int]) -> int:
    """Whose state a rank takes. Ranks that the saved job lacked take the others' in turn."""
    return rank if rank in saved or not saved else sorted(saved)[rank % len(saved)]


def named_for(rank: int, state: Mapping[Any, Any]) -> dict[Any, Any]:
    """`state` is the part "state" of the inner optimizer's `state_dict`."""
    return {
        parameter: {
            _plain(name) + _suffix(rank) if isinstance(name, str) else name: value
            for name, value in entries.items()
        }
        if isinstance(entries, dict)
        else entries
        for parameter, entries in state.items()
    }


def taken_by(rank: int, state: Mapping[Any, Any]) -> tuple[dict[Any, Any], int]:
    """The state under plain names, and whose it is. A converted checkpoint has every rank's."""
    tables = {key: _joined(each) for key, each in state.items() if isinstance(each, dict)}
    rest = {key: each for key, each in state.items() if key not in tables}
    for number in [key for key in tables if isinstance(key, int)]:
        tables[number] |= tables.pop(str(number), {})  # where torch loads what is no tensor
    owners = {_owner(name) for entries in tables.values() for name in entries if type(name) is str}
    source = _source(rank, owners)
    own = {
        parameter: {
            _plain(name): value
            for name, value in entries.items()
            if not isinstance(name, str) or _owner(name) == source
        }
        for parameter, entries in tables.items()
    }
    return rest | own, source


def _joined(entries: dict[Any, Any]) -> dict[Any, Any]:
    """With `flatten_optimizer_state_dict`, torch gives "a.b" back as {"a": {"b": ...}}."""
    joined: dict[Any, Any] = {}
    for name, value in entries.items():
        if isinstance(value, dict) and value and all(_owner(f".{key}") for key in value):
            joined |= {f"{name}.{key}": each for key, each in value.items()}
        else:
            joined[name] = value
    return joined


def plan_load(
    original: Callable[..., LoadPlan],
    state_dict: dict[str, Any],
    metadata: Metadata,
    *args: Any,
    **kwargs: Any,
) -> LoadPlan:
    """Torch's plan of a load, in which a rank that the checkpoint lacks reads another's state."""
    stored = metadata.state_dict_metadata
    missing = [name for name in state_dict if _owner(name) and name not in stored]
    saved = {0, *map(_owner, stored)} if missing else set()
    stand_ins = {}
    for name in missing:
        other = _SUFFIX.sub(_suffix(_source(_owner(name), saved)), name)
        if other in stored:
            stand_ins[name] = other
    if not stand_ins:
        return original(state_dict, metadata, *args, **kwargs)

    name, other = next(iter(stand_ins.items()))
    logs.warn(
        f"the checkpoint has no optimizer state of rank {_owner(name)}, which takes that of rank "
        f"{_owner(other)}, so it will not resume exactly"
    )
    aliases = {name: stored[other] for name, other in stand_ins.items()}
    widened = dataclasses.replace(metadata, state_dict_metadata=stored | aliases)
    plan = original(state_dict, widened, *args, **kwargs)
    items = []
    for item in plan.items:
        index = item.storage_index
        index = dataclasses.replace(index, fqn=stand_ins.get(index.fqn, index.fqn))
        items.append(dataclasses.replace(item, storage_index=index))
    return dataclasses.replace(plan, items=items)


def broadcast(
    original: Callable[..., None],
    full_state_dict: dict[str, Any],
    local_state_dict: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Torch's `broadcast_from_rank0`, which fills only the entries that have rank 0's names."""
    own = {name: _plain(name) for name in local_state_dict if _owner(name)}
    for name, plain in own.items():
        local_state_dict[plain] = local_state_dict.pop(name)
    original(full_state_dict, local_state_dict, *args, **kwargs)
    for name, plain in own.items():
        if plain in local_state_dict:
            local_state_dict[name] = local_state_dict.pop(plain)


def distribute(
    original: Callable[..., None],
    full_state_dict: dict[str, Any],
    local_state_dict: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Torch's `full_state_dict`, which needs the loaded entries under this rank's names."""
    by_owner: dict[str, dict[int, str]] = {}
    for name in full_state_dict:
        by_owner.setdefault(_plain(name), {})[_owner(name)] = name
    for name in local_state_dict:
        if names := by_owner.get(_plain(name)):
            values = {owner: full_state_dict.pop(each) for owner, each in names.items()}
            full_state_dict[name] = values[_source(_owner(name), values)]
    original(full_state_dict, local_state_dict, *args, **kwargs)
