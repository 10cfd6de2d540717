"""What `inspect` learns from reading all of a graph: degrees, splits, classes, times and warnings."""

from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.loader.examples.splits import labelled_nodes, node_examples
from dist_gnn.loader.examples.target import Target, TargetedGraph
from dist_gnn.loader.examples.time_splits import examples_have_times, overlap_warnings, with_time_splits
from dist_gnn.store.manifest import GRAPH_INDEX
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.times import first_and_last, timed_tables
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME, SPLITS, VAL
from dist_gnn.tasks.data_checks import MAX_CLASSES, are_classes, data_warnings, unlearnable_warnings


def describe_times(stored: TargetedGraph) -> tuple[list[dict[str, Any]], list[str]]:
    """The first and last time of each timed table and of its splits, and warnings of leaks."""
    manifest = stored.manifest
    extremes = {}
    for table, kind, type_index in timed_tables(stored):
        chunks = stored.scan(kind, ["time"], type_index=type_index)
        extremes[id(table)] = first_and_last(chunk["time"].to_numpy() for chunk in chunks)
    rows = []
    warnings = []

    def add(name: str, split: str, first: float, last: float) -> None:
        if last > NO_TIME:
            texts = {"first": time_text(first, manifest.time), "last": time_text(last, manifest.time)}
            rows.append({"table": name, "split": split} | texts)

    targets = [("nodes", Target(node_type=node_type)) for node_type in range(len(manifest.node_types))]
    targets += [("links", Target(relation=relation)) for relation in range(len(manifest.relations))]
    for (unit, target), table in zip(targets, manifest.tables, strict=True):
        add(table.name, "all", *extremes.get(id(table), (NO_TIME, NO_TIME)))
        targeted = TargetedGraph(stored, target)
        roles = table.roles.names
        is_predicted = "label" in roles or "split" in roles or (unit == "links" and "time" in roles)
        if is_predicted and examples_have_times(targeted, unit):
            if unit == "links" and "label" in roles:
                unit = "edges"
            splits, leaks = overlap_warnings(with_time_splits(targeted, unit), unit == "nodes", table.name)
            warnings += leaks
            for split, (first, last) in splits.items():
                add(table.name, split, first, last)
    return rows, warnings


def node_labels(stored: TargetedGraph) -> tuple[np.ndarray, list[Any] | None]:
    """Each node's label, or NaN, and the classes.

    For classification, a label is an index into the classes. For regression, the classes are None.
    """
    values = np.full(stored.manifest.size, np.nan)
    chunks = [(rows["node"].to_numpy(), labels) for rows, labels, _ in labelled_nodes(stored, [])]
    if not chunks or pa.types.is_list(chunks[0][1].type):
        return values, None
    nodes = np.concatenate([nodes for nodes, _ in chunks])
    labels = pa.concat_arrays([labels for _, labels in chunks])
    if not are_classes(labels):
        values[nodes] = labels.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return values, None
    encoded = labels.dictionary_encode()
    values[nodes] = encoded.indices.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values, encoded.dictionary.to_pylist()


def with_labelled_target(stored: StoredGraph) -> TargetedGraph:
    """The graph, with the first node type that has labels as its target."""
    have_labels = ["label" in table.roles.names for table in stored.manifest.node_types]
    return with_time_splits(TargetedGraph(stored, Target(int(np.argmax(have_labels)))), "nodes")


def _split_sizes(splits: np.ndarray) -> dict[str, int]:
    return {name: int((splits == code).sum()) for code, name in enumerate(SPLITS)}


def _edge_facts(stored: TargetedGraph, labels: np.ndarray, splits: np.ndarray) -> dict[str, Any]:
    """Degrees, isolated nodes, the share of edges between equal labels, and edges that training can see."""
    degrees = np.zeros(len(labels), np.int64)
    has_edge = np.zeros(len(labels), bool)
    alike = compared = visible = 0
    for edge_type in range(len(stored.manifest.edge_types)):
        for rows in stored.scan("edges", ["src"], type_index=edge_type):
            sources = rows["src"].to_numpy()
            destinations = rows["dst"].to_numpy()
            np.add.at(degrees, destinations, 1)
            has_edge[sources] = has_edge[destinations] = True
            difference = labels[sources] - labels[destinations]
            alike += int((difference == 0).sum())
            compared += int(np.isfinite(difference).sum())
            visible += int(((splits[sources] < VAL) & (splits[destinations] < VAL)).sum())
    are_alive = stored.are_alive()
    degrees = degrees[are_alive]
    return {
        "degrees": {
            "mean": float(degrees.mean()),
            "median": int(np.median(degrees)),
            "max": int(degrees.max()),
        },
        "isolated_nodes": int((~has_edge[are_alive]).sum()),
        "homophily": alike / compared if compared else None,
        "inductive_edges": visible,
    }


def _per_class(labels: np.ndarray, classes: list[Any], splits: np.ndarray) -> list[dict[str, Any]]:
    """A row for each class, in sorted order, with its number of nodes in each split."""
    counts = {
        name: np.bincount(labels[(splits == code) & ~np.isnan(labels)].astype(int), minlength=len(classes))
        for code, name in enumerate(SPLITS)
    }
    return [
        {"class": classes[number]} | {name: int(counts[name][number]) for name in SPLITS}
        for number in sorted(range(len(classes)), key=classes.__getitem__)
    ]


def survey(stored: TargetedGraph) -> dict[str, Any]:
    """Reads all nodes and edges, and returns the figures and the `warnings` that `inspect` prints."""
    labels, classes = node_labels(stored)
    splits = np.full(len(labels), NO_SPLIT, np.int8)
    for rows, _, row_splits, _ in node_examples(stored, []):
        splits[rows["node"].to_numpy()] = row_splits
    facts = _edge_facts(stored, labels, splits)
    facts["splits"] = _split_sizes(splits)
    visible = facts["inductive_edges"]
    if not classes:
        facts["homophily"] = None
    if GRAPH_INDEX in stored.manifest.base.files:
        codes = split_codes(stored.graphs()["split"])
        facts["graphs"] = {"all": len(codes)} | _split_sizes(codes)
    warnings = data_warnings(stored, [range(stored.manifest.size)])
    if len(stored.manifest.node_types) > 1 and "label" in stored.target_type.roles.names:
        facts["labelled_type"] = stored.target_type.name
    if classes and len(classes) <= MAX_CLASSES:
        facts["per_class"] = _per_class(labels, classes, splits)
        warnings += unlearnable_warnings(sorted(classes), [row["train"] for row in facts["per_class"]])
    if stored.manifest.time:
        del facts["inductive_edges"]
        facts["times"], leaks = describe_times(stored)
        warnings += leaks
    elif visible < 0.1 * stored.manifest.edges:
        warnings.append(
            f"Hiding all held-out nodes leaves only {visible:,} of {stored.manifest.edges:,} edges. "
            "By default, training then hides and scores only some of them: see train.inductive."
        )
    return facts | {"warnings": warnings}
