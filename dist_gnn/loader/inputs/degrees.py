"""`model.degree_inputs`: log(1 + degree), for each edge type that ends at a node."""

from typing import Self

from torch import Tensor

from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import Input, TrainingData


class Degrees(Input):
    reads = "edges"

    widths: list[int]  # by node type

    @classmethod
    def fit(cls, data: TrainingData) -> Self | None:
        # Degrees make a link's two ends differ, so they also serve a model that could not otherwise tell a
        # link from its reverse.
        if not (data.config.degree_inputs or data.needs_direction):
            return None
        return cls(widths=[len(edge_types) for edge_types in data.stored.manifest.metagraph.incoming])

    def names(self, node_type: int) -> list[tuple[str, int]]:
        return [("(degree)", self.widths[node_type])]

    def columns(self, graph: Graph, node_type: int, nodes: Tensor) -> list[Tensor]:
        return [graph.degrees_by_edge_type(node_type, nodes).log1p()]
