"""A step as a user's loop gets it: a batch in DGL's or PyG's format, with its seeds' labels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist_gnn.kernels.backend import import_dgl
from dist_gnn.kernels.narrow import widened
from dist_gnn.loader.batches import Step
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.formats.dgl import dgl_blocks
from dist_gnn.loader.formats.layout import Layout
from dist_gnn.loader.formats.pyg import pyg_data
from dist_gnn.own_loop.seeds import as_labels, no_labels

FORMATS = ("dgl", "pyg")


@dataclass(frozen=True)
class Converter:
    layout: Layout
    target: str  # the seeds' node type
    has_labels: bool

    def _seed_values(self, examples: Examples) -> dict[str, Tensor]:
        """The seeds' `label`, `weight` and `time`, as far as they have them."""
        labels = as_labels(examples.targets) if self.has_labels else None
        values = {"label": labels, "weight": examples.weights, "time": examples.times}
        return {name: tensor for name, tensor in values.items() if tensor is not None}

    def dgl(self, step: Step) -> tuple[Any, Any, list[Any]]:
        blocks = dgl_blocks(step.batch, widened(step.batch.features), self.layout)
        seeds = blocks[-1].dstnodes[self.target].data if self.layout.is_typed else blocks[-1].dstdata
        seeds.update(self._seed_values(step.examples))
        numbers = import_dgl().NID
        return blocks[0].srcdata[numbers], blocks[-1].dstdata[numbers], blocks

    def pyg(self, step: Step) -> Any:
        data = pyg_data(step.batch, widened(step.batch.features), self.layout)
        nodes = data[self.target] if self.layout.is_typed else data
        nodes.batch_size = len(step.examples)
        values = self._seed_values(step.examples)
        others = len(nodes.n_id) - nodes.batch_size
        if (labels := values.get("label")) is not None:
            nodes.y = torch.cat([labels, no_labels(labels, others)])
        if (weights := values.get("weight")) is not None:
            nodes.weight = torch.cat([weights, weights.new_zeros(others)])
        if (times := values.get("time")) is not None:
            nodes.seed_time = times
        return data
