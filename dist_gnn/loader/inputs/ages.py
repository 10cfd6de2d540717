"""In a graph with time: a node's age, and the season, weekday and hour at which it came."""

from typing import Self

import torch
from torch import Tensor

from dist_gnn.loader.examples.splits import hidden_nodes
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import CYCLES
from dist_gnn.loader.features.statistics import DayCounts
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import Input, TrainingData
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.times import table_time_spread


def _useful_cycles(stored: TargetedGraph, view: View, node_type: int) -> list[float]:
    """The periods, of a year, a week and a day, that tell this type's visible rows apart."""
    if stored.manifest.time != "date":
        return []
    is_hidden = hidden_nodes(stored, view)
    spread = table_time_spread(stored, "nodes", node_type)
    days = DayCounts()
    for rows in stored.scan("nodes", [], type_index=node_type):
        nodes = rows["node"].to_numpy()
        times = node_times(stored)[nodes[~is_hidden[nodes]]]
        days.add(times[spread.are_usual(times)])
    return days.cycles()


class Ages(Input):
    cycles: dict[int, list[float]]  # for each node type with times: the periods that get a sine and a cosine

    @classmethod
    def fit(cls, data: TrainingData) -> Self | None:
        manifest = data.stored.manifest
        if not manifest.time:
            return None
        timed_types = [node_type for node_type, is_timed in enumerate(manifest.timed_types) if is_timed]
        return cls(
            cycles={node_type: _useful_cycles(data.stored, data.view, node_type) for node_type in timed_types}
        )

    def names(self, node_type: int) -> list[tuple[str, int]]:
        if node_type not in self.cycles:
            return []
        return [("(age)", 1), *((f"({CYCLES[period]})", 2) for period in self.cycles[node_type])]

    def columns(self, graph: Graph, node_type: int, nodes: Tensor) -> list[Tensor]:
        if node_type not in self.cycles:
            return []
        at = graph.times_for(nodes)
        assert graph.clock and at is not None
        times = torch.from_numpy(graph.clock.node_times[nodes.cpu().numpy()]).to(at.device)
        columns = [graph.clock.ages(at, times)]
        for period in self.cycles[node_type]:
            angles = (2 * torch.pi / period * (times % period)).float()
            columns += [angles.sin().nan_to_num_(0), angles.cos().nan_to_num_(0)]
        return [torch.stack(columns, 1)]
