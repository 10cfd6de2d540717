"""Trying a user's model on a small synthetic graph, to see that it runs and what it answers."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.sampler import MiniBatch, Sampler
from dist_gnn.loader.sources import Neighbours, NodeRows, NodeTable
from dist_gnn.models.base import NodeModel
from dist_gnn.models.layer import Shape
from dist_gnn.models.whole import WholeModel
from dist_gnn.tables.schema.definition import Metagraph

# Runs store their answers to this graph. So a change to it, or to the weights below, needs a new run format.
_NODES_PER_TYPE = 200
_SEEDS = 4
_TOLERANCE = 1e-3  # as a share of the largest output


def _waves(numbers: Tensor, width: int) -> Tensor:
    """A row of `width` fixed values from -1 to 1 for each number."""
    return torch.sin((numbers.double()[:, None] + 1) * (torch.arange(width) + 1.7)).float()


class _Ring:
    """The edges and rows of a synthetic graph. Node n has the type n % types, and the place n // types.

    For each edge type, a node has one to three edges from the places that follow its own.
    """

    device = torch.device("cpu")
    largest_span = 3

    def __init__(self, shape: Shape, is_weighted: bool) -> None:
        self.metagraph = shape.metagraph or Metagraph()
        self.size = _NODES_PER_TYPE * self.metagraph.node_types
        self._shape = shape
        self._is_weighted = is_weighted

    def types(self, nodes: Tensor) -> Tensor:
        return (nodes % self.metagraph.node_types).char()

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        type_count = self.metagraph.node_types
        edge_types = torch.zeros_like(nodes) if edge_types is None else edge_types
        places = nodes // type_count
        counts = (1 + (places + edge_types) % 3).int()
        indptr = offsets(counts)
        spans = owners(indptr, int(indptr[-1])).long()
        steps = torch.arange(len(spans)) - indptr[spans]
        source_types = torch.tensor([edge_type.src for edge_type in self.metagraph.edge_types])[
            edge_types[spans].long()
        ]
        sources = (places[spans] + 1 + 2 * steps) % _NODES_PER_TYPE * type_count + source_types
        values = _waves(sources + 7 * nodes[spans], 2 + self._shape.edges)
        weights = 1.5 + values[:, 0] if self._is_weighted else torch.ones(len(sources))
        return Neighbours(
            counts,
            counts,
            torch.zeros(len(nodes)).index_add_(0, spans, weights),
            sources.int(),
            weights if self._is_weighted else None,
            values[:, 2:] if self._shape.edges else None,
            ages=1 + values[:, 1] if self._shape.is_timed else None,
        )

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, Draw(-1), None).degrees

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        widths = self._shape.type_inputs or (self._shape.inputs,)
        return NodeRows(_waves(nodes, widths[table.node_type or 0]), torch.arange(len(nodes)))


def _with_fixed_weights(model: NodeModel) -> NodeModel:
    """A copy whose weights follow from their shapes alone, so that its answers depend only on its code."""
    model = deepcopy(model)
    random = np.random.RandomState(0)  # NumPy keeps this generator's numbers the same in all releases
    for _, weight in sorted(model.named_parameters()):
        scale = (3 / max(1, weight.shape[-1])) ** 0.5 if weight.dim() > 1 else 1
        weight.data = torch.tensor(random.uniform(-scale, scale, weight.shape), dtype=weight.dtype)
    return model


def agree(answer: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two answers of `Probe` are the same but for rounding."""
    if len(answer) != len(other):
        return False
    return bool(np.abs(np.subtract(answer, other)).max() <= _TOLERANCE * np.abs(answer).max() + 1e-6)


@dataclass(frozen=True)
class Probe:
    model: NodeModel
    shape: Shape
    is_weighted: bool
    seed_type: int

    def _batch(self, places: range) -> MiniBatch:
        ring = _Ring(self.shape, self.is_weighted)
        seeds = torch.tensor(places, dtype=torch.int32) * ring.metagraph.node_types + self.seed_type
        fanouts = [-1] * self.model.hops
        return Sampler(Graph(ring, ring, {}), fanouts, False, expands_once=self.model.expands_once).sample(
            seeds, 0
        )

    def _outputs(self, model: NodeModel, places: range) -> Tensor:
        batch = self._batch(places)
        was_training = model.training
        try:
            with torch.no_grad():
                outputs = model.eval().from_inputs(batch.features, batch).outputs
        except UserError:
            raise
        except Exception as error:
            if not isinstance(model, WholeModel):
                raise
            raise UserError(
                f"We called {model.described_call(batch.features, batch)}. It raised {type(error).__name__}: "
                f"{error}. Check the model's `forward`, model.format, model.args and sampling.fanouts."
            ) from error
        model.train(was_training)
        return outputs.float().nan_to_num()

    def try_call(self) -> None:
        """Call the model once. That gives lazy layers their weights, and shows a mistake in the signature."""
        self._outputs(self.model, range(_SEEDS))

    def _fixed_outputs(self, places: range) -> Tensor:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return self._outputs(_with_fixed_weights(self.model), places)

    def answer(self) -> list[float]:
        """The outputs for one synthetic batch. They change if the model's code computes something else."""
        return self._fixed_outputs(range(_SEEDS)).flatten().tolist()

    def depends_on_batch(self) -> bool:
        """Whether some nodes' outputs, with all neighbours, change when other nodes join their batch."""
        among_others = self._fixed_outputs(range(8 * _SEEDS))[:_SEEDS]
        return not agree(self.answer(), among_others.flatten().tolist())
