"""A graph's updates, laid over its base. They are small, so they are held in memory.

A node keeps its number until the graph is compacted. New nodes are numbered after all earlier ones, and a
removed node leaves its number unused.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dist_gnn.pool import Threads
from dist_gnn.store.graph_files import GraphFiles
from dist_gnn.store.sorted_arrays import NONE, among, last_of_each, sorted_among, union

Chosen = Callable[[pa.RecordBatch], np.ndarray]  # picks rows, as a mask

_BOOKKEEPING_COLUMNS = {"version": pa.int32(), "removed": pa.bool_(), "part": pa.int64()}


def flag_of(column: str) -> str:
    """The name of the flag that says whether a changed row replaces this column."""
    return f"has_{column}"


def pairs_of(edges: pa.RecordBatch) -> np.ndarray:
    """Each edge's pair, which is its two ends as one number: `dst << 32 | src`."""
    return edges["dst"].to_numpy() << 32 | edges["src"].to_numpy()


def changed_rows(
    files: GraphFiles,
    table: str,
    type_index: int,
    columns: Sequence[str],
    after: int = 0,
    chosen: Chosen | None = None,
) -> pa.RecordBatch:
    """These columns of the rows that updates wrote to one type's table, oldest first."""
    stored = files.schema(table, type_index)
    types = _BOOKKEEPING_COLUMNS | {flag_of(name): pa.bool_() for name in stored.names}
    schema = pa.schema({name: types.get(name) or stored.field(name).type for name in columns})
    return files.changed_rows(table, schema, type_index, after, chosen)


def changed_values(files: GraphFiles, node_type: int, column: str) -> tuple[np.ndarray, pa.Array]:
    """The nodes of one type whose `column` an update set, ascending, and their latest values."""

    def read() -> tuple[np.ndarray, pa.Array]:
        rows = changed_rows(files, "nodes", node_type, ["node", column, flag_of(column)])
        given = np.flatnonzero(rows[flag_of(column)])
        latest = given[last_of_each(rows["node"].to_numpy()[given])]
        return rows["node"].to_numpy()[latest], rows[column].take(latest)

    return files.remembered(("values", node_type, column), read)


def removed_nodes(files: GraphFiles) -> np.ndarray:
    """The removed nodes of all types, ascending."""

    def read() -> np.ndarray:
        removed = []
        for node_type in range(len(files.manifest.node_types)):
            rows = changed_rows(files, "nodes", node_type, ["node", "removed"])
            removed.append(rows["node"].filter(rows["removed"]).to_numpy())
        return union(*removed)

    return files.remembered("removed", read) if files.manifest.is_updated else NONE


def changed_edges(
    files: GraphFiles,
    edge_type: int,
    columns: Sequence[str],
    chosen: Chosen | None = None,
) -> tuple[np.ndarray, pa.RecordBatch]:
    """The `chosen` pairs that updates touched, and the rows that those pairs have now. Both are sorted."""
    names = list(dict.fromkeys(["dst", "src", *columns, "removed", "version"]))
    rows = changed_rows(files, "edges", edge_type, names, chosen=chosen)
    rows = rows.take(pairs_of(rows).argsort(kind="stable"))
    pairs = pairs_of(rows)
    versions = rows["version"].to_numpy()
    last = np.flatnonzero(np.diff(pairs, append=-1))  # the last update to touch a pair wrote all its rows
    is_current = versions == versions[last].repeat(np.diff(last, prepend=-1))
    return pairs[last], rows.filter(is_current & ~np.asarray(rows["removed"])).select(list(columns))


