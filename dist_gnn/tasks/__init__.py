"""What is predicted. A new task is one more line below."""

from importlib import import_module
from typing import TYPE_CHECKING

from dist_gnn.errors import UserError, suggestion

if TYPE_CHECKING:  # `inspect` reads this package's checks of the data, and needs no torch
    from dist_gnn.tasks.task import Task

TASKS = {
    "edge_classification": "edges.EdgeClassification",
    "embedding": "embedding.Embedding",
    "graph_classification": "graphs.GraphClassification",
    "graph_regression": "graphs.GraphRegression",
    "link_prediction": "links.LinkPrediction",
    "node_classification": "nodes.NodeClassification",
    "node_regression": "nodes.NodeRegression",
    "ranking": "recommend.rankings.Rankings",
}


def task_type(name: str) -> type["Task"]:
    if name not in TASKS:
        raise UserError(f"Unknown task {name!r}. {suggestion(name, TASKS)}")
    module, _, class_name = TASKS[name].rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), class_name)
