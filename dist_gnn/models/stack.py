"""A model: layers and the joints between them, driven hop by hop."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.config import ModelConfig
from dist_gnn.graph.batch import MiniBatch
from dist_gnn.kernels.block import Block
from dist_gnn.models.after_layer import AfterLayer
from dist_gnn.models.layer import Layer, State


class Model(nn.Module):
    """Training, whole-graph prediction and serving all go through `send`, `receive` and `finish`."""

    def __init__(self, layers: Sequence[Layer], config: ModelConfig) -> None:
        super().__init__()
        self.stack = list(layers)
        joints = [AfterLayer(layer, config) for layer in layers]
        self.layers, self.joints, self._input_dropout = (
            nn.ModuleList(layers),
            nn.ModuleList(joints),
            config.input_dropout,
        )
        pairs = list(zip(layers, joints, strict=True))
        self._steps = [(layer, joint, step) for layer, joint in pairs for step in range(layer.hops)]
        self._tail = [(layer, joint) for layer, joint in pairs if not layer.hops]
        self.hops = len(self._steps)
        self.hidden_hop = self.hops - layers[-1].hops  # the last layer's input is the state before this hop
        self.reads_table = layers[0].reads_table and self.hidden_hop > 0 and not config.input_dropout
        self.tied_to_graph = any(layer.tied_to_graph for layer in layers)

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> State:
        layer, joint, step = self._steps[hop]
        if not joint.needs_input:
            return layer.send(step, state, degrees, dense)
        return *layer.send(step, state[:-1] if step else state, degrees, dense), state[
            -1
        ]  # the input rides last

    def receive(self, hop: int, block: Block, message: Tensor, kept: State) -> State:
        layer, joint, step = self._steps[hop]
        cut = len(kept) - joint.needs_input
        state = (*layer.receive(step, block, message, kept[:cut]), *kept[cut:])
        return (joint(state[0], state[-1]),) if step + 1 == layer.hops else state

    def finish(self, h: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The layers that take no hop. Returns the outputs, and the last such layer's input."""
        hidden = h
        for layer, joint in self._tail:
            h, hidden = joint(layer(h, nodes), h), h
        return h, hidden

    def forward(self, batch: MiniBatch) -> tuple[Tensor, Tensor]:
        """The outputs and the last hidden layer of the nodes that the batch was sampled for."""
        state: State = (functional.dropout(batch.features, self._input_dropout, self.training),)
        degrees, early = batch.degrees, None
        for hop, block in enumerate(batch.blocks):
            if hop == self.hidden_hop:
                early = block.own(state[0])
            message, *kept = self.send(hop, state, degrees, dense=len(degrees) < 2 * block.size)
            state, degrees = self.receive(hop, block, message, tuple(map(block.own, kept))), block.degrees
        outputs, hidden = self.finish(state[0], batch.seeds)
        return outputs.index_select(0, batch.places), (hidden if early is None else early).index_select(
            0, batch.places
        )
