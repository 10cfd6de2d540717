"""Commands for a racing process to run on the graph `five`, or on a run. The last argument is the place."""

import pandas as pd

import dist_gnn
from tests.support.runs import train


def add_node(key, graph):
    nodes = pd.DataFrame({"id": [key], "features": [[1.0, 2.0, 3.0]]})
    dist_gnn.update(graph, nodes=nodes, edges=pd.DataFrame({"src": [key], "dst": ["a"]}), key=f"add {key}")


def erase_node(key, graph):
    dist_gnn.update(graph, remove_nodes=pd.DataFrame({"id": [key]}), compact=True, key=f"erase {key}")


def retrain(graph, seed, run, overwrite=True):
    train(graph, run, {"seed": seed, "train.epochs": 1}, overwrite=overwrite)
