"""The processes that `loader.py` measures: one loader, or one rank of a user's loop. Prints one JSON value.

Each function imports its own library, so that the peers' environments can run this file.
"""

import gc
import itertools
import json
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch

BATCH_SIZE = 1024
WINDOW = 20  # batches: whole epochs of every graph, so that each loader pays for starting an epoch
LEAST_SECONDS = 2


def private_bytes():
    """The memory of this process and its loader workers, without mapped files. Shared pages count once."""
    total = 0
    for pid in (os.getpid(), *(worker.pid for worker in multiprocessing.active_children())):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon", "Pss_Shmem")):
                total += 1024 * int(line.split()[1])
    return total


def measure(loader, counts):
    """`counts` gives a batch's rows of features and its edges. Memory is watched during the warm-up."""
    batches = (counts(batch) for _ in itertools.count() for batch in loader)
    sizes, readings, is_warm = [next(batches)], [], threading.Event()

    def watch():
        while not is_warm.wait(0.03):
            readings.append(private_bytes())

    watcher, started = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    while len(sizes) < 6 or time.perf_counter() - started < LEAST_SECONDS:
        sizes.append(next(batches))
    is_warm.set()
    watcher.join()
    sizes, started = [], time.perf_counter()
    while time.perf_counter() - started < LEAST_SECONDS:
        sizes += itertools.islice(batches, WINDOW)
    seconds = time.perf_counter() - started
    rows, edges = np.mean(sizes, 0)
    memory = max(*readings, private_bytes())
    return {"seconds": seconds / len(sizes), "memory": memory, "rows": rows, "edges": edges}


def best_of_workers(loader_with, counts):
    """The time with the best number of loader workers, and the memory with none, which is the least."""
    cores = len(os.sched_getaffinity(0))
    results = []
    for workers in range(cores + 1 if cores > 1 else 1):
        results.append(measure(loader_with(workers), counts) | {"workers": workers})
        gc.collect()  # ends that loader's workers
    return min(results, key=lambda result: result["seconds"]) | {"memory": results[0]["memory"]}


def pyg_counts(data):
    return sum(len(store.x) for store in data.node_stores), data.num_edges


def dgl_counts(features, blocks):
    tables = features.values() if isinstance(features, dict) else [features]
    return sum(map(len, tables)), sum(block.num_edges() for block in blocks)


def read_mapped_shard():
    """The peers hold their graphs in memory, so ours must not be timed on its first reads from disk."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    for path in {Path(line.split(maxsplit=5)[-1]) for line in lines}:
        if path.is_relative_to(os.environ["DIST_GNN_SCRATCH"]) and path.is_file():
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass


def ours(graph, fanouts, format, settings):
    import dist_gnn

    def counts(batch):
        return pyg_counts(batch) if format == "pyg" else dgl_counts(batch[2][0].srcdata["features"], batch[2])

    with dist_gnn.open_graph(graph, settings) as opened:
        read_mapped_shard()
        return measure(opened.loader("train", fanouts, BATCH_SIZE, format=format), counts)


def graphbolt(path, fanouts):
    os.environ["DGLBACKEND"] = "pytorch"
    from dgl import graphbolt as gb

    arrays = np.load(path)
    indptr, indices, train = (torch.from_numpy(arrays[name]).int() for name in ("indptr", "indices", "train"))
    graph = gb.fused_csc_sampling_graph(indptr, indices)
    features = gb.TorchBasedFeature(torch.from_numpy(arrays["features"]))
    store = gb.BasicFeatureStore({("node", None, "x"): features})
    items = gb.ItemSet((train, torch.from_numpy(arrays["labels"])[train]), names=("seeds", "labels"))

    def loader_with(workers):
        seeds = gb.ItemSampler(items, BATCH_SIZE, shuffle=True)
        pipe = seeds.sample_neighbor(graph, fanouts[::-1]).fetch_feature(store, ["x"])
        return gb.DataLoader(pipe, num_workers=workers)

    return best_of_workers(loader_with, lambda batch: dgl_counts(batch.node_features["x"], batch.blocks))


def pyg(path, fanouts):
    """The edges are sorted already, so PyG keeps no second copy of them."""
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.typing import WITH_PYG_LIB

    assert WITH_PYG_LIB, "PyG samples with pyg-lib"
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    options = {"input_nodes": arrays["train"]}
    if "edges" in arrays:
        data = Data(arrays["features"], arrays["edges"], y=arrays["labels"])
    else:
        data = HeteroData(user={"y": arrays["labels"]})
        options = {"input_nodes": ("user", arrays["train"])}
        for name, values in arrays.items():
            kind, *type_name = name.split()
            if kind == "x":
                data[type_name[0]].x = values
            elif kind == "edges":
                data[tuple(type_name)].edge_index = values
    if "edge_times" in arrays:
        data.edge_time = arrays["edge_times"]
        options |= {"time_attr": "edge_time", "input_time": arrays["train_times"]}

    def loader_with(workers):
        pool = {"num_workers": workers, "persistent_workers": workers > 0}
        return NeighborLoader(
            data, fanouts, batch_size=BATCH_SIZE, shuffle=True, is_sorted=True, **pool, **options
        )

    return best_of_workers(loader_with, pyg_counts)


def ddp_loop(graph, fanouts, settings, warm=3, timed=12):
    """Seconds a step of PyG's GraphSAGE under `torchrun`."""
    from torch_geometric.nn import GraphSAGE

    import dist_gnn

    torch.distributed.init_process_group("gloo")
    with dist_gnn.open_graph(graph, settings) as opened:
        read_mapped_shard()
        model = GraphSAGE(opened.num_features, 256, len(fanouts), len(opened.classes), dropout=0.5)
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer, moments = torch.optim.Adam(model.parameters(), 0.01), []
        for batch in itertools.islice(
            opened.loader("train", fanouts, BATCH_SIZE, format="pyg"), warm + timed
        ):
            outputs = model(
                batch.x,
                batch.edge_index,
                num_sampled_nodes_per_hop=batch.num_sampled_nodes,
                num_sampled_edges_per_hop=batch.num_sampled_edges,
            )
            optimizer.zero_grad()
            size = batch.batch_size
            torch.nn.functional.cross_entropy(outputs[:size], batch.y[:size]).backward()
            optimizer.step()
            moments.append(time.perf_counter())
    torch.distributed.destroy_process_group()
    return np.diff(moments[warm - 1 :]).mean()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
