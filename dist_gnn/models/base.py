"""What training and prediction need of any model: a stack of our layers, or a user's whole module."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.records import TypedRows, map_tables
from dist_gnn.loader.graph import Inputs
from dist_gnn.loader.sampler import MiniBatch
from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.models.layer import Layer


class NodeOutputs(NamedTuple):
    outputs: Tensor
    embeddings: Tensor  # the last layer's input


class NodeModel(nn.Module):
    """Turns a mini-batch into a row of outputs for each node. The defaults ask for no fast path."""

    hops: int
    input_width: int
    id_embeddings: IdEmbeddings | None
    type_maps: nn.ModuleList  # empty if the first layer takes the inputs as they are
    stack: Sequence[Layer] = ()
    expands_once = False
    """Whether its batches are sampled as in PyG: see `Sampler.expands_once`."""

    @property
    def reads_table(self) -> bool:
        """Whether a batch may hand the first layer a shard's whole feature table, in place of copied rows."""
        return False

    @property
    def reads_degrees(self) -> bool:
        """Whether the first layer needs the degrees of a batch's outermost nodes."""
        return False

    @property
    def has_sparse_inputs(self) -> bool:
        """Whether the first layer gets categories and counts of words, and not dense numbers."""
        return False

    @property
    def precomputable_hops(self) -> int:
        """The first layer's hops, if its aggregation can be computed once before training. Otherwise 0."""
        return 0

    @property
    def tied_to_graph(self) -> bool:
        """Whether the weights mean nothing on another graph, or for a new node."""
        return any(layer.tied_to_graph for layer in self.stack)

    def prepare(self, batch: MiniBatch) -> MiniBatch:
        """The batch, after all the work that must wait for a GPU to report a result's size.

        This runs while prefetching, so the step itself never waits.
        """
        return batch

    def embedded(self, features: Any) -> Any:
        """The features, with each id's embedding in place of its row number."""
        if self.id_embeddings is None:
            return features
        if isinstance(features, NarrowRows):
            return replace(features, extras=self.id_embeddings(features.extras, 0))
        return map_tables(features, self.id_embeddings)

    def mapped(self, inputs: Inputs) -> Tensor:
        """A row for each node, after the `type_maps`."""
        return (
            inputs.mapped(list(self.type_maps))
            if isinstance(inputs, TypedRows)
            else self.type_maps[0](inputs)
        )

    def forward(self, batch: MiniBatch, with_embeddings: bool = False) -> NodeOutputs:
        """A row of outputs for each node asked for. Without `with_embeddings`, embeddings have no columns."""
        return self.from_inputs(self.embedded(batch.features), batch, with_embeddings)

    def from_inputs(self, inputs: Inputs, batch: MiniBatch, with_embeddings: bool = False) -> NodeOutputs:
        """The same as `forward`, from features that are already `embedded`."""
        raise NotImplementedError
