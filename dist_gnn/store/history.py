"""A node's later versions, and the guards that say when its late values become known.

`nodes` holds each node's first version. `history` holds the later ones as whole rows. A change to a column in
`nodes` is a correction: it holds for all versions that were stored before it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import digest
from dist_gnn.store.changes import changed_rows, changed_values, flag_of, removed_nodes
from dist_gnn.store.indexes.node_arrays import by_node
from dist_gnn.store.manifest import change_file, part_file
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import among, last_of_each
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.schema.definition import NO_TIME, Feature, Roles


def _base_parts(stored: StoredGraph, of: int) -> list[int]:
    parts = range(len(stored.manifest.parts))
    return [part for part in parts if part_file(part, "history", of) in stored.manifest.base.files]


def has_versions(stored: StoredGraph, of: int) -> bool:
    return bool(_base_parts(stored, of)) or any(
        change_file("history", of) in each.files for each in stored.manifest.layers
    )


def _corrected(
    stored: StoredGraph, of: int, rows: pa.RecordBatch, versions: np.ndarray | int
) -> pa.RecordBatch:
    """`versions` says which version of the graph stored each row."""
    nodes = rows["node"].to_numpy()
    for place, name in list(enumerate(rows.schema.names))[2:] if stored.manifest.is_updated else ():
        changes = stored.remembered(
            ("corrections", of, name),
            partial(changed_rows, stored, "nodes", of, ["node", "version", flag_of(name)]),
        )
        changes = changes.filter(changes[flag_of(name)])
        corrected, values = changed_values(stored, of, name)
        is_corrected, places = among(nodes, corrected)
        made = changes["version"].to_numpy()[last_of_each(changes["node"].to_numpy())]
        is_corrected &= made[places] > versions if len(made) else False
        chosen = np.where(is_corrected, len(rows) + places, np.arange(len(rows)))
        rows = rows.set_column(place, name, pa.concat_arrays([rows[name], values]).take(chosen))
    return rows.filter(~among(nodes, removed_nodes(stored))[0])


def updated_rows(stored: StoredGraph, of: int, columns: Sequence[str]) -> pa.RecordBatch:
    """The `later_rows` that updates wrote."""
    rows = changed_rows(stored, "history", of, ["node", "known_from", *columns, "version"])
    return _corrected(stored, of, rows.drop_columns("version"), rows["version"].to_numpy())


def later_rows(
    stored: StoredGraph, of: int, columns: Sequence[str], near: np.ndarray | None = None
) -> Iterator[pa.RecordBatch]:
    """One type's later versions: `node`, `known_from` and these columns. A node's are in time order."""
    for part in _base_parts(stored, of):
        names = ["node", "known_from", *columns]
        for rows in stored.base_rows("history", names, of, part, stored.manifest.parts[part], near):
            yield _corrected(stored, of, rows, stored.manifest.base.number)
    if has_versions(stored, of):
        yield updated_rows(stored, of, columns)


def latest_rows(stored: StoredGraph, of: int, nodes: np.ndarray) -> pa.RecordBatch:
    """The last version of each of these sorted nodes. A first version is known from NO_TIME."""
    schema = stored.schema("history", of)
    columns = schema.names[2:]
    first = (
        rows.add_column(1, "known_from", pa.array(np.full(len(rows), NO_TIME)))
        for rows in stored.scan("nodes", columns, type_index=of, near=nodes)
    )
    batches = chain(first, later_rows(stored, of, columns, nodes)) if len(nodes) else ()
    wanted = (rows.filter(among(rows["node"].to_numpy(), nodes)[0]).cast(schema) for rows in batches)
    rows = pa.concat_batches([pa.RecordBatch.from_pylist([], schema), *wanted])
    return rows.take(last_of_each(rows["node"].to_numpy()))


def as_known(rows: pa.RecordBatch, features: Sequence[Feature], until: float) -> pa.RecordBatch:
    """The rows, with gaps for the values that are known only after `until`. They need their guards."""
    for feature in (each for each in features if each.known_at):
        name = feature.stored_name
        chosen = np.where(known_at_times(rows[feature.known_at]) <= until, np.arange(len(rows)), len(rows))
        values = pa.concat_arrays([rows[name], null_column(feature, 1).cast(rows[name].type)]).take(chosen)
        rows = rows.set_column(rows.schema.get_field_index(name), name, values)
    return rows


def first_known_at_times(stored: StoredGraph, of: int, guard: str) -> np.ndarray:
    """A guard's time in each node's first version. `guard` is its stored name."""
    return by_node(stored, guard, [of], known_at_times, np.float64(np.inf), f"known-{digest(of, guard)}")


def times_in(rows: pa.RecordBatch, roles: Roles) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The nodes and times at which these rows' values become known."""
    for name in ["known_from", *(each.stored_name for each in roles.known_at_columns)]:
        if name in rows.schema.names:
            times = known_at_times(rows[name])
            yield rows["node"].to_numpy()[times < np.inf], times[times < np.inf]


def revision_times(stored: StoredGraph) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """All nodes and times at which a later version or a late value becomes known."""
    for of, own in enumerate(stored.manifest.node_types):
        guards = [each.stored_name for each in own.roles.known_at_columns]
        for rows in chain(
            stored.scan("nodes", guards, type_index=of) if guards else (), later_rows(stored, of, guards)
        ):
            yield from times_in(rows, own.roles)
