"""Link prediction: a score for any pair of nodes."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.graph.local import shared
from dist_gnn.kernels.hashing import scramble
from dist_gnn.models.stack import NodeOutputs
from dist_gnn.store.node_arrays import node_hashes
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.target import View
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tables.values import list_array
from dist_gnn.tasks.edges import EdgeUnit
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.nodes import NodeUnit
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.pair_training import PairTraining

log = logging.getLogger("dist_gnn")

_SEEN_SHARE = 0.15  # of the edges that an epoch does not mute


def _marks_false_links(stored: StoredGraph) -> bool:
    """Whether the edges' labels are 0 and 1, or false and true."""
    labels: set[str] = set()
    has_labels = "label" in stored.target_relation.roles.names
    for rows in stored.scan("edges", ["label"], of=stored.target_edge_type) if has_labels else ():
        labels |= {str(label).lower() for label in rows["label"].drop_null().unique()[:3].to_pylist()}
    return labels in ({"0", "1"}, {"false", "true"})


class GivenPairs(EdgeUnit):
    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        raise UserError(
            "Link prediction scores the pairs that you give. Add --pairs, a table of src and dst, "
            "or --top K for each source's best destinations."
        )


class LinkPrediction(PairTraining):
    """Scores pairs of nodes. With --top or --embeddings, the examples are the relation's source nodes."""

    unit = GivenPairs()

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        """A dot product is symmetric, so a directed pair's source first goes through a linear map."""
        super().__init__(config, labels)
        self.source_map: nn.Module = nn.Identity()
        if labels.directed:
            self.source_map = nn.Linear(self.width, self.width)
            nn.init.eye_(self.source_map.weight)
            nn.init.zeros_(self.source_map.bias)

    def as_source(self, z: Tensor) -> Tensor:
        return self.source_map(z)

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        """In training on directed pairs, a last column has the logit of each edge's reverse."""
        logits = super().forward(z, examples)
        if not (self.training and self.objective.labels.directed):
            return logits
        source, destination = z.unflatten(0, (len(examples), -1))[:, :2].unbind(1)
        return torch.cat([logits, (self.as_source(destination) * source).sum(1, keepdim=True)], 1)

    def training_loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """For directed pairs, also ranks each edge above its reverse, which random pairs hardly teach.

        Only the difference of the two logits counts. If edges run both ways, the two terms cancel.
        """
        if not self.objective.labels.directed:
            return super().training_loss(outputs, examples)
        is_target = examples.targets.sum(1) == 0
        reversal = functional.softplus(outputs[:, -1] - outputs[:, 0]).sum()
        return super().training_loss(outputs[is_target, :-1], examples) + reversal

    def epoch(self, stored: StoredGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        """For directed pairs, adds some unmuted edges. They have target 1, and only outrank their reverses.

        Predictions see every stored edge, so the model must also learn the direction of an edge that it sees.
        """
        muted, view = super().epoch(stored, examples, epoch)
        if not self.objective.labels.directed or view.muted_edges is None:
            return muted, view
        sources, destinations = examples.nodes.view(-1, 2).T
        is_muted = view.muted_edges(sources, destinations)
        hashes = shared(node_hashes(stored))
        is_seen = ~is_muted & (
            scramble(hashes[sources] - hashes[destinations] + self.salt(epoch)) < _SEEN_SHARE * 2**31
        )
        return replace(examples, targets=is_seen[:, None].float())[is_muted | is_seen], view

    def has_own_times(self, stored: StoredGraph) -> bool:
        return False

    def prediction_table(self, asked: KeyedExamples, found: NodeOutputs, embeddings: bool) -> pa.Table:
        if embeddings:  # the vectors whose product is a pair's logit
            vectors = {"embedding": self.as_source(found.outputs)}
            vectors |= {"dst_embedding": found.outputs} if self.objective.labels.directed else {}
            return pa.table(asked.keys | {name: list_array(z.cpu().numpy()) for name, z in vectors.items()})
        return super().prediction_table(asked, found, embeddings)

    def everything(self, stored: StoredGraph, nodes: range, of_nodes: bool) -> Iterator[KeyedExamples]:
        if not of_nodes:
            return super().everything(stored, nodes, of_nodes)
        return NodeUnit().stored(stored, nodes, keyed=True)

    @classmethod
    def survey(cls, stored: StoredGraph) -> Labels:
        false_links = _marks_false_links(stored)
        if false_links:
            log.warning(
                "Edges with the label 0 are left out: they are no links. If the label means something else, "
                "rename that column."
            )
        relation = stored.target_relation
        directed = relation.direction != "undirected" and relation.src == relation.dst
        return super().survey(stored).model_copy(update={"false_links": false_links, "directed": directed})
