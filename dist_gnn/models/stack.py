"""A model: a stack of layers, driven hop by hop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear, linear_of_parts
from dist_gnn.kernels.narrow import NarrowRows, widened
from dist_gnn.kernels.records import TypedRows, map_tables
from dist_gnn.loader.features.quantiles import BinEdges
from dist_gnn.loader.graph import Inputs
from dist_gnn.loader.sampler import MiniBatch
from dist_gnn.models.after_layer import AfterLayer
from dist_gnn.models.base import NodeModel, NodeOutputs
from dist_gnn.models.bins import type_maps
from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.models.first_layer import InputMode, choose_input_mode
from dist_gnn.models.layer import Layer, Sent, State

_INPUT = "layer_input"  # kept through a layer's hops, for its residual connection


def as_tensor(h: Inputs) -> Tensor:
    """A float matrix with a row for each node, whichever form the rows have."""
    return h.padded() if isinstance(h, TypedRows) else widened(h)


class _Hop(NamedTuple):
    layer: Layer
    after: AfterLayer
    number: int  # within its layer


class Model(NodeModel):
    """Training, whole-graph prediction and serving all go through `send`, `receive` and `finish`."""

    def __init__(
        self,
        layers: Sequence[Layer],
        config: ModelConfig,
        mapped_widths: Sequence[int] = (),
        id_embeddings: IdEmbeddings | None = None,
        has_extras: bool = False,
        aged_edge_types: int = 0,
        bins: Sequence[BinEdges] = (),
    ) -> None:
        """`mapped_widths` has each node type's input width, if the types must be mapped to one width.

        In a graph with time, each layer adds a linear map of the mean age of a node's edges.
        `aged_edge_types` is the number of edge types that have a mean age.
        """
        super().__init__()
        first = layers[0]
        # Stored weights have these modules' names, and a seed's initial weights follow their order.
        self.type_maps = type_maps(mapped_widths, first.shape.inputs, bins, config.input_dropout)
        self.id_embeddings = id_embeddings
        after_layers = [AfterLayer(layer, config) for layer in layers]
        self.layers = nn.ModuleList(layers)
        self.joints = nn.ModuleList(after_layers)
        self.age_maps = nn.ModuleList()
        for layer in layers:
            if aged_edge_types and layer.hops:
                self.age_maps.append(Linear(aged_edge_types, layer.shape.outputs, bias=False))

        self.stack = list(layers)
        """The same as `layers`, with the type of its items known."""
        self._hops: list[_Hop] = []
        self._hopless: list[tuple[Layer, AfterLayer]] = []
        for layer, after in zip(layers, after_layers, strict=True):
            self._hops += [_Hop(layer, after, number) for number in range(layer.hops)]
            if not layer.hops:
                self._hopless.append((layer, after))
        self.hops = len(self._hops)
        self.embedding_hop = self.hops - layers[-1].hops
        """The embeddings are the state before this hop."""

        self._aged_edge_types = aged_edge_types
        self._input_dropout = config.input_dropout
        self.input_width = max([first.shape.inputs, *mapped_widths])
        self.input_mode = choose_input_mode(
            first,
            is_transformed=bool(config.input_dropout or mapped_widths or has_extras),
            has_skip=after_layers[0].needs_input,
        )

    @property
    def takes_table(self) -> bool:
        """Whether a first hop that sends the features unchanged can sum them in the format of the shard."""
        return self.input_mode is InputMode.STORED or self.stack[0].shape.row_format is None

    @property
    def reads_table(self) -> bool:
        features_are_embeddings = self.embedding_hop == 0
        return (
            self.input_mode is InputMode.STORED and self.stack[0].reads_table and not features_are_embeddings
        )

    @property
    def reads_degrees(self) -> bool:
        return not self.stack[0].reads_table

    @property
    def has_sparse_inputs(self) -> bool:
        row_format = self.stack[0].shape.row_format
        return row_format is not None and row_format.is_sparse

    @property
    def precomputable_hops(self) -> int:
        first = self.stack[0]
        if not first.aggregates_first or self.input_mode is InputMode.TRANSFORMED or self._aged_edge_types:
            return 0
        if self.has_sparse_inputs:  # their aggregates are dense, and take tens to hundreds of times the room
            return 0
        return first.hops

    def prepare(self, batch: MiniBatch) -> MiniBatch:
        features = batch.features
        is_multiplied = self.input_mode is InputMode.PROJECTED or bool(self.type_maps)
        if isinstance(features, NarrowRows) and features.format.is_sparse and is_multiplied:
            features = replace(features, known_entries=features.entries())
        index = features.index if isinstance(features, TypedRows) and not self.type_maps else None
        blocks = [
            replace(block, prepared=self._hops[hop].layer.prepare(block, index if hop == 0 else None))
            for hop, block in enumerate(batch.blocks, self.hops - len(batch.blocks))
        ]
        return replace(batch, blocks=blocks, features=features)

    def enter(self, inputs: Inputs, is_table: bool = False) -> Any:
        """The first layer's input, from `embedded` features. Only a relational layer gets `TypedRows`."""
        if isinstance(inputs, NarrowRows) and (is_table or self.input_mode is InputMode.PROJECTED):
            return inputs
        if self.type_maps:
            return self.mapped(inputs)
        return map_tables(
            widened(inputs), lambda rows, _: functional.dropout(rows, self._input_dropout, self.training)
        )

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        """What nodes in this `state` send in one hop. `hop` counts from the model's first, at 0."""
        layer, after, number = self._hops[hop]
        layer_state = {name: values for name, values in state.items() if name != _INPUT}
        sent = layer.send(number, layer_state, degrees, dense)
        if not after.needs_input:
            return sent
        return replace(sent, kept=sent.kept | {_INPUT: state["h" if number == 0 else _INPUT]})

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        """The destinations' state after one hop. A layer's last hop also applies its `AfterLayer`."""
        layer, after, number = self._hops[hop]
        kept = dict(sent.kept)
        carried = {_INPUT: kept.pop(_INPUT)} if after.needs_input else {}
        state = layer.receive(number, block, replace(sent, kept=kept))
        if number + 1 < layer.hops:
            return state | carried
        if "h" in state:
            h = state["h"]
        elif after.only_activates and not self.age_maps:
            return {"h": linear_of_parts(layer.get_submodule("linear"), list(state.values()), after.rate)}
        else:
            h = linear_of_parts(layer.get_submodule("linear"), list(state.values()))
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
        if after.only_activates and isinstance(aggregated, Tensor):
            return linear_of_parts(layer.get_submodule("linear"), [aggregated], after.rate)
        return after(layer.get_submodule("linear")(aggregated), rows[:, : layer.shape.inputs])

    def from_inputs(self, inputs: Inputs, batch: MiniBatch, with_embeddings: bool = False) -> NodeOutputs:
        """A batch may lack the first layer's blocks. Its features are then precomputed aggregates."""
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
            dense = sources < 2 * block.size or (hop == 0 and self.input_mode is InputMode.PROJECTED)
            sent = self.send(hop, state, degrees, dense)
            kept = {name: block.own(values) for name, values in sent.kept.items()}
            state = self.receive(hop, block, replace(sent, kept=kept))
            degrees = block.degrees
            sources = block.size
        result = self.finish(state["h"], batch.seeds)
        if embeddings is not None:
            result = result._replace(embeddings=embeddings)
        return NodeOutputs(*(values.index_select(0, batch.places) for values in result))
