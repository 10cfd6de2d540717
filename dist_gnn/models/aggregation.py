"""A first layer without its weights: the part of a model that can be computed once, before training."""

from copy import deepcopy
from dataclasses import replace

from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.product import side_by_side
from dist_gnn.models.layer import Layer, Sent, Shape, State
from dist_gnn.models.stack import Model


class Aggregation(Layer):
    """A layer whose output is the input of the first layer's `linear`.

    If a residual connection or a gate needs the features, they come first in each row.
    """

    def __init__(self, model: Model, config: ModelConfig) -> None:
        layer = model.stack[0]
        inputs = layer.shape.inputs
        width = layer.get_parameter("linear.weight").shape[1]
        # A wider aggregation begins with the features anyway.
        self._adds_features = (config.residual or config.gate) and width == inputs
        outputs = inputs + width if self._adds_features else width
        super().__init__(Shape(inputs, outputs, row_format=layer.shape.row_format), config)
        self.hops = layer.hops
        self.takes_narrow_rows = layer.takes_narrow_rows
        self._layer = deepcopy(layer)
        self._layer.add_module("linear", nn.Identity())
        buffers = [buffer.tolist() for buffer in layer.buffers()]
        self.description = (config.name, config.aggregator, config.norm, self.hops, self.shape, buffers)
        """Two aggregations with equal descriptions give equal outputs, so stored results can be reused."""

    def as_model(self) -> Model:
        """A model of this layer alone, which whole-graph prediction can run."""
        return Model([self], ModelConfig())

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        sent = self._layer.send(hop, state, degrees, dense=False)
        if not self._adds_features:
            return sent
        return replace(sent, kept=sent.kept | {"features": state["h"]})

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        state = self._layer.receive(hop, block, sent)
        if hop + 1 < self.hops:
            return state
        features = [sent.kept["features"]] if self._adds_features else []
        return {"h": side_by_side([*features, *state.values()])}
