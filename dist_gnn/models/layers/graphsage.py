"""Hamilton, Ying and Leskovec, "Inductive Representation Learning on Large Graphs", 2017.

    h′_v = W [h_v ‖ aggregate(h_u for u in N(v))] + b

    mean   Σ w h / Σ w                 max    the element-wise maximum
    pool   max(ReLU(P h + c))          lstm   an LSTM's last output over the neighbours

h is (nodes, inputs) and h′ is (nodes, outputs).
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear, linear
from dist_gnn.kernels.records import Tensors
from dist_gnn.models.layer import Layer, Sent, Shape, State


class GraphSAGE(Layer):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        inputs = shape.inputs
        self.aggregator = config.aggregator
        # Learned aggregators are no wider than the hidden layers: inputs can have thousands of columns.
        width = min(inputs, config.hidden) if self.aggregator in ("pool", "lstm") else inputs
        self.widths = [inputs, width]
        self.linear = Linear(inputs + width, shape.outputs)
        self.reads_table = self.aggregator != "pool"
        self.aggregates_first = self.aggregator in ("mean", "max")
        self.takes_narrow_rows = self.aggregator == "mean"
        if self.aggregator == "pool":
            self.pool = Linear(inputs, width)
        if self.aggregator == "lstm":
            self.lstm = nn.LSTM(inputs, width)

    def prepare(self, block: Block, index: Tensor | None) -> "Sequences | None":
        return Sequences.from_block(block) if self.aggregator == "lstm" else None

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        h = state["h"]
        if self.aggregator == "pool":
            return Sent(self.pool(h).relu(), {"h": h})
        if self.aggregator == "mean" and dense and self.shape.outputs < self.shape.inputs:
            root_weight, neighbour_weight = self.linear.weight.split(self.widths, 1)
            message = linear(h, neighbour_weight)
            return Sent(message, {"root": linear(h, root_weight, self.linear.bias)}, projected=True)
        return Sent(h)

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        if sent.projected:
            return {"h": sent.kept["root"] + block.mean(sent.message)}
        if self.aggregator == "mean":
            return {"root and mean": block.own_and_mean(sent.message)}
        root = sent.kept["h"] if self.aggregator == "pool" else block.own(sent.message)
        if self.aggregator == "lstm":
            aggregated = (block.prepared or Sequences.from_block(block)).last_output(self.lstm, sent.message)
        else:
            aggregated = block.max(sent.message)
        return {"root": root, "neighbours": aggregated}


@dataclass(frozen=True)
class Sequences(Tensors):
    """Each destination's neighbours, packed for an LSTM."""

    sources: Tensor  # every destination's first neighbour, then every second one, and so on
    sizes: list[int]  # for each step of the LSTM, the number of destinations that still have a neighbour
    longest_first: Tensor  # the destinations, by falling number of neighbours

    @classmethod
    def from_block(cls, block: Block) -> "Sequences":
        longest_first = block.counts.argsort(descending=True, stable=True)
        edges = torch.arange(len(block.indices), device=longest_first.device)
        steps = edges - block.indptr[block.destinations]
        by_step = (steps * block.size + longest_first.argsort()[block.destinations]).argsort()
        ended = torch.bincount(block.counts.cpu()).cumsum(0)[:-1]
        return cls(block.indices[by_step], (block.size - ended).tolist(), longest_first)

    def last_output(self, lstm: nn.LSTM, h: Tensor) -> Tensor:
        """The LSTM's output after each destination's last neighbour, or zeros if there is no neighbour."""
        out = h.new_zeros(len(self.longest_first), lstm.hidden_size)
        if not self.sizes:
            return out
        packed = PackedSequence(h.index_select(0, self.sources), torch.tensor(self.sizes))
        _, (hidden, _) = lstm(packed)
        last = hidden[0]
        return out.index_copy(0, self.longest_first[: len(last)], last.to(h.dtype))
