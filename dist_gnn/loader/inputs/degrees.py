"""`model.degree_inputs`: log(1 + degree), for each edge type that ends at a node."""

from typing import Self

import torch
from torch import Tensor

from dist_gnn.kernels.records import to_device
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import Input, InputReader, TrainingData


def _visible_share(stored: TargetedGraph, view: View, edge_type: int) -> float:
    """The share of the visible nodes' edges that come from visible nodes."""
    is_visible = ~hidden_nodes(stored, view)
    seen = total = 0
    for rows in visible_edges(stored, view, ["src"], range(len(is_visible)), edge_type):
        sources = rows["src"].to_numpy()[is_visible[rows["dst"].to_numpy()]]
        seen += int(is_visible[sources].sum())
        total += len(sources)
    return seen / total if seen else 1.0


class Degrees(Input):
    reads = "edges"

    widths: list[int]  # by node type
    # Inductive training sees only this share of a node's edges. With `scaled`, the degrees in the whole graph
    # are multiplied by it, so that they look as they did in training. By node type, and then by edge type.
    shares: list[list[float]] = []

    @classmethod
    def fit(cls, data: TrainingData) -> Self | None:
        # Degrees make a link's two ends differ, so they also serve a model that could not otherwise tell a
        # link from its reverse.
        if not (data.config.degree_inputs or data.needs_direction):
            return None
        incoming = data.stored.manifest.metagraph.incoming
        shares = []
        if data.config.degree_inputs == "scaled" and data.view.hides_held_out_nodes:
            shares = [
                [_visible_share(data.stored, data.view, number) for number in numbers] for numbers in incoming
            ]
        return cls(widths=list(map(len, incoming)), shares=shares)

    def names(self, node_type: int) -> list[tuple[str, int]]:
        return [("(degree)", self.widths[node_type])]

    def for_view(self, view: View) -> InputReader:
        return Degrees(widths=self.widths) if view.hides_nodes else self

    def columns(self, graph: Graph, node_type: int, nodes: Tensor) -> list[Tensor]:
        degrees = graph.degrees_by_edge_type(node_type, nodes)
        if self.shares:
            degrees = degrees * to_device(torch.tensor(self.shares[node_type]), degrees.device)
        return [degrees.log1p()]
