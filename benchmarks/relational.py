"""Graphs of several types: a step beside DGL's, and test scores on public tables."""

import json
import os
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml
from accuracy import REFERENCE_SETTINGS
from prediction import post, serving
from step import medians, ours
from workload import PEERS, WORK, column, datasets, heading, measured, row, run_sections, tables

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.store.manifest import numbered
from dist_gnn.store.reader import StoredGraph

WIDTHS = {"item": 64, "shop": 32, "user": 100}
TYPE_OF_ID = np.array(["user"] * 5 + ["item"] * 4 + ["shop"])  # by its last digit
RELATIONS = {
    "follows": ("user", "user"),
    "buys": ("user", "item"),
    "visits": ("user", "shop"),
    "stocks": ("shop", "item"),
}
TEXT_MODEL = os.environ.get("DIST_GNN_TEXT_MODEL", "sentence-transformers/all-MiniLM-L6-v2")


def typed_graph():
    """The benchmark graph with a type for each node. An edge stays if a relation joins its ends' types."""
    graph = WORK / "typed" / "graph"
    if (graph / "manifest.json").exists():
        return graph
    nodes, edges = (pq.read_table(tables() / f"{name}.parquet") for name in ("nodes", "edges"))
    schema = {"nodes": {}, "edges": {}}
    for name, width in WIDTHS.items():
        own = nodes.filter(TYPE_OF_ID[nodes["id"].to_numpy() % 10] == name)
        own = own.set_column(
            own.column_names.index("features"), "features", pc.list_slice(own["features"], 0, width)
        )
        schema["nodes"][name] = {"table": own if name == "user" else own.select(["id", "features"])}
    sources, destinations = (edges[end].to_numpy() for end in ("src", "dst"))
    sources, destinations = np.append(sources, destinations), np.append(destinations, sources)
    for name, (src, dst) in RELATIONS.items():
        fits = (src == TYPE_OF_ID)[sources % 10] & (dst == TYPE_OF_ID)[destinations % 10]
        schema["edges"][name] = {
            "table": {"src": sources[fits], "dst": destinations[fits]},
            "src": src,
            "dst": dst,
        }
    dist_gnn.partition(schema=schema, out=graph)
    return graph


def typed_arrays(graph):
    """The same graph for DGL, in our order of nodes."""
    path = graph.with_suffix(".npz")
    if not path.exists():
        nodes = [column(graph, numbered("nodes", of), "node").to_numpy() for of in range(len(WIDTHS))]
        rows = np.empty(sum(map(len, nodes)), np.int64)
        arrays = {}
        for of, (name, own) in enumerate(zip(WIDTHS, nodes, strict=True)):
            rows[own] = np.arange(len(own))
            arrays[f"x {name}"] = (
                column(graph, numbered("nodes", of), "x_features").flatten().to_numpy().reshape(len(own), -1)
            )
        for of, each in enumerate(StoredGraph(Location(graph)).manifest.edge_types):
            ends = [rows[column(graph, numbered("edges", of), end).to_numpy()] for end in ("src", "dst")]
            arrays[f"edges {list(WIDTHS)[each.src]} r{of} {list(WIDTHS)[each.dst]}"] = np.stack(ends)
        train = np.flatnonzero(column(graph, "nodes_2", "split").to_pandas() == "train")
        np.savez(path, labels=column(graph, "nodes_2", "label").to_numpy(), train=train, **arrays)
    return path


def peer(arrays, fanouts):
    return float(measured(sys.executable, PEERS, "hetero", arrays, *fanouts)[2])


def step():
    graph = typed_graph()
    heading("fanouts, for each relation", "dist-gnn, ms", "DGL, ms", "speed")
    for fanouts in ([15, 10], [15, 10, 5]):
        settings = {"model.layers": len(fanouts), "sampling.fanouts": fanouts}
        seconds = medians(
            {"ours": partial(ours, graph, settings), "DGL": partial(peer, typed_arrays(graph), fanouts)}
        )
        times = (f"{1000 * taken:,.0f}" for taken in seconds.values())
        row("/".join(map(str, fanouts)), *times, f"{seconds['DGL'] / seconds['ours']:.2f}×")


def public_graphs():
    """A set, its inputs, the arguments of `partition`, and the reference's accuracy."""
    pages = {
        "nodes": datasets() / "facebook/pages.parquet",
        "edges": datasets() / "facebook/edges.parquet",
        "label_column": "page_type",
    }
    imdb = {"schema": datasets() / "imdb/graph.yaml"}
    yield "acm", "constants", {"schema": datasets() / "acm/graph.yaml"}, 81.7
    yield "imdb", "hashed", imdb, 62.8
    yield "imdb", "MiniLM", imdb | {"text_model": TEXT_MODEL}, 71.9
    yield "facebook", "nothing", pages | {"exclude": "page_name"}, 30.5
    yield "facebook", "hashed", pages | {"text": "page_name"}, 92.1
    yield "facebook", "MiniLM", pages | {"text": "page_name", "text_model": TEXT_MODEL}, 95.2


def scores_with(config):
    heading("set", "inputs", "accuracy", "reference")
    for name, inputs, arguments, reference in public_graphs():
        graph = WORK / f"{name}-{inputs}"
        if not (graph / "manifest.json").exists():
            dist_gnn.partition(out=graph, **arguments)
        words = [f"graph={graph}", f"output={WORK / 'relational'}", "cluster.workers=0"]
        scores = [
            100 * dist_gnn.train(config, *words, f"seed={seed}", overwrite=True)["test"] for seed in range(3)
        ]
        row(name, inputs, f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}", reference)


def accuracy():
    """In the references' setting."""
    scores_with(REFERENCE_SETTINGS | {"train.epochs": 100, "train.inductive": False})


def example():
    scores_with(Path(__file__).parents[1] / "configs/relational.yaml")


def new_movies():
    """imdb's test movies are left out of the graph, and then sent to a server one by one, as raw rows."""
    schema = yaml.safe_load((datasets() / "imdb/graph.yaml").read_text())
    own = schema["nodes"]["movie"]
    movies = pd.read_csv(datasets() / "imdb/movies.csv")
    known, new = movies[movies.split != "test"], movies[movies.split == "test"]
    own["table"] = known
    dist_gnn.partition(schema=schema, out=WORK / "imdb-known", overwrite=True)
    words = [f"graph={WORK / 'imdb-known'}", f"output={WORK / 'relational'}", "cluster.workers=0"]
    dist_gnn.train(Path(__file__).parents[1] / "configs/relational.yaml", *words, overwrite=True)
    with serving(WORK / "relational") as (_, connect), connect() as connection:
        bodies = (json.dumps({"nodes": [movie]}) for movie in json.loads(new.to_json(orient="records")))
        labels = [json.loads(post(connection, body)[1])["predictions"][0]["label"] for body in bodies]
    links = list(own["links"])
    has_unseen = (new[links].notna() & ~new[links].isin(set(known[links].stack()))).any(axis=1)
    heading("movies", "with an unseen person", "accuracy")
    row(len(new), has_unseen.sum(), f"{100 * (new[own.get('label', 'label')] == labels).mean():.1f}")


if __name__ == "__main__":
    run_sections(step, accuracy, example, new_movies)
