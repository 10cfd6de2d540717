"""Reading nodes' revisions, and the `known_at` columns that say when late values become known.

`nodes` holds each node's first row. `history` holds its revisions, as whole rows. An update to a column in
`nodes` is a correction: it also applies to all revisions that were stored before that update.
`as_of.py` decides which of these values count at a given time.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import digest
from dist_gnn.store.as_of import are_known
from dist_gnn.store.changes import changed_rows, changed_values, flag_of, removed_nodes
from dist_gnn.store.indexes.node_arrays import by_node
from dist_gnn.store.links import link_changes
from dist_gnn.store.manifest import change_file, part_file
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import among, last_of_each
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.schema.definition import NO_TIME, Feature, Roles


def _base_parts(stored: StoredGraph, node_type: int) -> list[int]:
    """The parts in which `partition` stored revisions of this type."""
    parts = range(len(stored.manifest.parts))
    return [part for part in parts if part_file(part, "history", node_type) in stored.manifest.base.files]


def has_revisions(stored: StoredGraph, node_type: int) -> bool:
    return bool(_base_parts(stored, node_type)) or any(
        change_file("history", node_type) in update.files for update in stored.manifest.layers
    )


def _corrected(
    stored: StoredGraph, node_type: int, rows: pa.RecordBatch, stored_in: np.ndarray | int
) -> pa.RecordBatch:
    """These revisions with later corrections applied, and without the removed nodes.

    `stored_in` has the version of the graph that stored each revision.
    """
    if not stored.manifest.is_updated:
        return rows
    nodes = rows["node"].to_numpy()
    for place, name in enumerate(rows.schema.names[2:], 2):
        corrected, values = changed_values(stored, node_type, name)
        if not len(corrected):
            continue
        changes = stored.remembered(
            ("corrections", node_type, name),
            partial(changed_rows, stored, "nodes", node_type, ["node", "version", flag_of(name)]),
        )
        changes = changes.filter(changes[flag_of(name)])
        corrected_in = changes["version"].to_numpy()[last_of_each(changes["node"].to_numpy())]
        is_corrected, places = among(nodes, corrected)
        is_corrected &= corrected_in[places] > stored_in
        chosen = np.where(is_corrected, len(rows) + places, np.arange(len(rows)))
        rows = rows.set_column(place, name, pa.concat_arrays([rows[name], values]).take(chosen))
    return rows.filter(~among(nodes, removed_nodes(stored))[0])


def revisions_from_updates(stored: StoredGraph, node_type: int, columns: Sequence[str]) -> pa.RecordBatch:
    """The revisions that updates wrote, with the columns of `revision_rows`."""
    rows = changed_rows(stored, "history", node_type, ["node", "known_from", *columns, "version"])
    return _corrected(stored, node_type, rows.drop_columns("version"), rows["version"].to_numpy())


def revision_rows(
    stored: StoredGraph, node_type: int, columns: Sequence[str], near: np.ndarray | None = None
) -> Iterator[pa.RecordBatch]:
    """One type's revisions, with `node`, `known_from` and `columns`. A node's come in time order."""
    for part in _base_parts(stored, node_type):
        names = ["node", "known_from", *columns]
        for rows in stored.base_rows("history", names, node_type, part, stored.manifest.parts[part], near):
            yield _corrected(stored, node_type, rows, stored.manifest.base.number)
    if has_revisions(stored, node_type):
        yield revisions_from_updates(stored, node_type, columns)


def latest_rows(stored: StoredGraph, node_type: int, nodes: np.ndarray) -> pa.RecordBatch:
    """The latest revision of each of these sorted nodes.

    A node without revisions gives its first row, with NO_TIME as its `known_from`.
    """
    schema = stored.schema("history", node_type)
    columns = schema.names[2:]
    first = (
        rows.add_column(1, "known_from", pa.array(np.full(len(rows), NO_TIME)))
        for rows in stored.scan("nodes", columns, type_index=node_type, near=nodes)
    )
    chunks = chain(first, revision_rows(stored, node_type, columns, nodes))
    wanted = (rows.filter(among(rows["node"].to_numpy(), nodes)[0]).cast(schema) for rows in chunks)
    rows = pa.concat_batches([pa.RecordBatch.from_pylist([], schema), *wanted])
    return rows.take(last_of_each(rows["node"].to_numpy()))


def as_known(rows: pa.RecordBatch, features: Sequence[Feature], until: float) -> pa.RecordBatch:
    """The rows, with nulls for the values that are known only after `until`.

    The rows must have the features' `known_at` columns.
    """
    for feature in features:
        if not feature.known_at:
            continue
        name = feature.stored_name
        is_known = are_known(known_at_times(rows[feature.known_at]), until)
        with_null = pa.concat_arrays([rows[name], null_column(feature, 1).cast(rows[name].type)])
        values = with_null.take(np.where(is_known, np.arange(len(rows)), len(rows)))
        rows = rows.set_column(rows.schema.get_field_index(name), name, values)
    return rows


def first_known_at_times(stored: StoredGraph, node_type: int, column: str) -> np.ndarray:
    """The time in a `known_at` column of each node's first row. `column` is the stored name."""
    return by_node(
        stored, column, [node_type], known_at_times, np.float64(np.inf), f"known-{digest(node_type, column)}"
    )


def times_in(rows: pa.RecordBatch, roles: Roles) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The nodes and times at which these rows' values become known."""
    for name in ["known_from", *(column.stored_name for column in roles.known_at_columns)]:
        if name in rows.schema.names:
            times = known_at_times(rows[name])
            yield rows["node"].to_numpy()[times < np.inf], times[times < np.inf]


def revision_times(stored: StoredGraph) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """All nodes and times at which a revision or a late value becomes known, or a link changes."""
    yield from link_changes(stored)
    for node_type, definition in enumerate(stored.manifest.node_types):
        columns = [column.stored_name for column in definition.roles.known_at_columns]
        chunks = revision_rows(stored, node_type, columns)
        if columns:
            chunks = chain(stored.scan("nodes", columns, type_index=node_type), chunks)
        for rows in chunks:
            yield from times_in(rows, definition.roles)
