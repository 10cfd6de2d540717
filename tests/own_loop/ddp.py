"""An ordinary DDP loop over the loader. As a script for torchrun, its argument is a file of stored worlds."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from dist_gnn import UserError
from tests.own_loop.worlds import PlainPyG, listed, new_model, on_batch, seeds_of


class InScript(PlainPyG):
    pass


def fit(graph, model, format):
    """Two epochs of three steps. Returns the weights, and the ids of the next epoch's batches."""
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3)
    batches = graph.loader("train", [-1, -1], 8, format=format)
    for _ in range(2):
        for batch in batches:
            optimiser.zero_grad()
            cross_entropy(on_batch(model, batch), seeds_of(batch)[1]).backward()
            optimiser.step()
    return model, listed(graph, batches)


def fit_all(worlds, settings=()):
    """By kind and format: the flat weights, and some batches' ids."""
    results = {}
    for kind, world in worlds.items():
        with world.open(settings) as graph:
            for format in ("pyg", "dgl"):
                model, ids = fit(graph, new_model(world.is_typed, format), format)
                results[kind, format] = torch.nn.utils.parameters_to_vector(model.parameters()).detach(), ids
    return results


def main(path):
    worlds, folder = pickle.loads(path.read_bytes()), path.parent
    early = worlds["plain"].open()  # as under Lightning, which starts the process group later
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    apart = {"cluster.scratch": str(folder / f"machine-{rank}"), "cluster.replicate_edges": False}
    results = {"fitted": fit_all(worlds, apart), "early": fit(early, InScript(), "pyg")[1]}
    with worlds["plain"].open() as graph:
        try:
            graph.loader("train", [2], seed=rank)
        except UserError as error:
            results["own seeds"] = str(error)
        results["one machine"] = fit(graph, InScript(), "pyg")[1]

    graph = worlds["plain"].open(apart | {"cluster.replicate_edges": True})  # it is never closed
    graph.save(fit(graph, InScript(), "pyg")[0], folder / "run")
    results["ids"] = listed(graph, graph.loader(range(9), [2], 4))
    if rank == 1:
        next(iter(graph.loader("val", [2], 2)))  # a pass that only one rank begins
    dist.destroy_process_group()
    if rank == 0:  # by now the other rank is at its exit, and must still serve its shard
        alone = graph.loader("all", [-1, -1], 1, divided=False)
        results["alone"] = [listed(graph, alone) for _ in range(4)][-1]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    sys.setswitchinterval(5)  # a thread that still wants the GIL gets it only at the exit, and aborts


if __name__ == "__main__":
    main(Path(sys.argv[1]))
