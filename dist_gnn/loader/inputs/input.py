"""What an input is. `ages.py` is a short example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import pyarrow as pa
import torch
from pydantic import BaseModel
from torch import Tensor

from dist_gnn.config import ModelConfig
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.quantiles import BinEdges
from dist_gnn.loader.inputs.withholding import Withholding
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.updates.delta import Delta

if TYPE_CHECKING:
    from dist_gnn.loader.graph import Graph

Reach = Literal["node", "edges", "neighbours", "two hops"]
EdgesByType = Sequence[tuple[int, pa.RecordBatch]]


@dataclass(frozen=True)
class TrainingData:
    """What an input is fitted to. It must read nothing of `stored` that `view` hides."""

    config: ModelConfig
    stored: TargetedGraph
    view: View
    encoders: Sequence[Encoder]  # by node type
    fit_edge_encoder: Callable[[int], Encoder]  # given a relation
    label_width: int = 0  # the number of columns that one label takes as an input
    scores_pairs: bool = False  # whether a recommender's head reads each pair's history
    needs_direction: bool = False  # whether the model could not otherwise tell a link from its reverse


@dataclass(frozen=True)
class OpenedGraph:
    """What an input is opened on."""

    stored: TargetedGraph
    views: Sequence[View]  # every view that batches will be sampled from
    training_labels: Callable[[], tuple[Tensor, Tensor]]  # gives the training nodes and their targets
    withholding: Withholding


class InputReader:
    """Computes an input's columns on one graph."""

    def columns(self, graph: "Graph", node_type: int, nodes: Tensor) -> list[Tensor]:
        """Matrices with a row for each of `nodes`, in the order of `Input.names`.

        In a graph with time, `graph.times_for(nodes)` gives each node's time. Nothing later may be read.
        To read other nodes, such as neighbours, give each its time: `graph.as_of(times).features(…)`.
        """
        raise NotImplementedError

    def for_view(self, view: View) -> "InputReader":
        """The reader for batches that are sampled from this view."""
        return self

    def with_new_rows(self, new_rows: Any) -> "InputReader":
        """The reader that also covers a request's rows. `new_rows` is what `Input.read_new_rows` returned."""
        return self

    def on_device(self, device: torch.device) -> "InputReader":
        """The reader with its tables on the GPU that samples."""
        return self

    def explained_values(self, graph: "Graph", node_type: int, node: Tensor) -> dict[str, Any]:
        """One node's values in the user's units, by column name, for `explain` to show."""
        return {}


class Input(BaseModel, InputReader):
    """Some input columns, fitted to the training graph. The fields are stored in the run's `model.json`.

    An input that needs no tables of its own is its own reader, and defines `columns`.
    """

    reads: ClassVar[Reach] = "node"
    """What a node's columns depend on: only its own row, its edges too, or its neighbours' rows too.
    From this, `predict --since` and the server know whose predictions a change affects."""
    is_withheld: ClassVar[bool] = False
    """Whether its reader applies `OpenedGraph.withholding`."""
    is_inherited: ClassVar[bool] = True
    """Whether `train.init_from` takes it over from the other run. Otherwise it is fitted again."""

    @classmethod
    def fit(cls, data: TrainingData) -> Self | None:
        """The input for a new run, or None if the run does not use it."""
        raise NotImplementedError

    def reach(self) -> Reach:
        """`reads`, for an input whose reach depends on how it was fitted."""
        return self.reads

    def names(self, node_type: int) -> list[tuple[str, int]]:
        """The name and the width of each group of columns that a node of this type gets."""
        raise NotImplementedError

    def bins(self, node_type: int) -> BinEdges:
        """The columns that `model.number_bins` embeds, counted from this input's first."""
        return {}

    def open(self, graph: OpenedGraph) -> InputReader:
        """Read or map the tables that the columns come from. Every worker calls this."""
        return self

    def relations_read(self, manifest: Manifest) -> list[int]:
        """The relations whose edge features a request must bring for this input."""
        return []

    def read_new_rows(self, delta: Delta, edges: EdgesByType) -> Any:
        """What the reader needs to know of a request's new nodes and edges. It is sent to the workers."""
        return None
