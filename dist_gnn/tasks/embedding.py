"""Unsupervised GraphSAGE (Hamilton, Ying and Leskovec, 2017), with walks of one step: linked nodes get
close embeddings. It trains and is scored as link prediction is, but its predictions see all edges.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import scipy
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.config import Config
from dist_gnn.errors import UserError, listed
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.target import Target, TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.store.indexes.keys import sample_of_nodes
from dist_gnn.store.manifest import Manifest
from dist_gnn.tables.cells.values import list_array
from dist_gnn.tasks.nodes import NodeUnit
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.pair_training import PairTraining

_CLUSTERED = 20_000  # nodes that the centres are fitted on


class Embedding(PairTraining):
    unit = NodeUnit()
    centres: Tensor

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__(config, labels)
        self.register_buffer("centres", torch.zeros(config.model.clusters, self.width))

    @property
    def prediction_view(self) -> View:
        return View()

    @classmethod
    def target(cls, name: str | None, graph: Manifest) -> Target:
        """`name` is a relation, whose sources are embedded, or a node type that is in only one relation."""
        if name not in graph.type_names or name in graph.relation_names:
            return super().target(name, graph)
        reaching = [
            number for number, relation in enumerate(graph.relations) if name in (relation.src, relation.dst)
        ]
        if len(reaching) != 1:
            raise UserError(
                f"{len(reaching)} relations reach {name!r}, but embeddings are trained on one relation. "
                f"Choose one with target=NAME: {listed(graph.relation_names, 20)}."
            )
        return Target(graph.type_names.index(name), reaching[0])

    def conclude(self, stored: TargetedGraph, node_outputs: Callable[[Tensor], Tensor]) -> None:
        """Fits the centres of `model.clusters` by k-means, on a sample of the nodes."""
        if not len(self.centres):
            return
        nodes = torch.from_numpy(sample_of_nodes(stored, stored.target.node_type, _CLUSTERED))
        points = functional.normalize(node_outputs(nodes)).numpy()
        random = np.random.default_rng(self.config.seed)
        centres, _ = scipy.cluster.vq.kmeans(points, min(len(self.centres), len(points)), iter=5, seed=random)
        # SciPy drops empty clusters, so `resize` fills up by repeating centres.
        self.centres.copy_(torch.from_numpy(np.resize(centres, self.centres.shape)))

    def predictions(self, z: Tensor, examples: Examples) -> dict[str, pa.Array]:
        columns = {"embedding": list_array(z.cpu().numpy())}
        if len(self.centres):
            columns["cluster"] = pa.array(
                torch.cdist(functional.normalize(z), self.centres).argmin(1).cpu().numpy()
            )
        return columns