def current_nodes(
    files: GraphFiles, node_type: int, base_rows: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Rows of the base with their latest values, and without the removed nodes."""
    for rows in base_rows:
        nodes = rows["node"].to_numpy()
        for place, name in list(enumerate(rows.schema.names))[1:]:
            changed, values = changed_values(files, node_type, name)
            if (is_changed := sorted_among(nodes, changed)).any():
                both = pa.concat_arrays([rows[name], values.take(changed.searchsorted(nodes[is_changed]))])
                chosen = np.where(is_changed, len(rows) + is_changed.cumsum() - 1, np.arange(len(rows)))
                rows = rows.set_column(place, name, both.take(chosen))
        is_removed = sorted_among(nodes, removed_nodes(files))
        if not is_removed.all():
            yield rows.filter(~is_removed) if is_removed.any() else rows


def new_nodes(
    files: GraphFiles, columns: Sequence[str], node_type: int, nodes: range
) -> Iterator[pa.RecordBatch]:
    """The rows that updates added within this range of nodes. The first column is `node`."""
    added, _ = changed_values(files, node_type, "id")
    start, stop = added.searchsorted([nodes.start, nodes.stop])
    added = added[start:stop]
    added = added[~sorted_among(added, removed_nodes(files))]
    if not len(added):
        return
    rows = {"node": added}
    for name in columns[1:]:
        changed, values = changed_values(files, node_type, name)
        rows[name] = values.take(changed.searchsorted(added))
    yield pa.record_batch(rows)


def current_edges(
    files: GraphFiles,
    columns: Sequence[str],
    edge_type: int,
    nodes: range,
    base_rows: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """These nodes' incoming edges after all updates, sorted by destination.

    `columns` and `base_rows` must include both `dst` and `src`.
    """
    touched, changed = files.remembered(
        ("edges", edge_type, *columns), lambda: changed_edges(files, edge_type, columns)
    )
    destinations = changed["dst"].to_numpy()
    done, stop = destinations.searchsorted([nodes.start, nodes.stop])
    for rows in base_rows:
        if len(rows := rows.filter(~sorted_among(pairs_of(rows), touched))):
            upto = destinations.searchsorted(rows["dst"][-1].as_py(), side="right")
            rows = pa.concat_batches([rows, changed[done:upto].cast(rows.schema)])
            done = upto
            yield rows.take(rows["dst"].to_numpy().argsort(kind="stable"))
    if done < stop:
        yield changed[done:stop]


def find_edges(
    files: GraphFiles,
    edge_type: int,
    columns: Sequence[str],
    pairs: np.ndarray = NONE,
    into: np.ndarray = NONE,
    out_of: np.ndarray = NONE,
) -> pa.RecordBatch:
    """The edges of these `pairs`, and all edges `into` or `out_of` these nodes.

    All three arrays must be sorted. Only the row groups that may hold a wanted edge are read. The files are
    sorted by destination, so `out_of` makes it read every row group.
    """
    near = union(pairs >> 32, into)
    if not (len(near) or len(out_of)):
        return pa.RecordBatch.from_pylist([], pa.schema(map(files.schema("edges", edge_type).field, columns)))
    size = max(files.manifest.size, 1 + int(near.max(initial=0)), 1 + int(out_of.max(initial=0)))
    is_near, is_source = np.zeros((2, size), bool)
    is_near[near] = is_source[out_of] = True

    def chosen(rows: pa.RecordBatch) -> np.ndarray:
        destinations, sources = rows["dst"].to_numpy(), rows["src"].to_numpy()
        is_chosen = is_source.take(sources) if len(out_of) else np.zeros(len(rows), bool)
        places = np.flatnonzero(is_near.take(destinations))
        near_ends = destinations[places]
        is_chosen[places] |= among(near_ends << 32 | sources[places], pairs)[0] | among(near_ends, into)[0]
        return is_chosen

    touched, changed = changed_edges(files, edge_type, columns, chosen)

    def part_edges(part: int) -> list[pa.RecordBatch]:
        batches = files.base_rows(
            "edges", columns, edge_type, part, files.manifest.parts[part], None if len(out_of) else near
        )
        wanted = (rows.take(np.flatnonzero(chosen(rows))) for rows in batches)
        return [rows.filter(~sorted_among(pairs_of(rows), touched)).cast(changed.schema) for rows in wanted]

    by_part = Threads(pa.cpu_count()).map(part_edges, range(len(files.manifest.parts)))
    return pa.concat_batches([*(rows for batches in by_part for rows in batches), changed])


def changed_since(files: GraphFiles, version: int) -> np.ndarray:
    """The nodes whose rows or edges were changed by an update after `version`, ascending."""
    files.manifest_at(version)  # raises if the version does not exist
    changed = [NONE]
    for table, columns, types in (
        ("nodes", ["node"], files.manifest.node_types),
        ("history", ["node"], files.manifest.node_types),
        ("edges", ["dst", "src"], files.manifest.edge_types),
    ):
        for type_index in range(len(types)):
            rows = changed_rows(files, table, type_index, [*columns, "version"], version)
            changed += [rows[name].to_numpy()[rows["version"].to_numpy() > version] for name in columns]
    return union(*changed)
