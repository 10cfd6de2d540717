"""The benchmark graph and model, and the folder (`DIST_GNN_BENCHMARKS`) that keeps them between runs."""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

import dist_gnn

WORK = Path(os.environ.get("DIST_GNN_BENCHMARKS", "data/benchmarks")).absolute()
os.environ.setdefault("DIST_GNN_SCRATCH", str(WORK / "scratch"))

PEERS = Path(__file__).with_name("peers.py")
SETTINGS = {  # the model and the steps of the peers, with nothing left to the recipe
    "model.name": "graphsage",
    "model.dropout": 0.5,
    "sampling.exact_outer": False,
    "train.lr": 0.01,
    "train.schedule": "constant",
    "train.weight_decay": 0,
    "train.patience": None,
    "train.averaging": 0,
    "train.metric": None,
    "train.calibrate": False,
    "model.layers": 3,
    "model.hidden": 256,
    "sampling.fanouts": [15, 10, 5],
    "sampling.eval_fanouts": 1,  # validation is not what is timed
    "train.batch_size": 1024,
    "train.inductive": False,  # peers train on the whole graph
    "cluster.workers": 0,
    "cluster.gpus": 0,
}


def datasets():
    if "DIST_GNN_DATASETS" not in os.environ:
        sys.exit("Set DIST_GNN_DATASETS to the folder of public graphs: see docs/internals/accuracy.md.")
    return Path(os.environ["DIST_GNN_DATASETS"]).absolute()


def tables(nodes=1_000_000, degree=19, features=100, train_fraction=0.02):
    """Lognormal degrees, communities of 500 that hold 90% of the edges, shuffled ids and 47 classes."""
    folder = WORK / f"{nodes}-{degree}-{features}-{train_fraction}"
    if not (folder / "edges.parquet").exists():
        shape = {"edges": int(degree * nodes), "features": features, "classes": 47}
        dist_gnn.generate(
            nodes, folder, train_fraction=train_fraction, new_nodes=1000, overwrite=True, **shape
        )
    return folder


def large_graph(nodes=10_000_000):
    """The tables of 10M nodes, 200M edge rows and over 8 GB."""
    return tables(nodes, 20, 185, 20_000 / nodes)


def large_tables():
    """Its tenth, and then the large graph."""
    return [large_graph(1_000_000), large_graph()]


def stored(source, name="graph", checkout=None, **options):
    """An earlier `checkout` writes a graph that both it and today's code can open."""
    name += "-earlier" * bool(checkout)
    graph = source / name if source.is_relative_to(WORK) else WORK / f"{source.name}-{name}"
    if not (graph / "manifest.json").exists():
        words = calling("partition", source / "nodes.parquet", source / "edges.parquet", graph, **options)
        measured(*words, **running(checkout))
    return graph


def running(checkout):
    """Options for `measured`, so that it runs another checkout's code, with a scratch folder of its own."""
    if not checkout:
        return {}
    WORK.mkdir(parents=True, exist_ok=True)
    variables = {
        "PYTHONPATH": str(Path(checkout).absolute()),
        "DIST_GNN_SCRATCH": str(WORK / "scratch-earlier"),
    }
    return {"cwd": WORK, "env": os.environ | variables}


def column(graph, table, name):
    return pq.read_table(sorted(graph.glob(f"*/part-*/{table}.parquet")), columns=[name])[
        name
    ].combine_chunks()


def arrays(graph):
    """The same graph for peers, with our numbering, which helps their caches as it does ours."""
    path = graph.with_suffix(".npz")
    if not path.exists():
        labels = column(graph, "nodes", "label").to_numpy()
        counts = np.bincount(column(graph, "edges", "dst").to_numpy(), minlength=len(labels))
        np.savez(
            path,
            indptr=np.concatenate([[0], counts.cumsum()]),
            indices=column(graph, "edges", "src").to_numpy(),
            features=column(graph, "nodes", "x_features").flatten().to_numpy().reshape(len(labels), -1),
            labels=labels,
            train=np.flatnonzero(column(graph, "nodes", "split").to_pandas() == "train"),
        )
    return path


def resident_bytes(process, field):
    """One of Linux's counts of resident memory, over a process and all that it has started."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{each.pid}/status").read_text().splitlines()
                total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith(field))
    return total


def private_bytes(process):
    """Anonymous resident memory: mapped files, which the kernel can drop, are not counted."""
    return resident_bytes(process, "RssAnon")


def measured(*words, memory="RssAnon", **options):
    """Run a command. Returns its seconds, its peak `memory` in bytes, and its last line of output."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, words)), stdout=output, **options)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process, memory))
            time.sleep(0.05)
        if process.returncode:
            sys.exit(f"{words} failed")
        output.seek(0)
        return time.perf_counter() - started, peak, (output.read().splitlines() or [""])[-1]


def result_of(process):
    """The JSON value that a started command prints last."""
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{process.args} failed")
    return json.loads(output.splitlines()[-1])


def calling(function, *arguments, **keywords):
    """The command that calls a function of `dist_gnn` in a fresh process, and prints its result."""
    code = (
        "import json, sys, dist_gnn; arguments, keywords = json.loads(sys.argv[2]); "
        "print(json.dumps(getattr(dist_gnn, sys.argv[1])(*arguments, **keywords)))"
    )
    return sys.executable, "-c", code, function, json.dumps([arguments, keywords], default=str)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def run_sections(*sections):
    """Those named on the command line, or all."""
    by_name = {section.__name__: section for section in sections}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"Unknown sections {sorted(unknown)}. Choose from {list(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
