"""Train graph neural networks on graphs too large for one device. Only the names below are public."""

from dist_gnn.api.drift import drift
from dist_gnn.api.graphs import from_dgl, from_ogb, from_pyg, generate, labels, partition, schema
from dist_gnn.api.inspection import inspect, report, spectrum
from dist_gnn.api.own_loop import open_graph
from dist_gnn.api.prediction import evaluate, explain, load, predict, serve
from dist_gnn.api.readiness import check
from dist_gnn.api.training import examples, train, tune
from dist_gnn.api.updates import update
from dist_gnn.errors import UserError
from dist_gnn.kernels.graphbolt import stand_in_for_graphbolt as _stand_in_for_graphbolt
from dist_gnn.kernels.pickling import pickle_torch_classes_by_name as _pickle_torch_classes_by_name

_stand_in_for_graphbolt()
_pickle_torch_classes_by_name()

__version__ = "0.1.0"
__all__ = [
    "UserError",
    "check",
    "drift",
    "evaluate",
    "examples",
    "explain",
    "from_dgl",
    "from_ogb",
    "from_pyg",
    "generate",
    "inspect",
    "labels",
    "load",
    "open_graph",
    "partition",
    "predict",
    "report",
    "schema",
    "serve",
    "spectrum",
    "train",
    "tune",
    "update",
]
