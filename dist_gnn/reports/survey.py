"""What a pass over a graph's nodes and edges shows, and what in it will hurt training."""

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
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME, SPLITS, TRAIN, VAL
from dist_gnn.tasks.data_checks import are_classes, data_warnings, unlearnable_warnings
from dist_gnn.tasks.objectives.classes import MAX_CLASSES


def describe_times(stored: TargetedGraph) -> tuple[list[dict[str, Any]], list[str]]:
    """The first and last time of each timed table and of its splits, and warnings of leaks."""
    manifest = stored.manifest
    spans = {
        id(own): first_and_last(
            rows["time"].to_numpy() for rows in stored.scan(table, ["time"], type_index=of)
        )
        for own, table, of in timed_tables(stored)
    }
    rows = []
    warnings = []

    def add(name: str, split: str, first: float, last: float) -> None:
        if last > NO_TIME:
            span = {"first": time_text(first, manifest.time), "last": time_text(last, manifest.time)}
            rows.append({"table": name, "split": split} | span)

    targets = [("nodes", Target(node_type=of)) for of in range(len(manifest.node_types))]
    targets += [("links", Target(relation=of)) for of in range(len(manifest.relations))]
    for (unit, target), own in zip(targets, manifest.tables, strict=True):
        add(own.name, "all", *spans.get(id(own), (NO_TIME, NO_TIME)))
        targeted = TargetedGraph(stored, target)
        is_predicted = own.roles.names.keys() & {"label", "split"} or (
            unit == "links" and "time" in own.roles.names
        )
        if is_predicted and examples_have_times(targeted, unit):
            unit = "edges" if unit == "links" and "label" in own.roles.names else unit
            splits, found = overlap_warnings(with_time_splits(targeted, unit), unit == "nodes", own.name)
            warnings += found
            for split, (first, last) in splits.items():
                add(own.name, split, first, last)
    return rows, warnings


def node_labels(stored: TargetedGraph) -> tuple[np.ndarray, list[Any] | None]:
    """Each node's label, or NaN, and the classes.

    For classification, a label is an index into the classes. For regression, the classes are None.
    """
    values = np.full(stored.manifest.size, np.nan)
    found = [(rows["node"].to_numpy(), labels) for rows, labels, _ in labelled_nodes(stored, [])]
    if not found or pa.types.is_list(found[0][1].type):
        return values, None
    nodes = np.concatenate([own for own, _ in found])
    labels = pa.concat_arrays([own for _, own in found])
    if not are_classes(labels):
        values[nodes] = labels.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return values, None
    encoded = labels.dictionary_encode()
    values[nodes] = encoded.indices.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values, encoded.dictionary.to_pylist()


def with_labelled_target(stored: StoredGraph) -> TargetedGraph:
    """The graph, with the first node type that has labels as its target."""
    have_labels = ["label" in each.roles.names for each in stored.manifest.node_types]
    return with_time_splits(TargetedGraph(stored, Target(int(np.argmax(have_labels)))), "nodes")


def survey(stored: TargetedGraph) -> dict[str, Any]:
    labels, classes = node_labels(stored)
    splits = np.full(len(labels), NO_SPLIT, np.int8)
    for rows, _, own, _ in node_examples(stored, []):
        splits[rows["node"].to_numpy()] = own
    degrees = np.zeros(len(labels), np.int64)
    touched = np.zeros(len(labels), bool)
    alike = compared = visible = 0
    edge_types = range(len(stored.manifest.edge_types))
    for rows in (rows for of in edge_types for rows in stored.scan("edges", ["src"], type_index=of)):
        sources = rows["src"].to_numpy()
        destinations = rows["dst"].to_numpy()
        np.add.at(degrees, destinations, 1)
        touched[sources] = touched[destinations] = True
        difference = labels[sources] - labels[destinations]
        alike += int((difference == 0).sum())
        compared += int(np.isfinite(difference).sum())
        visible += int(((splits[sources] < VAL) & (splits[destinations] < VAL)).sum())
    degrees, touched = (values[stored.are_alive()] for values in (degrees, touched))
    facts: dict[str, Any] = {
        "degrees": {
            "mean": float(degrees.mean()),
            "median": int(np.median(degrees)),
            "max": int(degrees.max()),
        },
        "isolated_nodes": int((~touched).sum()),
        "homophily": alike / compared if classes and compared else None,
        "inductive_edges": visible,
        "splits": {name: int((splits == code).sum()) for code, name in enumerate(SPLITS)},
    }
    if GRAPH_INDEX in stored.manifest.base.files:
        codes = split_codes(stored.graphs()["split"])
        facts["graphs"] = {"all": len(codes)} | {
            name: int((codes == code).sum()) for code, name in enumerate(SPLITS)
        }
    warnings = data_warnings(stored, [range(stored.manifest.size)])
    if len(stored.manifest.node_types) > 1 and "label" in stored.target_type.roles.names:
        facts["labelled_type"] = stored.target_type.name
    if classes and len(classes) <= MAX_CLASSES:
        counts = [
            np.bincount(labels[(splits == code) & ~np.isnan(labels)].astype(int), minlength=len(classes))
            for code in range(len(SPLITS))
        ]
        order = sorted(range(len(classes)), key=classes.__getitem__)
        facts["per_class"] = [
            {"class": classes[c]} | {name: int(counts[s][c]) for s, name in enumerate(SPLITS)} for c in order
        ]
        warnings += unlearnable_warnings([classes[c] for c in order], counts[TRAIN][order].tolist())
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
