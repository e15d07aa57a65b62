"""How long one collective takes, from its size and the links that its group crosses."""

import math
from typing import NamedTuple

import numpy as np

from expbench.analysis.bus import bus_factor
from expbench.config.dims import ParallelDims
from expbench.config.errors import Conflict
from expbench.config.hardware import Curve, Profile

_TREE_BANDWIDTH = 0.5  # assumed, relative to a ring's
_LAUNCH_STEPS = 6  # assumed: what starting a collective costs, in steps of a ring


class Group(NamedTuple):
    ranks: int
    nodes: int

    @property
    def per_node(self) -> float:
        return self.ranks / self.nodes


class Network:
    def __init__(self, profile: Profile, dims: ParallelDims, ranks_per_node: int) -> None:
        self._profile, self._per_node, self._world = profile, ranks_per_node, dims.world_size
        self._stage_ranks = dims.world_size // dims.pp
        self.groups = {
            "tp": self._group(dims.tp, 1),
            "cp": self._group(dims.cp, dims.tp),
            "ep": self._group(dims.ep, 1),
            "shard": self._group(dims.shard, dims.tp),
            "expert_shard": self._group(dims.expert_shard if dims.ep > 1 else 1, dims.ep),
            "replicate": self._group(dims.replicate, dims.shard * dims.tp),
            "pp": self._group(dims.pp, self._stage_ranks),
        }

    def between_stages(self, first: int, second: int) -> Group:
        """The pair that is furthest apart, among the ranks of two places in the pipeline."""
        low, high = sorted((first, second))
        ends = low * self._stage_ranks, (high + 1) * self._stage_ranks - 1
        return Group(2, len({end // self._per_node for end in ends})) if low < high else Group(1, 1)

    def interference(self, group: Group) -> float:
        profile = self._profile
        is_local = group.nodes == 1
        return profile.intra_node_interference if is_local else profile.inter_node_interference

    def seconds(self, op: str, group: Group, size: float) -> float:
        if group.ranks == 1 or not size:
            return 0.0
        curves = [x for x in self._profile.curves if (x.nodes > 1) == (group.nodes > 1)]
        if curves:
            # Another collective's curve still knows the link's latency and bus bandwidth.
            nearest = min(curves, key=lambda x: (x.op != op, abs(math.log(x.ranks / group.ranks))))
            return self._from_curve(nearest, op, group, size)
        return self._from_specification(op, group, size)

    def _group(self, ranks: int, stride: int) -> Group:
        nodes = -(-ranks * stride // self._per_node)
        straddles = self._world > self._per_node and self._per_node % (ranks * stride)
        return Group(ranks, min(ranks, max(nodes, 2 if straddles else 1)))

    def _from_curve(self, curve: Curve, op: str, group: Group, size: float) -> float:
        measured = Group(curve.ranks, curve.nodes)
        size *= _load(op, group) / _load(curve.op, measured)
        if group.nodes > 1:  # the node's other groups use its network at the same time
            size *= self._per_node / measured.per_node
        within_us = float(np.interp(size, curve.bytes, curve.time_us))
        time_us, latency_us = within_us * max(1, size / curve.bytes[-1]), min(curve.time_us)
        if curve.bytes[0] > 2**20:  # the log has no message that is small enough to show latency
            latency_us -= curve.time_us[-1] * curve.bytes[0] / curve.bytes[-1]
            time_us -= (curve.time_us[0] - latency_us) * max(0, 1 - size / curve.bytes[0])
        more_steps = _steps(op, group) / _steps(curve.op, measured) - 1
        return (time_us + max(0, latency_us) * more_steps) / 1e6

    def _from_specification(self, op: str, group: Group, size: float) -> float:
        profile, local = self._profile, group.nodes == 1
        op = "all_reduce" if profile.is_cpu and op == "reduce_scatter" else op  # as in gloo
        if not (profile.intra_node_gb_s if local else profile.inter_node_gbit_s):
            key = "intra_node_gb_s" if local else "inter_node_gbit_s"
            where = "within a node" if local else "to another node"
            raise Conflict(
                f"hardware={profile.name} has no link {where}, which this job needs: "
                f"set hardware.{key}, or calibrate with more ranks."
            )
        within = (profile.intra_node_gb_s or math.inf) * profile.intra_node_efficiency * 1e9
        transfer = size * bus_factor(op, group.ranks) / within if group.per_node > 1 else 0.0
        latency = (_LAUNCH_STEPS + _steps(op, group)) * profile.intra_node_us / 1e6
        if local:
            return _ramped(latency, transfer)
        assert profile.inter_node_gbit_s is not None
        node = profile.inter_node_gbit_s / 8 * profile.inter_node_efficiency * 1e9
        transfer = max(transfer, size * _load(op, group) * self._per_node / node)
        ring = _ramped(latency + _steps(op, group) * profile.inter_node_us / 1e6, transfer)
        if op != "all_reduce":
            return ring
        hops = 2 * (group.per_node - 1 + math.ceil(math.log2(group.nodes)))
        return min(ring, _ramped(hops * profile.inter_node_us / 1e6, transfer / _TREE_BANDWIDTH))


def _load(op: str, group: Group) -> float:
    """The bytes that cross the slowest link for each rank on a node, per byte of the buffer."""
    if group.nodes == 1:
        return bus_factor(op, group.ranks)
    if op == "all_to_all":
        return 1 - 1 / group.nodes
    return 1.0 if op == "send_recv" else bus_factor(op, group.ranks) / group.per_node


def _steps(op: str, group: Group) -> int:
    if op in ("send_recv", "all_to_all"):
        return 1
    return (group.ranks - 1) * (2 if op == "all_reduce" else 1)


def _ramped(latency: float, transfer: float) -> float:
    """A message reaches its full bandwidth later than latency plus transfer alone would say."""
    return latency + transfer + math.sqrt(latency * transfer)
