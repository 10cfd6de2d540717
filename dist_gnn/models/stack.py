"""A model: layers with ReLU and dropout between them, driven hop by hop."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.graph.spectrum import Spectrum
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.dropout import relu_dropout
from dist_gnn.models.layer import Layer, State


class Model(nn.Module):
    """Training, whole-graph prediction and serving all go through `send` and `receive`."""

    def __init__(self, layer: type[Layer], inputs: int, outputs: int, config: ModelConfig) -> None:
        super().__init__()
        widths = [inputs, *[config.hidden] * (config.layers - 1), outputs]
        self._layers = [layer(before, after, config) for before, after in pairwise(widths)]
        self.layers = nn.ModuleList(self._layers)
        self.dropout, self._layer_hops = config.dropout, layer.hops(config)
        self.hops = config.layers * self._layer_hops
        self.hidden_hop = self.hops - self._layer_hops  # the state before this hop is the last hidden layer
        self.reads_table = self._layers[0].reads_table and self.hidden_hop > 0

    def calibrate(self, spectrum: Spectrum) -> None:
        for layer in self._layers:
            layer.calibrate(spectrum)

    def _between(self, h: Tensor) -> Tensor:
        return relu_dropout(h, self.dropout if self.training else 0)

    def without_hops(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the last hidden layer of a model that ignores edges."""
        for layer in self._layers[:-1]:
            h = self._between(layer(h))
        return self._layers[-1](h), h

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> State:
        layer, step = divmod(hop, self._layer_hops)
        return self._layers[layer].send(step, state, degrees, dense)

    def receive(self, hop: int, block: Block, message: Tensor, kept: State) -> State:
        layer, step = divmod(hop, self._layer_hops)
        state = self._layers[layer].receive(step, block, message, kept)
        return (self._between(state[0]),) if step + 1 == self._layer_hops and hop + 1 < self.hops else state

    def forward(self, blocks: Sequence[Block], features: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the last hidden layer of a mini-batch's seeds."""
        if not self.hops:
            return self.without_hops(features)
        state: State = (features,)
        for hop, block in enumerate(blocks):
            if hop == self.hidden_hop:
                hidden = block.own(state[0])[: blocks[-1].size]
            message, *kept = self.send(hop, state, degrees, dense=len(degrees) < 2 * block.size)
            state, degrees = self.receive(hop, block, message, tuple(map(block.own, kept))), block.degrees
        return state[0], hidden
