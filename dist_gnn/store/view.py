"""What a step or a prediction may see of a graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class View:
    """`View()` is the whole stored graph. Each field takes something away.

    "Held out" means in the validation or test split, be that a column or a hash of the ids. Whatever is
    hidden sends no message, adds to no degree and enters no feature statistic. A hidden node keeps its
    number, but no edge leads to it.
    """

    hides_held_out_nodes: bool = False
    """Those of the target type. Their edges are hidden too. Nodes without a split stay visible."""
    hides_held_out_graphs: bool = False
    """All nodes of those graphs are hidden."""
    hides_held_out_edges: bool = False
    """Those of the target relation. They are hidden in both directions."""
    hides_false_links: bool = False
    """These are edges whose label is 0 or false."""
    until: float | None = None
    """Nodes and edges that came later are hidden. It is for fitting: an example brings its own time."""

    hides_simultaneous_edges: bool = False
    """An example sees only the edges that came strictly before its time."""

    muted_edges: Callable[[Any, Any], Any] | None = None
    """From tensors of the target relation's sources and destinations to a mask. These edges still add to
    degrees, but they send no message: they count as not drawn.
    Link prediction mutes the edges that an epoch predicts."""
    salt: int | None = field(default=None, compare=False, repr=False)
    """Of one epoch. It picks the nodes whose known labels and id embeddings are withheld."""

    @property
    def hides_nodes(self) -> bool:
        return self.hides_held_out_nodes or self.hides_held_out_graphs

    def default_time(self, latest: float) -> float:
        """The time of a prediction that names none. It sees the rows of the `latest` time too."""
        return math.nextafter(latest, math.inf) if self.hides_simultaneous_edges else latest

    def with_all_nodes(self) -> "View":
        return replace(self, hides_held_out_nodes=False, hides_held_out_graphs=False)
