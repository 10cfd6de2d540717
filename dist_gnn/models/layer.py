"""What a layer is."""

from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.store.manifest import Manifest

State = tuple[Tensor, ...]
"""Tensors with a row per node. A layer starts from (h,) and ends with (h′,)."""


class Shape(NamedTuple):
    inputs: int
    outputs: int
    edges: int = 0  # the width of an edge's features
    last: bool = True


class Spectrum(Protocol):
    """Of the training graph's normalised Laplacian. It is computed only if a layer asks."""

    @property
    def lambda_max(self) -> float: ...

    def fourier_features(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The `count` + 1 lowest eigenvalues, the first `count` eigenvectors U, and Uᵀ X."""


class Layer(nn.Module):
    """Each hop is `send`, node by node, and then `receive`, along a block's edges.

    Whole-graph prediction calls `send` once per node and stores the result, so put there whatever
    can be done there. A layer of no hops is all in its `forward(h, nodes)`; those come last in a model.
    """

    hops = 1
    reads_table = False
    """Whether the first `send` does no work unless `dense`, and so may be handed a whole feature table."""
    reads_edges: ClassVar[bool] = False
    """Whether blocks must carry the edges' features."""
    passes_input: ClassVar[bool] = False
    """Whether the next layer gets this one's input beside its output."""
    tied_to_graph: ClassVar[bool] = False
    """Whether its weights mean nothing on another graph, or for a new node."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.shape = shape

    @classmethod
    def stack(cls, shape: Shape, config: ModelConfig) -> list["Layer"]:
        """The layers of a model of this shape."""
        layers, inputs = list[Layer](), shape.inputs
        for _ in range(config.layers - 1):
            layers.append(cls(Shape(inputs, config.hidden, shape.edges, last=False), config))
            inputs = config.hidden + inputs * cls.passes_input
        return [*layers, cls(shape._replace(inputs=inputs), config)]

    def check(self, graph: Manifest) -> None:
        """Refuse a graph that this layer cannot be trained on."""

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


class Dense(Layer):
    """h′ = W h + b, for models whose own layers give only a hidden state."""

    hops = 0

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.linear = Linear(shape.inputs, shape.outputs)

    def forward(self, h: Tensor, nodes: Tensor) -> Tensor:
        return self.linear(h)


def scaled(x: Tensor, factors: Tensor) -> Tensor:
    """Each row times its factor, in the precision of `x`."""
    return x * factors[:, None].to(x.dtype)
