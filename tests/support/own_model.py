import dgl
import torch


class Sage(torch.nn.ModuleList):
    def __init__(self, inputs, outputs, config):
        super().__init__()
        self.append(dgl.nn.SAGEConv(inputs, config.hidden, "mean"))
        self.append(dgl.nn.SAGEConv(config.hidden, outputs, "mean"))
