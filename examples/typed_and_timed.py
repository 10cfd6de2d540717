"""A PyG model of several types, on the shop's database. Each example sees only its own past.

python examples/typed_and_timed.py graphs/events
"""

import sys

import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE, to_hetero

import dist_gnn

SETTINGS = {
    "query": "PREDICT COUNT(purchases.*, 0, 7, days) = 0 FOR EACH users",
    "model.windows": "auto",  # counts and sums of each node's recent neighbours, as features
    "sampling.method": "latest",  # the most recent neighbours
}


def main(graph_path: str, epochs: int = 3) -> float:
    torch.manual_seed(0)
    graph = dist_gnn.open_graph(graph_path, SETTINGS)
    train_loader = graph.loader("train", fanouts=[10, 3], batch_size=256, format="pyg")
    test_loader = graph.loader("test", fanouts=[10, 3], batch_size=256, format="pyg")

    model = to_hetero(GraphSAGE((-1, -1), 32, 2, len(graph.classes)), graph.metadata)

    def outputs_and_labels(batch):
        users = batch["users"]
        out = model(batch.x_dict, batch.edge_index_dict)["users"]
        return out[: users.batch_size], users.y[: users.batch_size]

    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for batch in train_loader:
            optimizer.zero_grad()
            loss = cross_entropy(*outputs_and_labels(batch))
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}  loss {total / len(train_loader):.4f}")

    model.eval()
    with torch.no_grad():
        out, labels = map(torch.cat, zip(*map(outputs_and_labels, test_loader), strict=True))
    score = roc_auc_score(labels, out.softmax(1)[:, 1])
    print(f"test roc_auc {score:.4f}")

    graph.close()
    return score


if __name__ == "__main__":
    main(sys.argv[1])
