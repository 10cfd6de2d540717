"""An ordinary DDP loop on two workers of Ray Train. Every machine must reach GRAPH and RUN.

ray job submit --runtime-env cluster/runtime-env.yaml -- python examples/ray_train_loop.py GRAPH RUN
"""

import sys

import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE

import dist_gnn


def train_on_worker(config: dict) -> None:
    torch.manual_seed(0)
    with dist_gnn.open_graph(config["graph"]) as graph:  # each machine holds its own shard
        # The batch size is over all workers. The loader divides each batch, so skip prepare_data_loader.
        loader = graph.loader("train", fanouts=[15, 10], batch_size=256, format="pyg", device=get_device())

        args = {"in_channels": graph.num_features, "hidden_channels": 64, "num_layers": 2}
        args["out_channels"] = len(graph.classes)
        model = prepare_model(GraphSAGE(**args))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

        for _ in range(config["epochs"]):
            for batch in loader:
                optimizer.zero_grad()
                out = model(batch.x, batch.edge_index)[: batch.batch_size]
                cross_entropy(out, batch.y[: batch.batch_size]).backward()
                optimizer.step()

        graph.save(model, config["run"], {"model.args": args})


def main(graph_path: str, run: str, epochs: int = 10) -> None:
    TorchTrainer(
        train_on_worker,
        train_loop_config={"graph": graph_path, "run": run, "epochs": epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=f"{run}-ray"),
    ).fit()
    print(f"test accuracy {dist_gnn.evaluate(run)['accuracy']:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
