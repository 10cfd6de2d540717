"""PyG under DDP, on the loader alone. Each process is a machine. Arguments: GRAPH FOLDER RANK SIZE."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch_geometric.nn import SAGEConv

from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.batches import Loader
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.fitting import Fitter
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.remote.server import ShardServer
from dist_gnn.loader.sampler import Sampling
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.worker import Group, Worker
from dist_gnn.pool import Threads
from dist_gnn.store.reader import StoredGraph


class Sage(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList([SAGEConv(width, 4), SAGEConv(4, 2)])

    def forward(self, x, hops):
        """`hops` has each layer's edge index and number of destinations."""
        for layer, (edge_index, size) in zip(self.layers, hops, strict=True):
            x = layer((x, x[:size]), edge_index).tanh()
        return x


def hop(block):
    destinations = torch.arange(block.size).repeat_interleave(block.indptr.diff())
    return torch.stack([block.indices.long(), destinations]), block.size


def main(graph, folder, rank, size):
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size
    )
    worker = Worker.in_group(
        Group(dist.group.WORLD), "here", Scratch(folder / str(rank)), torch.device("cpu")
    )
    worker = replace(worker, serve=ShardServer("127.0.0.1").open)
    stored = TargetedGraph(StoredGraph(Location(graph)))
    encoder = Fitter(stored, View(), lambda: Threads(1)).type_encoder(0, None)
    model = torch.nn.parallel.DistributedDataParallel(Sage(encoder.width))
    with host_shard(ShardSpec(stored, [encoder], View(), [None]), worker) as hosted:
        examples = {nodes: Examples.from_columns(torch.tensor(nodes)) for nodes in hosted.shard.nodes}
        _, steps = Loader(hosted, View(), Sampling([-1, -1]), stored.manifest.size).shuffled(
            examples, epoch=1
        )
        (step,) = steps
        outputs = model(step.batch.features, [hop(block) for block in step.batch.blocks])
        (size * outputs.square().sum()).backward()
    packages = {name.split(".")[1] for name in sys.modules if name.startswith("dist_gnn.")}
    gradients = [parameter.grad for parameter in model.parameters()]
    torch.save((gradients, worker.machines, sorted(packages), "ray" in sys.modules), folder / f"{rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
