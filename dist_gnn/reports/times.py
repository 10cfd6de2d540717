"""What `inspect` says of a graph's times, and the leaks that it suspects."""

from typing import Any

from dist_gnn.columns import NO_TIME
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.target import Target
from dist_gnn.store.times import time_spans
from dist_gnn.tables.times import time_text
from dist_gnn.tasks.time_splits import examples_have_times, overlap_warnings, with_time_splits


def describe_times(stored: StoredGraph) -> tuple[list[dict[str, Any]], list[str]]:
    """The span of each table with times and of its splits; and warnings."""
    manifest = stored.manifest
    spans = time_spans(stored)
    rows = []
    warnings = []

    def add(name: str, split: str, first: float, last: float) -> None:
        if last > NO_TIME:
            span = {"first": time_text(first, manifest.time), "last": time_text(last, manifest.time)}
            rows.append({"table": name, "split": split} | span)

    targets = [("nodes", Target(node_type=of)) for of in range(len(manifest.node_types))]
    targets += [("links", Target(relation=of)) for of in range(len(manifest.relations))]
    all_spans = [*spans["types"], *spans["relations"]]
    for (unit, target), own, span in zip(targets, manifest.tables, all_spans, strict=True):
        add(own.name, "all", *span)
        targeted = stored.targeting(target)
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
