"""A query's examples: their entities, times and labels.

Each machine computes them from the stored graph into its scratch folder, and memory-maps them.
The examples are the arrays `nodes`, `times`, `values` (the labels) and `closes` (when each label is known).
A ranking also has `listed`, the nodes of all lists. Examples that are not split by time have `splits`.
"""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.files.arrays import Arrays
from dist_gnn.files.scratch import Scratch, digest
from dist_gnn.loader.examples.queries.query import Query, QueryColumn
from dist_gnn.loader.examples.queries.times import example_times
from dist_gnn.loader.examples.queries.values import EVENTUALLY, RowsAt, pass_where
from dist_gnn.loader.examples.target import QueryLabels, TargetedGraph
from dist_gnn.store.history import revision_rows
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.store.indexes.node_arrays import mapped_arrays, node_times
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.sorted_arrays import NONE
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.schema.definition import NO_TIME

CHUNK_EXAMPLES = 1 << 18  # examples (entities × times) that are in memory at once
_MOST_EXAMPLES = 10**9
_EXAMPLE_BYTES = 33  # for one entry in each of `nodes`, `times`, `closes`, `values` and `splits`
_MOST_CLASSES = 5000


def examples_have_times(stored: StoredGraph, query: Query) -> bool:
    return bool(query.horizon) or stored.manifest.timed_types[query.entity]


