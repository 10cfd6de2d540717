"""A model: a stack of layers, driven hop by hop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.kernels.narrow import NarrowRows, widened
from dist_gnn.kernels.records import TypedRows, each_table
from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.loader.graph import Inputs
from dist_gnn.loader.sampler import MiniBatch
from dist_gnn.models.after_layer import AfterLayer
from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.models.layer import Layer, Sent, State

_INPUT = "layer_input"  # kept through a layer's hops, for its residual connection
_WIDEST_SUMMED = 1024  # inputs of categories


class NodeOutputs(NamedTuple):
    outputs: Tensor
    embeddings: Tensor  # the last layer's input


def as_tensor(h: Inputs) -> Tensor:
    return h.padded() if isinstance(h, TypedRows) else widened(h)


class _Hop(NamedTuple):
    layer: Layer
    after: AfterLayer
    number: int  # within its layer


def _is_better_projected(layer: Layer, rows: RowFormat) -> bool:
    """Whether a first layer should apply its weights to sparse rows before it aggregates them."""
    sums_from_table = layer.reads_table and sum(map(len, rows.categories)) <= _WIDEST_SUMMED
    return rows.is_sparse and layer.hops > 0 and layer.shape.outputs < rows.width and not sums_from_table


class Model(nn.Module):
    """Training, whole-graph prediction and serving all go through `send`, `receive` and `finish`."""

    def __init__(
        self,
        layers: Sequence[Layer],
        config: ModelConfig,
        mapped: Sequence[int] = (),
        id_embeddings: IdEmbeddings | None = None,
        has_extras: bool = False,
        aged_edge_types: int = 0,
    ) -> None:
        """`mapped` has each node type's input width, if each type needs a map to the first layer's width.

        With time, the model knows how old a node's edges are: each layer adds a linear map of their mean
        age, for each of the `aged_edge_types`.
        """
        super().__init__()
        self.type_maps = nn.ModuleList(Linear(width, layers[0].shape.inputs) for width in mapped)
        self.id_embeddings = id_embeddings
        self.input_width = max([layers[0].shape.inputs, *mapped])
        pairs = [(layer, AfterLayer(layer, config)) for layer in layers]
        self.stack = list(layers)
        self.layers = nn.ModuleList(layers)
        self.joints = nn.ModuleList(after for _, after in pairs)  # stored weights have this name
        self._hops = [_Hop(layer, after, number) for layer, after in pairs for number in range(layer.hops)]
        self._hopless = [(layer, after) for layer, after in pairs if not layer.hops]
        self.age_maps = nn.ModuleList(
            Linear(aged_edge_types, layer.shape.outputs, bias=False)
            for layer in layers
            if aged_edge_types and layer.hops
        )
        self._aged_edge_types = aged_edge_types
        self._input_dropout = config.input_dropout
        self.hops = len(self._hops)
        self.reads_degrees = not layers[0].reads_table  # of a batch's outermost nodes
        self.embedding_hop = self.hops - layers[-1].hops  # the embeddings are the state before this hop
        # whether the features are unchanged
        takes_features = not (config.input_dropout or mapped or has_extras)
        first = layers[0]
        narrow = first.shape.row_format
        takes_narrow_rows = first.takes_narrow_rows and takes_features and not pairs[0][1].needs_input
        self.has_sparse_inputs = bool(narrow and narrow.is_sparse)
        self._projects_first = bool(narrow and takes_narrow_rows and _is_better_projected(first, narrow))
        # whether the first hop may read the features where they lie
        self.takes_table = not narrow or (takes_narrow_rows and not self._projects_first)
        self.reads_table = (
            first.reads_table and self.embedding_hop > 0 and takes_features and self.takes_table
        )
        # Aggregates of sparse rows are dense, and would take tens to hundreds of times their room.
        self.precomputable_hops = first.hops * (
            first.aggregates_first and takes_features and not aged_edge_types and not self.has_sparse_inputs
        )
        self.tied_to_graph = any(layer.tied_to_graph for layer in layers)

    def prepare(self, batch: MiniBatch) -> MiniBatch:
        """Do ahead of a step all that reads a size back from a GPU, so that the step never waits for one."""
        features = batch.features
        if (
            isinstance(features, NarrowRows)
            and features.format.is_sparse
            and (self._projects_first or self.type_maps)
        ):
            features = replace(features, known_entries=features.entries())
        index = features.index if isinstance(features, TypedRows) and not self.type_maps else None
        blocks = [
            replace(block, prepared=self._hops[hop].layer.prepare(block, index if hop == 0 else None))
            for hop, block in enumerate(batch.blocks, self.hops - len(batch.blocks))
        ]
        return replace(batch, blocks=blocks, features=features)

    def embedded(self, features: Any) -> Any:
        """The features, with each id's embedding in place of its row number."""
        if self.id_embeddings is None:
            return features
        if isinstance(features, NarrowRows):
            return replace(features, extras=self.id_embeddings(features.extras, 0))
        return each_table(features, self.id_embeddings)

    def enter(self, inputs: Inputs, is_table: bool = False) -> Any:
        """From `embedded` features to the first layer's input. Only a relational layer gets `TypedRows`."""
        if isinstance(inputs, NarrowRows) and (is_table or self._projects_first):
            return inputs
        if isinstance(inputs, NarrowRows) and self.type_maps:
            return self.type_maps[0](replace(inputs, dropout=self._input_dropout * self.training))
        inputs = each_table(
            widened(inputs), lambda rows, _: functional.dropout(rows, self._input_dropout, self.training)
        )
        if not self.type_maps:
            return inputs
        return (
            inputs.mapped(list(self.type_maps))
            if isinstance(inputs, TypedRows)
            else self.type_maps[0](inputs)
        )

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        layer, after, number = self._hops[hop]
        own = {name: values for name, values in state.items() if name != _INPUT}
        sent = layer.send(number, own, degrees, dense)
        if not after.needs_input:
            return sent
        return replace(sent, kept=sent.kept | {_INPUT: state["h" if number == 0 else _INPUT]})

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        layer, after, number = self._hops[hop]
        own = dict(sent.kept)
        carried = {_INPUT: own.pop(_INPUT)} if after.needs_input else {}
        state = layer.receive(number, block, replace(sent, kept=own))
        if number + 1 < layer.hops:
            return state | carried
        h = state["h"]
        if self.age_maps:
            h = h + self.age_maps[self.stack.index(layer)](block.mean_ages(self._aged_edge_types))
        return {"h": after(h, carried.get(_INPUT))}

    def finish(self, h: Tensor, nodes: Tensor) -> NodeOutputs:
        """Run the layers that take no hop. The embeddings are valid only if the last layer takes no hop."""
        result = NodeOutputs(h, h)
        for layer, after in self._hopless:
            h = result.outputs
            result = NodeOutputs(after(layer(h, nodes), h), h)
        return result

    def _after_aggregation(self, rows: Tensor) -> Tensor:
        """The first layer's output, from rows that `Aggregation` has made."""
        layer, after, _ = self._hops[0]
        aggregated = rows[:, -layer.get_parameter("linear.weight").shape[1] :]
        return after(layer.get_submodule("linear")(aggregated), rows[:, : layer.shape.inputs])

    def forward(self, batch: MiniBatch, with_embeddings: bool = False) -> NodeOutputs:
        """A row of outputs for each node asked for. Without `with_embeddings`, embeddings have no columns.

        A batch may lack the first layer's blocks. Its features are then that layer's precomputed aggregation.
        """
        return self.from_inputs(self.embedded(batch.features), batch, with_embeddings)

    def from_inputs(self, inputs: Inputs, batch: MiniBatch, with_embeddings: bool = False) -> NodeOutputs:
        is_table = bool(batch.blocks) and batch.blocks[0].own_rows is not None
        state = {"h": self.enter(inputs, is_table)}
        first_hop = self.hops - len(batch.blocks)
        if first_hop:
            state = {"h": self._after_aggregation(state["h"])}
        degrees = batch.degrees
        sources = len(batch.features)
        embeddings = None if with_embeddings else torch.empty(len(batch.seeds), 0, device=batch.seeds.device)
        for hop, block in enumerate(batch.blocks, first_hop):
            if with_embeddings and hop == self.embedding_hop:
                embeddings = as_tensor(block.own(state["h"]))
            dense = sources < 2 * block.size or (hop == 0 and self._projects_first)
            sent = self.send(hop, state, degrees, dense)
            kept = {name: block.own(values) for name, values in sent.kept.items()}
            state = self.receive(hop, block, replace(sent, kept=kept))
            degrees = block.degrees
            sources = block.size
        result = self.finish(state["h"], batch.seeds)
        if embeddings is not None:
            result = result._replace(embeddings=embeddings)
        return NodeOutputs(*(values.index_select(0, batch.places) for values in result))
