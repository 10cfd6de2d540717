"""The base class of the tasks that score a pair of nodes by the product of their outputs."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.tasks.objectives.objective import Labels, Objective
from dist_gnn.tasks.objectives.ranking import Ranking, cutoff_of
from dist_gnn.tasks.task import Task


def pair_logits(z: Tensor, examples: int, as_source: Callable[[Tensor], Tensor] = lambda z: z) -> Tensor:
    """The product of each example's first row in `z` with each of that example's other rows."""
    z = z.unflatten(0, (examples, len(z) // examples if examples else 2))
    return (as_source(z[:, :1]) * z[:, 1:]).sum(2)


class PairTask(Task):
    """An example's nodes are a source, and then some destinations."""

    objective_type: ClassVar[type[Objective]] = Ranking
    mutes_edges = True

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__(config, labels)
        self.pair_head: nn.Module | None = None  # replaces the product for the pairs that have a history

    @property
    def ranks_all_destinations(self) -> bool:
        return cutoff_of(self.metric) is not None

    def as_source(self, z: Tensor) -> Tensor:
        """A source's vector. Its dot product with the destination's outputs is the pair's logit."""
        return z

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        return pair_logits(z, len(examples), self.as_source)
