"""What `inspect` says of a graph's times, and the leaks that it suspects."""

from typing import Any

from dist_gnn.columns import NO_TIME, Roles
from dist_gnn.errors import listed
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.target import Target
from dist_gnn.store.times import time_spans
from dist_gnn.tables.times import time_text
from dist_gnn.tasks.time_splits import examples_have_times, overlap_warnings, with_time_splits


def _has_dates(roles: Roles) -> bool:
    return any(feature.kind == "date" for feature in roles.features)


def _untimed_events(manifest: Manifest) -> list[str]:
    """Types whose rows refer to a timed row, or to several things, or have a date and refer to one."""
    is_timed = dict(zip(manifest.type_names, manifest.timed_types, strict=True))
    found = []
    for own in manifest.node_types:
        links = [each.dst for each in manifest.relations if each.is_link and each.src == own.name]
        is_event = len(links) > 1 or any(map(is_timed.get, links)) or (links and _has_dates(own.roles))
        found += [own.name] if is_event and not is_timed[own.name] else []
    untimed = [each for each in manifest.relations if "time" not in each.roles.names]
    return found + [each.name for each in untimed if _has_dates(each.roles)]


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
    if events := _untimed_events(manifest):
        warnings.append(
            f"The rows of {listed(events)} look like events, but have no time. So every example sees all of "
            "them, later ones too. Give them a `time` in the schema; it may name a link."
        )
    return rows, warnings
