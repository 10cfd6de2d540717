"""The loader alone, with features gathered, beside GraphBolt's and PyG's; and a user's loop on two machines.

Set GRAPHBOLT_PYTHON and PYG_PYTHON to the peers' environments: see docs/internals/loader.md.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from network import isolate, machines
from relational import typed_arrays, typed_graph
from step import TUNED
from temporal import with_times
from workload import WORK, arrays, column, heading, result_of, row, run_sections, stored, tables

LOADERS = Path(__file__).with_name("loaders.py")
FANOUTS = [15, 10, 5]
TWO_HOPS = [15, 10]
WHOLE_GRAPH = {"train.inductive": False}  # as the peers sample
ALLOCATORS = {"tuned": TUNED, "default": {}}
PEER_PYTHONS = {"graphbolt": "GRAPHBOLT_PYTHON", "pyg": "PYG_PYTHON"}
TICKS = 10**6  # for each unit of time, because PyG's times are integers


def call(function, *arguments):
    return str(LOADERS), function, json.dumps(arguments, default=str)


def measured_loader(function, *arguments, cores=1, allocator="tuned"):
    """What `loaders.measure` says of a loader, in a fresh process on so many cores."""
    python = sys.executable
    if (variable := PEER_PYTHONS.get(function)) and not (python := os.environ.get(variable)):
        sys.exit(f"Set {variable} to the Python of that peer's environment: see docs/internals/loader.md.")
    pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    environment = os.environ | ALLOCATORS[allocator] | {"OMP_NUM_THREADS": str(cores)}
    words = [*pinned, python, *call(function, *arguments)]
    return result_of(subprocess.Popen(words, stdout=subprocess.PIPE, env=environment))


def ours(graph, fanouts, settings, **options):
    return {
        f"dist-gnn, `{format}`": measured_loader("ours", graph, fanouts, format, settings, **options)
        for format in ("dgl", "pyg")
    }


def pyg_arrays(graph, labels=None):
    """A plain graph for PyG, with its edges sorted by destination. With `labels`, they have times too."""
    path = graph.with_name(f"{graph.name}-pyg.npz")
    if not path.exists():
        values = dict(np.load(arrays(graph)))
        del values["indptr"], values["indices"]
        edges = np.stack([column(graph, "edges", end).to_numpy() for end in ("src", "dst")]).astype(np.int64)
        if labels:
            times = (TICKS * column(graph, "edges", "time").to_numpy()).astype(np.int64)
            order = np.lexsort([times, edges[1]])
            edges = np.ascontiguousarray(edges[:, order])
            examples = pq.read_table(labels, filters=[("split", "=", "train")])
            values |= {
                "edge_times": times[order],
                "train": pc.index_in(examples["id"], column(graph, "nodes", "id"))
                .to_numpy()
                .astype(np.int64),
                "train_times": (TICKS * examples["time"].to_numpy()).astype(np.int64),
            }
        np.savez(path, edges=edges, **values)
    return path


def report(title, results, peers):
    """A table of loaders, each against the peers."""
    ratios = [f"{what} over {peer}" for what in ("speed", "memory") for peer in peers]
    heading(title, "loader workers", "rows a batch", "edges", "ms a batch", "private MB", *ratios)
    for name, result in results.items():
        row(
            name,
            result.get("workers", ""),
            *(f"{value:,.0f}" for value in (result["rows"], result["edges"])),
            f"{1000 * result['seconds']:.1f}",
            f"{result['memory'] / 1e6:,.0f}",
            *(f"{results[peer]['seconds'] / result['seconds']:.2f}×" for peer in peers),
            *(f"{result['memory'] / results[peer]['memory']:.2f}" for peer in peers),
        )


def _plain_results(cores, allocator):
    graph, options = stored(tables()), {"cores": cores, "allocator": allocator}
    peers = {
        "GraphBolt": measured_loader("graphbolt", arrays(graph), FANOUTS, **options),
        "PyG": measured_loader("pyg", pyg_arrays(graph), FANOUTS, **options),
    }
    results = ours(graph, FANOUTS, WHOLE_GRAPH, **options) | peers
    report(f"15/10/5, {cores} core(s), {allocator} allocator", results, peers)
    return results


def plain():
    one, two = (_plain_results(cores, "tuned") for cores in (1, 2))
    heading("tuned allocator", "speed on two cores over one")
    for name in one:
        row(name, f"{one[name]['seconds'] / two[name]['seconds']:.2f}×")


def untuned():
    """With glibc's own settings, as most users run."""
    _plain_results(1, "default")


def growth():
    """Four times the nodes and edges. The batches have one hop, so that they are as large in both graphs."""
    memory = {}
    for nodes in (1_000_000, 4_000_000):
        graph = stored(tables(nodes, train_fraction=20_000 / nodes))
        memory[nodes] = measured_loader("ours", graph, [10], "dgl", WHOLE_GRAPH, allocator="default")[
            "memory"
        ]
    heading(*(f"private MB with {nodes:,} nodes" for nodes in memory), "bytes for each further node")
    further = np.diff(list(memory.values()))[0] / np.diff(list(memory))[0]
    row(*(f"{size / 1e6:,.0f}" for size in memory.values()), f"{further:.1f}")


def types():
    graph = typed_graph()
    peers = {"PyG": measured_loader("pyg", typed_arrays(graph), TWO_HOPS)}
    report("types, 15/10, one core", ours(graph, TWO_HOPS, WHOLE_GRAPH) | peers, peers)


def times():
    graph, labels = with_times(tables(), "timed").values()
    peers = {"PyG": measured_loader("pyg", pyg_arrays(graph, labels), TWO_HOPS)}
    report("time, 15/10, one core", ours(graph, TWO_HOPS, {"labels": labels}) | peers, peers)


def two_machines():
    """Each machine has one core, its own network namespace and its own scratch folder."""
    loop = call("ddp_loop", stored(tables()), TWO_HOPS, WHOLE_GRAPH)
    seconds = {}
    with machines(0) as network:
        for node in (0, 1):
            network.shell(node, "ip route del default")  # so that torch's look-ups of names fail at once
        for count in (1, 2):
            ranks = []
            for node in range(count):
                scratch = {"DIST_GNN_SCRATCH": str(WORK / f"machine-{node}")} if count > 1 else {}
                variables = TUNED | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"} | scratch
                torchrun = f"--nnodes={count} --node-rank={node} --master-addr=10.77.0.1".split()
                words = [*network.on(node), sys.executable, "-m", "torch.distributed.run", *torchrun, *loop]
                ranks.append(subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | variables))
            seconds[count] = max(map(result_of, ranks))
    heading("machines of one core", "ms a step of PyG's GraphSAGE", "speed")
    for count, taken in seconds.items():
        row(count, f"{1000 * taken:,.0f}", f"{seconds[1] / taken:.2f}×")


if __name__ == "__main__":
    isolate()
    run_sections(plain, untuned, growth, types, times, two_machines)
