"""What a layer is."""

from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.graph.spectrum import Spectrum
from dist_gnn.kernels.block import Block

State = tuple[Tensor, ...]
"""Tensors with a row per node. A layer starts from (h,) and ends with (h′,)."""


class Layer(nn.Module):
    """Each hop is `send`, node by node, and then `receive`, along a block's edges.

    Whole-graph prediction calls `send` once per node and stores the result, so put there whatever
    can be done there.
    """

    reads_table = False
    """Whether the first `send` does no work unless `dense`, and so may be handed a whole feature table."""

    def __init__(self, inputs: int, outputs: int, config: ModelConfig) -> None:
        super().__init__()

    @staticmethod
    def hops(config: ModelConfig) -> int:
        """A layer of no hops is all in its `forward(h)`."""
        return 1

    def calibrate(self, spectrum: Spectrum) -> None:
        """Take what is needed from the training view, once, before training."""

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> State:
        """The message that neighbours read, then whatever a node keeps for itself.

        `dense` says that there are about as many destinations as sources, so that narrowing a
        message before it is aggregated saves work.
        """
        return state

    def receive(self, hop: int, block: Block, message: Tensor, kept: State) -> State:
        """`message` has the block's sources' rows, and `kept` its destinations'."""
        raise NotImplementedError
