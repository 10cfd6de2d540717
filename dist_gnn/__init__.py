"""Train graph neural networks on graphs too large for one device. Only the names below are public."""

from dist_gnn.api.graphs import from_dgl, from_pyg, generate, partition
from dist_gnn.api.inspection import inspect
from dist_gnn.api.prediction import evaluate, load, predict, serve
from dist_gnn.api.training import train
from dist_gnn.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "UserError",
    "evaluate",
    "from_dgl",
    "from_pyg",
    "generate",
    "inspect",
    "load",
    "partition",
    "predict",
    "serve",
    "train",
]
