"""A PyG script, with dist-gnn's loader in place of `NeighborLoader`.

python examples/pyg_loop.py graphs/mine runs/pyg
"""

import sys

import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE

import dist_gnn


def main(graph_path: str, run: str, epochs: int = 10) -> float:
    torch.manual_seed(0)
    graph = dist_gnn.open_graph(graph_path)
    train_loader = graph.loader("train", fanouts=[15, 10], batch_size=256, format="pyg")
    test_loader = graph.loader("test", fanouts=[-1, -1], batch_size=256, format="pyg")

    args = {"in_channels": graph.num_features, "hidden_channels": 64, "num_layers": 2}
    args["out_channels"] = len(graph.classes)
    model = GraphSAGE(**args)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for epoch in range(1, epochs + 1):
        total = 0.0
        for batch in train_loader:
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            loss = cross_entropy(out, batch.y[: batch.batch_size])
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}  loss {total / len(train_loader):.4f}")

    model.eval()
    hits = []
    with torch.no_grad():
        for batch in test_loader:
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            hits.append(out.argmax(1) == batch.y[: batch.batch_size])
    accuracy = torch.cat(hits).float().mean().item()
    print(f"test accuracy {accuracy:.4f}")

    graph.save(model, run, {"model.args": args})  # for predict, evaluate and serve
    graph.close()
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:3])
