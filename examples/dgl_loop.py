"""A DGL script, with dist-gnn's loader in place of DGL's `DataLoader`.

python examples/dgl_loop.py graphs/mine
"""

import sys

import dist_gnn  # before DGL, whose import fails under a recent torch without it

# isort: split
import torch
from dgl.nn import SAGEConv
from torch.nn.functional import cross_entropy


class Sage(torch.nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.first = SAGEConv(inputs, hidden, "mean")
        self.second = SAGEConv(hidden, outputs, "mean")

    def forward(self, blocks: list, x: torch.Tensor) -> torch.Tensor:
        return self.second(blocks[1], self.first(blocks[0], x).relu())


def main(graph_path: str, epochs: int = 10) -> float:
    torch.manual_seed(0)
    graph = dist_gnn.open_graph(graph_path)
    train_loader = graph.loader("train", fanouts=[15, 10], batch_size=256)
    test_loader = graph.loader("test", fanouts=[-1, -1], batch_size=256)

    model = Sage(graph.num_features, 64, len(graph.classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for epoch in range(1, epochs + 1):
        total = 0.0
        for _input_nodes, _output_nodes, blocks in train_loader:
            optimizer.zero_grad()
            out = model(blocks, blocks[0].srcdata["features"])
            loss = cross_entropy(out, blocks[-1].dstdata["label"])
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}  loss {total / len(train_loader):.4f}")

    model.eval()
    hits = []
    with torch.no_grad():
        for _input_nodes, _output_nodes, blocks in test_loader:
            out = model(blocks, blocks[0].srcdata["features"])
            hits.append(out.argmax(1) == blocks[-1].dstdata["label"])
    accuracy = torch.cat(hits).float().mean().item()
    print(f"test accuracy {accuracy:.4f}")

    graph.close()
    return accuracy


if __name__ == "__main__":
    main(sys.argv[1])
