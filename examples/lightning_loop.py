"""A Lightning module over dist-gnn's loader. A second argument is the number of processes.

python examples/lightning_loop.py graphs/mine
"""

import sys

import lightning
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE

import dist_gnn


class Classifier(lightning.LightningModule):
    def __init__(self, graph_path: str) -> None:
        super().__init__()
        self.graph_path = graph_path

    def setup(self, stage: str) -> None:
        # Lightning has joined its processes by now, so each machine opens only its own shard.
        self.graph = dist_gnn.open_graph(self.graph_path)
        self.model = GraphSAGE(self.graph.num_features, 64, 2, len(self.graph.classes))

    def teardown(self, stage: str) -> None:
        self.graph.close()

    def train_dataloader(self):
        return self.graph.loader("train", fanouts=[15, 10], batch_size=256, format="pyg")

    def val_dataloader(self):
        return self.graph.loader("val", fanouts=[-1, -1], batch_size=256, format="pyg")

    def training_step(self, batch):
        out = self.model(batch.x, batch.edge_index)[: batch.batch_size]
        return cross_entropy(out, batch.y[: batch.batch_size])

    def validation_step(self, batch):
        out = self.model(batch.x, batch.edge_index)[: batch.batch_size]
        hits = out.argmax(1) == batch.y[: batch.batch_size]
        self.log("accuracy", hits.float().mean(), batch_size=batch.batch_size, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(graph_path: str, processes: int = 1, epochs: int = 10) -> float:
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        devices=processes, max_epochs=epochs, logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(graph_path))
    accuracy = trainer.callback_metrics["accuracy"].item()
    trainer.print(f"val accuracy {accuracy:.4f}")
    return accuracy


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:3]))
