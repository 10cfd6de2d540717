"""`model.label_inputs`: a training node's label is an input, so that its neighbours can read it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.records import to_device
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import Input, InputReader, OpenedGraph, TrainingData
from dist_gnn.loader.inputs.node_values import NodeValues
from dist_gnn.loader.inputs.withholding import Withholding


def label_columns(targets: Tensor, width: int) -> Tensor:
    """Labels as inputs. A class becomes one-hot. Numbers get a last column of ones, which says "known"."""
    if targets.dtype == torch.int64:  # a class that the model lacks has the number `width`, and is cut off
        return functional.one_hot(targets, width + 1)[:, :-1].float()
    return functional.pad(targets.view(len(targets), width - 1).float(), (0, 1), value=1)


class KnownLabels(Input):
    is_inherited = False
    is_withheld = True

    node_type: int
    width: int

    @classmethod
    def fit(cls, data: TrainingData) -> Self | None:
        if not data.config.label_inputs:
            return None
        return cls(node_type=data.stored.target.node_type, width=data.label_width)

    def names(self, node_type: int) -> list[tuple[str, int]]:
        return [("(known label)", self.width)] if node_type == self.node_type else []

    def open(self, graph: OpenedGraph) -> InputReader:
        return _Reader(self, NodeValues.from_nodes(*graph.training_labels()), graph.withholding)


@dataclass(frozen=True)
class _Reader(InputReader):
    fitted: KnownLabels
    targets: NodeValues
    withholding: Withholding

    def columns(self, graph: Graph, node_type: int, nodes: Tensor) -> list[Tensor]:
        if node_type != self.fitted.node_type:
            return []
        nodes = to_device(nodes, self.targets.nodes.device)
        targets, is_known = self.targets.find(nodes)
        columns = label_columns(targets, self.fitted.width) * is_known[:, None]
        return [self.withholding.applied(columns, node_type, nodes)]

    def for_view(self, view: View) -> InputReader:
        return replace(self, withholding=replace(self.withholding, seed=view.epoch_seed))

    def on_device(self, device: torch.device) -> InputReader:
        return replace(self, targets=self.targets.to(device), withholding=self.withholding.on_device(device))
