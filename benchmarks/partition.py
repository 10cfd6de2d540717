"""Partitioning: time and memory against DGL, the cut against METIS, and growth."""

import json
import shutil
import statistics
import sys
import time

import pandas as pd
from network import isolate, machines
from workload import PEERS, SETTINGS, WORK, calling, datasets, heading, measured, row, run_sections, tables

ROUNDS = 3


def ours(source, out=WORK / "parts", prefix=(), env=None, **options):
    shutil.rmtree(out, ignore_errors=True)
    files = source / "nodes.parquet", source / "edges.parquet"
    seconds, peak, facts = measured(
        *prefix, *calling("partition", *files, out, **{"parts": 8} | options), env=env
    )
    return seconds, peak, json.loads(facts)


def against_dgl():
    ours(tables(20_000))  # numba compiles once per installation
    seconds, peak, _ = ours(tables(), memory="1GB")
    dgl_seconds, dgl_peak, _ = measured(sys.executable, PEERS, "partition", tables())
    heading("", "seconds", "peak private GB")
    row("dist-gnn, --memory 1GB", f"{seconds:.1f}", f"{peak / 1e9:.2f}")
    row("DGL partition_graph", f"{dgl_seconds:.1f}", f"{dgl_peak / 1e9:.2f}")
    row("ratio", f"{dgl_seconds / seconds:.1f}", f"{dgl_peak / peak:.1f}")


def cut():
    heading("graph", "cut", "METIS", "ratio", "largest part over smallest")
    for source in (datasets() / "facebook", datasets() / "amazon-photo", tables()):
        share = ours(source)[2]["edge_cut"]
        metis = float(measured(sys.executable, PEERS, "metis_cut", source)[2])
        (version,) = json.loads((WORK / "parts/manifest.json").read_text())["versions"]
        sizes = [part["nodes"] for part in version["parts"]]
        row(
            source.name,
            f"{share:.3f}",
            f"{metis:.3f}",
            f"{share / metis:.2f}",
            f"{max(sizes) / min(sizes):.3f}",
        )


def _growth(sources, **options):
    heading("nodes", "seconds", "over the tenth", "peak private GB", "cut")
    results = []
    for source in sources:
        results.append(ours(source, **options))
        seconds, peak, facts = results[-1]
        ratio = seconds / results[0][0]
        row(
            f"{facts['nodes']:,}",
            f"{seconds:.0f}",
            f"{ratio:.1f}",
            f"{peak / 1e9:.2f}",
            f"{facts['edge_cut']:.3f}",
        )


def little_memory():
    ours(tables(20_000))
    _growth([tables(nodes, 19, 8) for nodes in (400_000, 4_000_000)], memory="200MB")


def two_machines():
    """Clusters of one machine and of two take turns. The driver shares the first machine's core."""
    seconds = {1: [], 2: []}
    fingerprints = {ours(tables())[2]["fingerprint"]}
    for _ in range(ROUNDS):
        for workers, taken in seconds.items():
            with machines(workers, cpus=1) as cluster:
                time.sleep(10)  # Ray's own processes are still starting
                found = ours(tables(), prefix=cluster.pinned(0), env=cluster.environment, workers=workers)
            taken.append(found[0])
            fingerprints.add(found[2]["fingerprint"])
    heading("machines of one core", "seconds", "speed over one", "fingerprints")
    for workers, taken in seconds.items():
        ratio = statistics.median(one / this for one, this in zip(seconds[1], taken, strict=True))
        row(workers, f"{statistics.median(taken):.1f}", f"{ratio:.2f}", len(fingerprints))


def billion():
    """It needs 50 GB of disk, and runs only when it is named."""
    sources = [tables(nodes, 20, 8, 0.002) for nodes in (5_000_000, 50_000_000)]
    _growth(sources)
    run = WORK / "billion-run"
    new = {name: sources[1] / f"new_{name}.parquet" for name in ("nodes", "edges")}
    node = pd.read_parquet(new["nodes"])[:1]
    node.to_parquet(WORK / "new-node.parquet")
    pd.read_parquet(new["edges"]).query(f"src == {node.id[0]}").to_parquet(WORK / "new-edges.parquet")
    settings = SETTINGS | {"graph": WORK / "parts", "output": run, "train.epochs": 1}
    asked = {"nodes": WORK / "new-node.parquet", "edges": WORK / "new-edges.parquet"}
    heading("", "seconds", "peak private GB", "")
    seconds, peak, result = measured(*calling("train", settings, overwrite=True))
    (epoch,) = json.loads(result)["epochs"]
    row(
        "train",
        f"{seconds:.0f}",
        f"{peak / 1e9:.2f}",
        f"{epoch['steps']} steps in {epoch['train_seconds']:.0f} s",
    )
    seconds, peak, _ = measured(*calling("predict", run, WORK / "new.parquet", **asked))
    label = pd.read_parquet(WORK / "new.parquet").label[0]
    row("predict", f"{seconds:.0f}", f"{peak / 1e9:.2f}", f"class {label}, truly {node.label[0]}")


if __name__ == "__main__":
    isolate()
    run_sections(against_dgl, cut, little_memory, two_machines, *[billion] * ("billion" in sys.argv))
