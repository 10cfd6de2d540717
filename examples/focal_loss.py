"""PyG's GAT in dist-gnn's own loop, with a focal loss, weights on the examples, and a metric of one's own.

python examples/focal_loss.py graphs/mine users.csv runs/focal
"""

import sys

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import precision_recall_curve
from torch.nn.functional import cross_entropy

import dist_gnn


def focal(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """One loss for each example. An example that the model already gets right counts for little."""
    losses = cross_entropy(outputs, labels, reduction="none")
    return (1 - torch.exp(-losses)) ** 2 * losses


def recall_at_80(labels: np.ndarray, scores: np.ndarray) -> float:
    """The share of the churners that the model can find while 80% of its alarms are right."""
    precision, recall, _ = precision_recall_curve(labels, scores)
    return recall[precision >= 0.8].max()


def main(graph_path: str, users_path: str, run: str, epochs: int = 30) -> dict:
    users = pd.read_csv(users_path)
    labels = pd.DataFrame({"id": users.user, "label": users.churned, "weight": 1 + users.visits})
    labels.to_csv("weighted_labels.csv", index=False)  # frequent visitors matter more

    args = {"in_channels": "@inputs", "out_channels": "@outputs", "hidden_channels": 32, "num_layers": 2}
    config = {
        "graph": graph_path,
        "labels": "weighted_labels.csv",
        "output": run,
        "model": {"name": "torch_geometric.nn:GAT", "format": "pyg", "args": args},
        "sampling": {"fanouts": [15, 10]},
        "cluster": {"workers": 0},  # in this process
        "train": {"loss": "focal_loss:focal", "metric": "focal_loss:recall_at_80", "epochs": epochs},
    }
    result = dist_gnn.train(config)
    print(f"test recall_at_80 {result['test']:.4f}")
    return result


if __name__ == "__main__":
    main(*sys.argv[1:4])
