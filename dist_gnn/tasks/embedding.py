"""Unsupervised GraphSAGE (Hamilton, Ying and Leskovec, 2017), with walks of one step: linked nodes get
close embeddings. It trains and is scored as link prediction is, and predicts on all edges.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch
from scipy.cluster.vq import kmeans
from torch import Tensor
from torch.nn import functional

from dist_gnn.config import Config
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import Hidden, KeyOrder
from dist_gnn.tables.types import list_array
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.links import LinkPrediction
from dist_gnn.tasks.nodes import NodeTask
from dist_gnn.tasks.objectives.objective import Labels

_CLUSTERED = 20_000  # nodes that the centres are fitted on


class Embedding(LinkPrediction):
    unit = "nodes"
    centres: Tensor

    def __init__(self, config: Config, labels: Labels, edge_width: int) -> None:
        super().__init__(config, labels, edge_width)
        self.register_buffer("centres", torch.zeros(config.model.clusters, self.width))

    def hidden(self, predicting: bool = False) -> Hidden:
        return "nothing" if predicting else "edges"

    @classmethod
    def subjects(cls, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        return NodeTask.subjects(stored, nodes, keyed)

    def conclude(self, stored: StoredGraph, outputs_of: Callable[[Tensor], Tensor]) -> None:
        if len(self.centres):
            points = functional.normalize(
                outputs_of(torch.from_numpy(KeyOrder.of(stored).spread(_CLUSTERED)))
            ).numpy()
            found, _ = kmeans(
                points,
                min(len(self.centres), len(points)),
                iter=5,
                seed=np.random.default_rng(self.config.seed),
            )
            self.centres.copy_(
                torch.from_numpy(np.resize(found, self.centres.shape))
            )  # empty clusters were dropped

    def predictions(self, z: Tensor, examples: Examples) -> dict[str, pa.Array]:
        columns = {"embedding": list_array(z.cpu().numpy())}
        if len(self.centres):
            columns["cluster"] = pa.array(
                torch.cdist(functional.normalize(z), self.centres).argmin(1).cpu().numpy()
            )
        return columns
