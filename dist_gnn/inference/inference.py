"""A network on a hosted graph: from examples to their outputs, or to the rows that users get."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.graph.whole import Graph
from dist_gnn.inference.batched import Batched
from dist_gnn.inference.choice import Outputs, cheapest_outputs
from dist_gnn.run.network import Network
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.workers.hosting import HostedShard

_PIECE_NODES = 16_384


@dataclass(frozen=True)
class Inference:
    network: Network
    graph: Graph
    hosted: HostedShard
    fanouts: Sequence[int]
    embeddings: bool = False

    def computed(self, nodes: Tensor | None) -> AbstractContextManager[Outputs]:
        """Every worker calls this, with the nodes that it will ask for, or None for any."""
        batched = Batched(self.network.model, self.graph, self.fanouts, self.hosted.worker.device)
        return cheapest_outputs(batched, self.hosted, nodes, self.embeddings)

    @torch.no_grad()
    def example_outputs(self, examples: Examples) -> Tensor:
        """What the task's head gives. Every worker calls this."""
        results = []
        with self.computed(examples.nodes) as outputs:
            for piece in (examples[rows] for rows in examples.slices(_PIECE_NODES)):
                z = outputs.outputs_of(piece.nodes).outputs
                results.append(self.network.task(z, piece.to(z.device)).cpu())
        return torch.cat(results)

    def predictions(self, outputs: Outputs, asked: KeyedExamples) -> Iterator[pa.Table]:
        """At least one table."""
        for piece in (asked[rows] for rows in asked.examples.slices(_PIECE_NODES)):
            found = outputs.outputs_of(piece.examples.nodes)
            yield self.network.task.prediction_table(piece, found, self.embeddings)
