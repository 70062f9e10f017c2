"""How arrays lie over meshes of ranks, and how they get from one layout to another."""

from plait.sharding.layout import Layout
from plait.sharding.placements import Partial, Replicate, Shard, StridedShard
from plait.sharding.planning import Plan, plan
from plait.sharding.running import reshard

__all__ = ["Layout", "Partial", "Plan", "Replicate", "Shard", "StridedShard", "plan", "reshard"]
