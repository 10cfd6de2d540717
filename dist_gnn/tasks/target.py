"""Reading the config's `target` and `labels`."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed, suggestion
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.manifest import Manifest, NodeType, Relation
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.target import GivenLabels, Target
from dist_gnn.store.times import node_times
from dist_gnn.tables.labels import LabelReader, labels_like
from dist_gnn.tables.masks import hashed_splits, read_splits
from dist_gnn.tables.named import open_table, time_reader
from dist_gnn.tables.schema import NO_TIME, Roles
from dist_gnn.tables.source import Chunk
from dist_gnn.tables.spelling import refuse
from dist_gnn.tables.times import time_text
from dist_gnn.tables.values import as_keys, keys_like

log = logging.getLogger("dist_gnn")


def _chosen(name: str | None, choices: Sequence[NodeType | Relation], what: str, by_labels: bool) -> int:
    names = [each.name for each in choices]
    if name in names:
        return names.index(name)
    if name is not None:
        raise UserError(
            f"target is {name!r}, but this task needs one of the graph's {what}. {suggestion(name, names)}"
        )
    labelled = [place for place, each in enumerate(choices) if by_labels and "label" in each.roles.names]
    if len(choices) > 1 and len(labelled) != 1:
        raise UserError(
            f"The graph has several {what}: {listed(names, 20)}. Say which to predict with target=NAME."
        )
    return labelled[0] if labelled else 0


def type_target(name: str | None, graph: Manifest) -> Target:
    return Target(node_type=_chosen(name, graph.node_types, "types", by_labels=True))


def relation_target(name: str | None, graph: Manifest, by_labels: bool) -> Target:
    relation = _chosen(name, graph.relations, "relations", by_labels)
    return Target(graph.type_names.index(graph.relations[relation].src), relation)


def _not_too_early(
    chunk: Chunk, name: str, times: np.ndarray, nodes: np.ndarray, stored: StoredGraph
) -> np.ndarray:
    own = np.where(nodes < 0, NO_TIME, node_times(stored)[nodes])
    times = np.where(times > NO_TIME, times, own)
    with chunk.column(name):
        refuse(
            times < own,
            lambda row: (
                f"is before that node exists, at {time_text(own[row], stored.manifest.time)}. Drop the row."
            ),
        )
    return times


def read_labels(path: str, stored: StoredGraph) -> GivenLabels:
    """Without a `split` column, the ids' hashes split them, as they would in `partition`."""
    of_type = stored.target_type
    table = open_table(path, "label", ["id"], Roles(of_type.roles.names))
    label = (
        table.find("label") or table.find(of_type.roles.names.get("label", "label")) or table.require("label")
    )
    split = table.find("split")
    index = KeyIndex(stored, stored.scratch or Scratch(), stored.target.node_type)
    reader = LabelReader(table, label, None)
    time, times_of = time_reader(table, replace(of_type.roles, names={}), stored.manifest.time)
    pieces = []
    for chunk in table.chunks([label, *time, *filter(None, [split])]):
        with chunk.column(table.identity[0]) as column:
            keys = as_keys(column)
        typed = keys_like(keys, index.type)
        columns = {
            "node": index.find(typed),
            "id": pc.coalesce(typed.cast(pa.string()), keys.cast(pa.string())),
        }
        if time:  # a gap stands for the node's own
            columns["time"] = _not_too_early(chunk, time[0], times_of(chunk), columns["node"], stored)
        with chunk.column(label) as column:
            columns["label"] = reader.read(column)
        pieces.append(pa.record_batch(columns | ({"split": read_splits(chunk, split)} if split else {})))
    if not pieces:
        raise UserError(f"The labels in {table.name} have no rows. Add some.")
    rows = pa.concat_batches(pieces).sort_by(
        [(name, "ascending") for name in ["node", *["time"] * len(time)]]
    )
    if len(unknown := rows["id"].filter(rows["node"].to_numpy() < 0)):
        examples = listed(unknown[:6].to_pylist())
        found = f"{table.name} labels {len(unknown):,} ids that no {of_type.name} has: {examples}."
        if stored.manifest.latest.number == 1 or len(unknown) == len(rows):
            raise UserError(f"{found} Remove those rows, or check `target`.")
        log.warning("%s An update may have removed them, so they are skipped.", found)
        rows = rows[len(unknown) :]
    nodes = rows["node"].to_numpy()
    times = rows["time"].to_numpy() if time else None
    is_repeat = (np.diff(nodes) == 0) & (times is None or times[1:] == times[:-1])
    if len(repeats := rows["id"][1:].filter(is_repeat).unique()):
        raise UserError(
            f"{table.name} has duplicate ids: {listed(repeats[:6].to_pylist())}. "
            f"Keep one row per node{' and time' * len(time)}."
        )
    labels = labels_like(rows["label"], reader.finish())
    splits = rows["split"].to_numpy() if split else hashed_splits(rows["id"], labels)
    return GivenLabels(
        nodes.astype(np.int32), labels, splits, bool(split), times, bool(table.find("time")) and not time
    )