def _check_size(stored: TargetedGraph, query: Query, grid: np.ndarray) -> None:
    """Refuses more examples than can be trained on or stored, before any is written."""
    scratch = stored.scratch or Scratch()
    count = stored.manifest.nodes_by_type[query.entity] * len(grid)
    if count <= min(_MOST_EXAMPLES, shutil.disk_usage(scratch.root).free / _EXAMPLE_BYTES):
        return
    entities = np.sort(nodes_by_key(stored, query.entity))
    cells = np.unique(np.random.default_rng(0).integers(len(entities) * len(grid), size=CHUNK_EXAMPLES // 64))
    sample = _examples_at(stored, query, entities[cells // len(grid)], grid[cells % len(grid)])
    count = round(count * np.count_nonzero(~np.isnan(sample["values"])) / len(cells))
    if count > _MOST_EXAMPLES or not scratch.makes_room(count * _EXAMPLE_BYTES):
        raise UserError(
            f"The query would make about {count:,} examples at {len(grid):,} times, which take "
            f"{count * _EXAMPLE_BYTES / 1e9:,.1f} GB of disk. The limit is {_MOST_EXAMPLES:,} examples, and "
            f"{scratch.root} has {shutil.disk_usage(scratch.root).free / 1e9:,.1f} GB free. "
            "Space the times out with train.every, or keep fewer examples with WHERE."
        )


def _classes(stored: TargetedGraph, query: Query) -> pa.Array | None:
    """The sorted distinct values of the predicted column, or None unless it is a category."""
    field = query.target
    if not isinstance(field, QueryColumn) or field.is_numeric:
        return None
    classes = set[str]()
    chunks = stored.scan("nodes", [field.name], type_index=query.entity)
    if field.name != "label":  # a label has no revisions
        chunks = chain(chunks, revision_rows(stored, query.entity, [field.name]))
    for rows in chunks:
        classes.update(rows[field.name].unique().drop_null().to_pylist())
        if len(classes) > _MOST_CLASSES:
            raise UserError(
                f"The predicted column has over {_MOST_CLASSES:,} values. "
                "Predict whether it equals one value instead."
            )
    return pa.array(sorted(classes), pa.string())


def _class_numbers(classes: Sequence[str], column: pa.Array) -> np.ndarray:
    """Each value's place among the classes, or NaN."""
    return (
        pc.index_in(column, pa.array(classes, pa.string())).cast(pa.float64()).to_numpy(zero_copy_only=False)
    )


def _examples_at(stored: TargetedGraph, query: Query, nodes: np.ndarray, times: np.ndarray) -> Arrays:
    """The examples of these sorted entities at their times, if they exist then and pass WHERE."""
    exist = node_times(stored)[nodes] <= times
    nodes, times = nodes[exist], times[exist]
    passes = pass_where(stored, query, nodes, times)
    nodes, times = nodes[passes], times[passes]
    examples = {"nodes": nodes, "times": times, "closes": query.closes(times, stored.manifest.time)}
    if query.ranking:  # a value is the size of a list, and an empty list gets a null label
        sizes, listed = RowsAt(stored, nodes, times).lists(query.ranking)
        return examples | {"values": np.where(sizes, sizes, np.nan), "listed": listed}
    return examples | {"values": RowsAt(stored, nodes, times).value(query.target)}


def _window_examples(stored: TargetedGraph, query: Query, grid: np.ndarray) -> Iterator[Arrays]:
    """The examples of a query that predicts aggregates: each entity at each time of the grid."""
    _check_size(stored, query, grid)
    step = max(1, CHUNK_EXAMPLES // len(grid))
    for rows in stored.scan("nodes", [], type_index=query.entity):
        for start in range(0, len(rows), step):
            entities = rows["node"].to_numpy()[start : start + step]
            yield _examples_at(stored, query, entities.repeat(len(grid)), np.tile(grid, len(entities)))


def _column_examples(stored: TargetedGraph, query: Query, classes: pa.Array | None) -> Iterator[Arrays]:
    """The examples of a query that predicts columns: each entity at its own time.

    If a label is already known by that time, the example would see its own answer. So it gets a null label.
    """
    is_timed = stored.manifest.timed_types[query.entity]
    has_splits = "split" in stored.target_type.roles.names
    for rows in stored.scan("nodes", ["id", "split"], type_index=query.entity):
        nodes = rows["node"].to_numpy()
        final = RowsAt(stored, nodes, np.full(len(nodes), EVENTUALLY))
        times = node_times(stored)[nodes] if is_timed else final.times
        if classes is None:
            values = final.value(query.target)
        else:
            values = final.column(query.fields[0], partial(_class_numbers, classes.to_pylist()))
        closes = times
        for field in query.fields:
            if not (field.known_at and is_timed):
                continue
            known_at = QueryColumn(field.known_at, "time", query.entity)
            closes = np.fmax(closes, final.column(known_at))
            values[RowsAt(stored, nodes, times).column(known_at) <= times] = np.nan
        values[(times == NO_TIME) | ~pass_where(stored, query, nodes, times)] = np.nan
        examples = {"nodes": nodes, "times": times, "closes": closes, "values": values}
        if has_splits:
            examples["splits"] = split_codes(rows["split"])
        elif not is_timed:
            examples["splits"] = hashed_splits(rows["id"].cast(pa.string()), rows["id"])
        yield examples


def example_chunks(arrays: Arrays) -> Iterator[Arrays]:
    """The examples' arrays, in chunks."""
    for start in range(0, len(arrays["nodes"]), CHUNK_EXAMPLES):
        yield {name: values[start : start + CHUNK_EXAMPLES] for name, values in arrays.items()}


def query_examples(stored: TargetedGraph, query: Query, asked: QueryLabels) -> tuple[Arrays, pa.Array | None]:
    """The query's examples that have a label, and the classes.

    If a category is predicted, each label is an index into the classes. Otherwise the classes are None.
    """
    classes = stored.remembered(("classes", query.text), lambda: _classes(stored, query))
    label_type: type = np.float64 if classes is None else np.int32
    if query.is_condition:
        label_type = bool
    grid = np.array(asked.at or example_times(stored, query, asked.every)) if query.horizon else NONE

    def chunks(stored: TargetedGraph) -> Iterator[Arrays]:
        yield {"nodes": NONE}
        if query.horizon:
            candidates = _window_examples(stored, query, grid)
        else:
            candidates = _column_examples(stored, query, classes)
        for chunk in candidates:
            has_label = ~np.isnan(chunk["values"])
            chunk |= {name: values[has_label] for name, values in chunk.items() if name != "listed"}
            yield chunk | {"values": chunk["values"].astype(label_type)}

    examples = mapped_arrays(stored, f"examples-{digest(query, grid.tobytes())}", chunks)
    if not len(examples["nodes"]):
        problem = (
            f"The query has no examples: no {stored.target_type.name} both passes WHERE and has a label."
        )
        if any(field.known_at for field in query.fields):
            problem += " A row whose label is known by its own time is none."
        raise UserError(problem)
    return examples, classes
