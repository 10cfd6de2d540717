"""A user's own stack of `dgl.nn` layers, named as `package.module:Class`.

The class is a `torch.nn.ModuleList`, built as `Class(inputs, outputs, config)`. Each of its layers is
called as `layer(block, h)` and takes one hop.
"""

from collections.abc import Callable

import torch
from torch import nn

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError
from dist_gnn.kernels.block import Block
from dist_gnn.models.importing import import_model_class
from dist_gnn.models.layer import Layer, Sent, Shape, State


def _import_class(name: str) -> Callable[..., nn.ModuleList]:
    model_class = import_model_class(name)
    if not issubclass(model_class, nn.ModuleList) or model_class.forward is not nn.Module.forward:
        raise UserError(
            f"{name} is a whole model, so say whose batches it takes: set model.format to pyg or dgl. "
            "Only a torch.nn.ModuleList without a forward needs no format."
        )
    return model_class


class UsersLayer(Layer):
    """h′ = module(block, h), where h is (sources, inputs) and h′ is flattened to (destinations, outputs)."""

    reads_table = True  # `receive` can gather its rows straight from the shard's features

    def __init__(self, inputs: int, last: bool, config: ModelConfig, module: nn.Module) -> None:
        super().__init__(Shape(inputs, 0), config)
        self.module = module
        indptr = torch.tensor([0, 1], dtype=torch.int32)
        self_loop = Block(indptr, indices=indptr[:1], totals=torch.ones(1), degrees=torch.ones(1))
        with torch.no_grad():  # the only way to learn the output width is to run the layer
            out = self.eval().receive(0, self_loop, Sent(torch.ones(1, inputs)))["h"]
        self.shape = Shape(inputs, out.shape[1], last=last)

    @classmethod
    def stack(cls, shape: Shape, config: ModelConfig) -> list[Layer]:
        modules = _import_class(config.name)(shape.inputs, shape.outputs, config)
        layers = list[Layer]()
        width = shape.inputs
        for module in modules:
            layers.append(cls(width, len(layers) + 1 == len(modules), config, module))
            width = layers[-1].shape.outputs
        if not layers or width != shape.outputs:
            raise UserError(
                f"The last layer of {config.name} gives {width} values for each node. "
                f"It must give {shape.outputs} values, which is the class's `outputs` argument."
            )
        return layers

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        if not block.size:
            return {"h": sent.message.new_zeros(0, self.shape.outputs)}
        graph, rows = block.to_dgl()
        out = self.module(graph, sent.message.index_select(0, rows))
        return {"h": out.flatten(1).clone()}  # a copy, because the ReLU that follows works in place
