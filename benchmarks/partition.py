"""Partitioning: time and memory against DGL, the cut against METIS, and growth with the graph."""

import json
import sys

from workload import (
    PEERS,
    WORK,
    calling,
    datasets,
    heading,
    large_tables,
    measured,
    row,
    run_sections,
    tables,
)


def ours(source, out, **options):
    files = source / "nodes.parquet", source / "edges.parquet"
    seconds, peak, facts = measured(*calling("partition", *files, out, parts=8, overwrite=True, **options))
    return seconds, peak, json.loads(facts)


def against_dgl():
    ours(tables(20_000), WORK / "parts")  # numba compiles once per installation
    seconds, peak, _ = ours(tables(), WORK / "parts", memory="1GB")
    dgl_seconds, dgl_peak, _ = measured(sys.executable, PEERS, "partition", tables())
    heading("", "seconds", "peak private GB")
    row("dist-gnn, --memory 1GB", f"{seconds:.1f}", f"{peak / 1e9:.2f}")
    row("DGL partition_graph", f"{dgl_seconds:.1f}", f"{dgl_peak / 1e9:.2f}")
    row("ratio", f"{dgl_seconds / seconds:.1f}", f"{dgl_peak / peak:.1f}")


def cut():
    heading("graph", "cut", "METIS", "ratio", "largest part over smallest")
    for source in (datasets() / "facebook", datasets() / "amazon-photo", tables()):
        share = ours(source, WORK / "parts")[2]["edge_cut"]
        metis = float(measured(sys.executable, PEERS, "metis_cut", source)[2])
        sizes = [part["nodes"] for part in json.loads((WORK / "parts/manifest.json").read_text())["parts"]]
        row(
            source.name,
            f"{share:.3f}",
            f"{metis:.3f}",
            f"{share / metis:.2f}",
            f"{max(sizes) / min(sizes):.3f}",
        )


def growth():
    heading("nodes", "seconds", "over the tenth", "peak private GB")
    results = [ours(source, source / "graph") for source in large_tables()]
    for seconds, peak, facts in results:
        row(f"{facts['nodes']:,}", f"{seconds:.0f}", f"{seconds / results[0][0]:.1f}", f"{peak / 1e9:.2f}")


if __name__ == "__main__":
    run_sections(against_dgl, cut, growth)
