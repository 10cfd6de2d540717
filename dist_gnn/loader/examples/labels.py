"""Reading the config's `target` and `labels`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed, suggestion
from dist_gnn.loader.examples.interactions import destination_type
from dist_gnn.loader.examples.target import GivenLabels, Target, TargetedGraph
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.updates.delta import row_reader
from dist_gnn.store.updates.delta_nodes import NodeIds
from dist_gnn.tables.cells.labels import LabelReader, labels_like
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import is_text, twin_warnings
from dist_gnn.tables.rows import LabelText, Rows
from dist_gnn.tables.schema.definition import NO_TIME, Feature, NodeType, Relation, plain
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

_WEIGHT = Feature("weight", "number", halved=True)


def _chosen(name: str | None, choices: Sequence[NodeType | Relation], what: str, by_labels: bool) -> int:
    names = [choice.name for choice in choices]
    if name in names:
        return names.index(name)
    if name is not None:
        raise UserError(
            f"target is {name!r}, but this task needs one of the graph's {what}. {suggestion(name, names)}"
        )
    labelled = [place for place, choice in enumerate(choices) if by_labels and "label" in choice.roles.names]
    if len(choices) > 1 and len(labelled) != 1:
        raise UserError(
            f"The graph has several {what}: {listed(names, 20)}. Say which to predict with target=NAME."
        )
    return labelled[0] if labelled else 0


def type_target(name: str | None, graph: Manifest) -> Target:
    """The node type of this name, or else the only one, or the only one with labels."""
    return Target(node_type=_chosen(name, graph.node_types, "types", by_labels=True))


def relation_target(name: str | None, graph: Manifest, by_labels: bool) -> Target:
    """The relation of this name, or else the only one, or with `by_labels` the only one with labels."""
    relation = _chosen(name, graph.relations, "relations", by_labels)
    return Target(graph.type_names.index(graph.relations[relation].src), relation)


def _destination_lists(text: pa.Array, stored: TargetedGraph, ids: NodeIds, table: Table) -> pa.Array:
    """Turns lists of ids into lists of nodes. An empty list becomes a null label."""
    lists = labels_like(text, pa.list_(pa.string()))
    node_type = destination_type(stored)
    nodes = ids.find(node_type, lists.flatten())
    if len(unknown := lists.flatten().filter(nodes < 0).unique()):
        raise UserError(
            f"{table.name} lists ids that no {stored.manifest.type_names[node_type]} has: "
            f"{listed(unknown[:6].to_pylist())}. Remove those ids, or check `target`."
        )
    sizes = lists.value_lengths().fill_null(0).to_numpy()
    return pa.LargeListArray.from_arrays(np.append(0, sizes.cumsum()), nodes, mask=pa.array(sizes == 0))


def _with_weight_column(node_type: NodeType) -> NodeType:
    """The type with `weight` as its only feature, or with none if its ids or labels have that name."""
    roles = node_type.roles
    is_taken = _WEIGHT.name in (plain(roles.names.get(role, "")) for role in ("id", "label"))
    unused = (*roles.unused, *(feature.name for feature in roles.features))
    roles = replace(roles, features=() if is_taken else (_WEIGHT,), unused=unused)
    return node_type.model_copy(update={"roles": roles})


def _check_weights(given: Rows, node_type: NodeType) -> None:
    """Refuses empty and negative weights, and warns of columns that may be meant otherwise."""
    read = [feature.name for feature in given.roles.features]
    used = [*read, *given.roles.names.values()]
    if unread := [name for name in given.table.columns if "weight" in name.lower() and name not in used]:
        log.warning(
            "%s: %s is not read. Only a column called 'weight' weighs examples, and not in a ranking.",
            given.name,
            listed(unread),
        )
    if not read:
        return
    weights = given.columns[_WEIGHT.stored_name].to_numpy(zero_copy_only=False)
    if len(wrong := np.flatnonzero(~(weights >= 0))):
        value = "has no number" if np.isnan(weights[wrong[0]]) else f"holds {weights[wrong[0]]:g}"
        raise UserError(
            f"{given.describe(int(wrong[0]))}: column {read[0]!r} {value}. "
            "An example's weight is a number that is 0 or more: mend that row, or drop the column."
        )
    if any(plain(feature.name) == _WEIGHT.name for feature in node_type.roles.features):
        log.warning(
            "%s: column %r weighs each example's loss. If it only repeats the feature of that name, drop it.",
            given.name,
            read[0],
        )


def read_labels(
    path: str, stored: TargetedGraph, are_lists: bool = False, with_weights: bool = True
) -> GivenLabels:
    """Reads the `labels` table. Without a `split` column, ids are split by hash, as in `partition`.

    A `weight` column is read only `with_weights`, and never beside lists of destinations.
    """
    target_type = stored.target_type
    readers = []

    def label_text(table: Table, name: str) -> LabelText:
        readers.append(
            LabelReader(
                table, name, target_type.roles.decimal if "number" in target_type.roles.flagged else None
            )
        )
        return readers[0].read

    given = row_reader(stored).examples(
        _with_weight_column(target_type),
        path,
        "label",
        with_features=with_weights and not are_lists,
        labels=label_text,
    )
    table = given.table
    if not readers:
        table.require("label")
    if with_weights or are_lists:
        _check_weights(given, target_type)
    if not len(given):
        raise UserError(f"The labels in {table.name} have no rows. Add some.")
    ids = NodeIds(stored, drops_unknown=False, is_request=True)
    keys = given.columns["id"]
    nodes = ids.find(stored.target.node_type, keys)
    columns: dict[str, Any] = given.columns | {"node": nodes, "id": ids.text(stored.target.node_type, keys)}
    has_times, has_splits = "time" in columns, "split" in columns
    if has_times:  # an empty time means the node's own time
        node_own_times = np.where(nodes < 0, NO_TIME, node_times(stored)[nodes])
        columns["time"] = np.where(columns["time"].to_numpy() > NO_TIME, columns["time"], node_own_times)
        is_early = columns["time"] < node_own_times
        came = time_text(node_own_times[is_early.argmax()], stored.manifest.time)
        given.refuse("time", is_early, f"is before that node exists, at {came}. Drop the row.")
    sort_keys = ["node", "time"] if has_times else ["node"]
    rows = pa.record_batch(columns).sort_by([(name, "ascending") for name in sort_keys])
    if len(unknown := rows["id"].filter(rows["node"].to_numpy() < 0)):
        examples = listed(unknown[:6].to_pylist())
        problem = f"{table.name} labels {len(unknown):,} ids that no {target_type.name} has: {examples}."
        if stored.manifest.latest.number == 1 or len(unknown) == len(rows):
            raise UserError(f"{problem} Remove those rows, or check `target`.")
        log.warning("%s An update may have removed them, so they are skipped.", problem)
        rows = rows[len(unknown) :]
    nodes = rows["node"].to_numpy()
    times = rows["time"].to_numpy() if has_times else None
    is_repeat = (np.diff(nodes) == 0) & (times is None or times[1:] == times[:-1])
    if len(repeats := rows["id"][1:].filter(is_repeat).unique()):
        raise UserError(
            f"{table.name} has duplicate ids: {listed(repeats[:6].to_pylist())}. "
            f"Keep one row per node{' and time' if has_times else ''}."
        )
    if are_lists:
        labels = _destination_lists(rows["label"], stored, ids, table)
    else:
        labels = labels_like(rows["label"], readers[0].finish())
    if is_text(labels):
        for warning in twin_warnings(labels.unique().drop_null()[:1000].to_pylist(), table.name):
            log.warning("%s", warning)
    splits = rows["split"].to_numpy() if has_splits else hashed_splits(rows["id"], labels)
    return GivenLabels(
        nodes.astype(np.int32),
        labels,
        splits,
        has_splits,
        times,
        has_unread_times=bool(table.find("time")) and not has_times,
        weights=rows[_WEIGHT.stored_name].to_numpy() if _WEIGHT.stored_name in columns else None,
    )
