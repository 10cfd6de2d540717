import time

import dgl
import torch


class Sage(torch.nn.ModuleList):
    def __init__(self, inputs, outputs, config):
        super().__init__()
        self.append(dgl.nn.SAGEConv(inputs, config.hidden, "mean"))
        self.append(dgl.nn.SAGEConv(config.hidden, outputs, "mean"))


class Dawdling(Sage):
    """A training step takes it at least 50 ms."""

    def __init__(self, inputs, outputs, config):
        super().__init__(inputs, outputs, config)
        self[0].register_forward_hook(lambda layer, *_: time.sleep(0.05 * layer.training))


class Transposed(Sage):
    """Its weights are not contiguous in memory."""

    def __init__(self, inputs, outputs, config):
        super().__init__(inputs, outputs, config)
        self[0].fc_self.weight = torch.nn.Parameter(torch.randn(inputs, config.hidden).T)


class Normalised(Sage):
    """BatchNorm keeps statistics that no gradient carries between workers."""

    def __init__(self, inputs, outputs, config):
        super().__init__(inputs, outputs, config)
        self[0].norm = torch.nn.BatchNorm1d(config.hidden)
