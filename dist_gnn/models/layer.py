"""The `Layer` interface, and the records that pass through it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.loader.features.quantiles import BinEdges
from dist_gnn.store.manifest import Manifest
from dist_gnn.tables.schema.definition import Metagraph

State = dict[str, Tensor]
"""Named tensors with a row per node. A layer gets {"h": its input} and gives {"h": its output}.

Between the hops of one layer, the names are that layer's own choice.
A layer that ends with `self.linear` may instead give that module's input, as parts under any other names.
The model puts them side by side, in order, and fuses the product with the ReLU and dropout that follow.
"""


@dataclass(frozen=True)
class Sent:
    """What `send` hands to `receive`."""

    message: Tensor  # what a node's neighbours read
    kept: State = field(default_factory=dict)  # what a node keeps for itself, until this hop's `receive`
    projected: bool = False  # whether `send` has already applied the weights, as it may when `dense`


class Shape(NamedTuple):
    """The widths of a model or of one layer, and what else it must know of the graph to be built."""

    inputs: int
    outputs: int
    edges: int = 0  # the width of an edge's features
    last: bool = True  # whether the outputs are the model's, which get no ReLU or dropout
    metagraph: Metagraph | None = None  # None for a plain graph
    type_inputs: tuple[int, ...] = ()  # each node type's input width, if there are several types
    edge_columns: tuple[range, ...] = ()  # each relation's columns of the edge features
    ids: tuple[int | None, ...] = ()  # each node type's number of embedded ids, or None
    has_extras: bool = False  # whether the inputs are more than the stored features
    is_timed: bool = False  # whether blocks have their edges' ages
    # The stored features' format, if they are narrow and there is one type.
    row_format: RowFormat | None = None
    bins: tuple[BinEdges, ...] = ()  # for each node type; empty if no type has any
    edge_bins: tuple[BinEdges, ...] = ()  # for each relation, counted from its first column


class Spectrum(Protocol):
    """The spectrum of the training graph's normalised Laplacian. It is computed only if a layer asks."""

    @property
    def lambda_max(self) -> float: ...

    def fourier_features(self, count: int, rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The `count` + 1 lowest eigenvalues, the first `count` eigenvectors U, and Uᵀ X."""


class Layer(nn.Module):
    """A layer takes `hops` hops. In each, nodes `send`, and then they `receive` along a block's edges.

    Whole-graph prediction calls `send` once per node and stores the result. So any work that needs no edges
    belongs there. A layer of no hops has only `forward(h, nodes)`, and comes after all others.
    """

    hops = 1
    reads_table = False
    """Set this if the first `send` ignores `degrees`, and sends `h` as it is when `dense` is false.

    Such a layer aggregates straight from a shard's feature table, which saves a copy of the rows.
    """
    aggregates_first = False
    """Set this if, when `dense` is false, the only weights are a `self.linear` that is applied last.

    As a first layer, such a layer's aggregation is the same at every step, and can be precomputed.
    """
    takes_narrow_rows = False
    """Set this if `h` goes only into `linear` when `dense`, and otherwise into a block's sums and `own`.

    As a first layer, such a layer gets the features as `NarrowRows`, which are never widened as a whole.
    """
    reads_edges: ClassVar[bool] = False
    """Whether blocks must carry the edges' features."""
    passes_input: ClassVar[bool] = False
    """Whether the next layer gets this layer's input as well as its output."""
    tied_to_graph: ClassVar[bool] = False
    """Whether the layer's weights mean nothing on another graph, or for a new node."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.shape = shape

    @classmethod
    def stack(cls, shape: Shape, config: ModelConfig) -> list["Layer"]:
        """The layers of a model of this shape."""
        layers = list[Layer]()
        for _ in range(config.layers - 1):
            layers.append(cls(shape._replace(outputs=config.hidden, last=False), config))
            inputs = shape.inputs + config.hidden if cls.passes_input else config.hidden
            shape = shape._replace(inputs=inputs, type_inputs=())
        return [*layers, cls(shape, config)]

    def check(self, graph: Manifest) -> None:
        """Refuse a graph that this layer cannot be trained on."""

    def fit_spectrum(self, spectrum: Spectrum) -> None:
        """Read what the layer needs from the training graph's spectrum. Called once, before training."""

    def prepare(self, block: Block, index: Tensor | None) -> Any:
        """Work on a block's structure alone, which `receive` finds in `block.prepared`.

        Training on a GPU calls this method while it prefetches. Elsewhere `block.prepared` is None.
        If the layer's input is `TypedRows`, `index` has each source's row in its type's table.
        """

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        """The sources' messages for one hop, and what the nodes keep for `receive`.

        `hop` counts from 0 within this layer. `state` and `degrees` have a row per source.
        `dense` says that there are about as many destinations as sources. It then saves work to apply the
        weights first, if they make the message narrower.
        """
        return Sent(state["h"])

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        """The destinations' state after one hop along the block's edges.

        `sent.message` has a row per source. `sent.kept` and the result have a row per destination.
        """
        raise NotImplementedError


class Dense(Layer):
    """h′ = W h + b, where h is (nodes, inputs) and h′ is (nodes, outputs). It reads no edges."""

    hops = 0

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.linear = Linear(shape.inputs, shape.outputs)

    def forward(self, h: Tensor, nodes: Tensor) -> Tensor:
        return self.linear(h)


def scaled(x: Tensor, factors: Tensor) -> Tensor:
    """Each row times its factor, in the precision of `x`."""
    return x * factors[:, None].to(x.dtype)
