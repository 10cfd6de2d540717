"""Micheli, "Neural Network for Graphs: A Contextual Constructive Approach", 2009.

    h′_v = W [s_v ‖ Σ_u w_vu s_u] + b,   s = [x ‖ h_1 ‖ … ‖ h_(l-1)]

s, the input and all earlier layers, is (nodes, inputs), and h′ is (nodes, outputs). The layers are
trained together, not one after another as in the paper.
"""

from torch import Tensor

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.models.layer import Layer, Sent, Shape, State


class NN4G(Layer):
    passes_input = True

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.own = Linear(shape.inputs, shape.outputs)  # b, and W's columns for s_v
        self.others = Linear(shape.inputs, shape.outputs, bias=False)  # W's columns for the sum

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        return Sent(self.others(state["h"]), state)

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        return {"h": self.own(sent.kept["h"]) + block.sum(sent.message)}
