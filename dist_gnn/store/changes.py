"""A graph's updates, laid over its base. They are small, so they are held in memory.

Files number a new node after all earlier ones, and never use a number again: that is its `serial`. Readers
see `node`s, which have no gaps. There, each part's new nodes follow its old ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from dist_gnn.store.graph_files import GraphFiles
from dist_gnn.store.sorted_arrays import among, last_of_each, sorted_among


def flag_of(column: str) -> str:
    """The column that says which changed rows replace this one."""
    return f"has_{column}"


def pairs_of(edges: pa.RecordBatch) -> np.ndarray:
    """Each edge's ends as one number, which sorts as the files do."""
    return edges["dst"].to_numpy() << 32 | edges["src"].to_numpy()


def one_batch(tables: Sequence[pa.Table], schema: pa.Schema) -> pa.RecordBatch:
    batches = [batch for table in tables for batch in table.cast(schema).to_batches()]
    return pa.concat_batches([pa.RecordBatch.from_pylist([], schema), *batches])


def _schema(
    files: GraphFiles, table: str, of: int, columns: Sequence[str], flags: Sequence[str]
) -> pa.Schema:
    stored = files.remembered(("schema", table, of), lambda: files.schema(table, of))
    return pa.schema([*map(stored.field, columns), *((name, pa.bool_()) for name in flags)])


@dataclass(frozen=True)
class Numbering:
    nodes: np.ndarray  # by serial; -1 once it is removed
    new_parts: np.ndarray  # of the serials after the base's
    new_types: np.ndarray
    base_bounds: list[int]

    @classmethod
    def of(cls, files: GraphFiles) -> "Numbering":
        return files.remembered("numbering", lambda: cls._read(files))

    @classmethod
    def _read(cls, files: GraphFiles) -> "Numbering":
        bounds = files.manifest.base.bounds
        found = [np.empty((4, 0), np.int64)]
        for of in range(len(files.manifest.node_types)):
            for rows in files.changed_rows("nodes", ["node", "part", "removed"], of):
                found.append(np.stack([*map(np.asarray, rows.columns), np.full(len(rows), of)]))
        serials, parts, are_removed, types = np.concatenate(found, axis=1)
        new = last_of_each(serials)
        new = new[serials[new] >= bounds[-1]]
        is_alive = np.ones(bounds[-1] + len(new), bool)
        is_alive[serials[are_removed == 1]] = False
        order = np.insert(
            np.arange(bounds[-1], dtype=np.int32),
            np.take(bounds[1:], np.sort(parts[new])),
            serials[new][parts[new].argsort(kind="stable")],
        )
        nodes = np.empty(len(order), np.int32)
        nodes[order] = np.cumsum(is_alive[order], dtype=np.int32) - 1
        nodes[~is_alive] = -1
        return cls(nodes, parts[new], types[new], bounds)

    @cached_property
    def serials(self) -> np.ndarray:
        """By node."""
        alive = np.flatnonzero(self.nodes >= 0)
        serials = np.empty(len(alive), np.int32)
        serials[self.nodes[alive]] = alive
        return serials

    @cached_property
    def parts(self) -> np.ndarray:
        """By serial."""
        sizes = np.diff(self.base_bounds)
        return np.append(np.arange(len(sizes), dtype=np.int16).repeat(sizes), self.new_parts.astype(np.int16))

    def divided(self, nodes: range) -> tuple[range, np.ndarray]:
        """The serials of some nodes of one part: a range of the base that holds them, and the new ones."""
        serials = self.serials[nodes.start : nodes.stop]
        old = np.searchsorted(serials, self.base_bounds[-1])
        return range(serials[0], serials[old - 1] + 1) if old else range(0), serials[old:].astype(np.int64)

    def renumbered(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        for place, name in enumerate(rows.schema.names):
            if name in ("node", "dst", "src"):
                rows = rows.set_column(
                    place, name, pa.array(self.nodes.take(rows[name].to_numpy()), pa.int64())
                )
        return rows


def changed_values(files: GraphFiles, of: int, column: str) -> tuple[np.ndarray, pa.Array]:
    """The serials for which an update gave this column, ascending, and the latest values."""

    def read() -> tuple[np.ndarray, pa.Array]:
        schema = _schema(files, "nodes", of, ["node", column], [flag_of(column)])
        rows = one_batch(files.changed_rows("nodes", schema.names, of), schema)
        rows = rows.filter(rows[flag_of(column)])
        rows = rows.take(last_of_each(rows["node"].to_numpy()))
        return rows["node"].to_numpy(), rows[column]

    return files.remembered(("values", of, column), read)


def changed_edges(files: GraphFiles, of: int, columns: Sequence[str]) -> tuple[np.ndarray, pa.RecordBatch]:
    """The pairs that an update touched, sorted, and their rows now. The last one to touch a pair has all."""
    schema = _schema(files, "edges", of, columns, ["removed"])
    tables = files.changed_rows("edges", schema.names, of)
    rows = one_batch(tables, schema)
    pairs = pairs_of(rows)
    versions = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    last = last_of_each(pairs)
    is_current = versions == versions[last][np.searchsorted(pairs[last], pairs)]
    return pairs[last], rows.filter(is_current & ~np.asarray(rows["removed"])).drop_columns("removed")


def current_nodes(
    files: GraphFiles, columns: Sequence[str], of: int, part: int, nodes: range
) -> Iterator[pa.RecordBatch]:
    numbering = Numbering.of(files)
    old, new = numbering.divided(nodes)
    changes = {name: changed_values(files, of, name) for name in columns[1:]}
    for rows in files.base_rows("nodes", columns, of, part, old):
        serials = rows["node"].to_numpy()
        for place, (changed, values) in enumerate(changes.values(), 1):
            is_changed, places = among(serials, changed)
            if is_changed.any():
                both = pa.concat_arrays([rows[place], values.take(places[is_changed])])
                chosen = np.where(is_changed, len(rows) + is_changed.cumsum() - 1, np.arange(len(rows)))
                rows = rows.set_column(place, columns[place], both.take(chosen))
        is_alive = numbering.nodes[serials] >= 0
        if is_alive.any():
            yield numbering.renumbered(rows if is_alive.all() else rows.filter(is_alive))
    if len(new := new[numbering.new_types[new - numbering.base_bounds[-1]] == of]):
        found = {
            name: values.take(np.searchsorted(changed, new)) for name, (changed, values) in changes.items()
        }
        yield numbering.renumbered(pa.record_batch({"node": new} | found))


def current_edges(
    files: GraphFiles, columns: Sequence[str], of: int, part: int, nodes: range
) -> Iterator[pa.RecordBatch]:
    numbering = Numbering.of(files)
    names = list(dict.fromkeys([*columns, "src"]))

    def read() -> tuple[np.ndarray, pa.RecordBatch]:
        touched, rows = changed_edges(files, of, names)
        return touched, numbering.renumbered(rows).sort_by("dst")

    touched, changed = files.remembered(("edges", of, *names), read)
    destinations = changed["dst"].to_numpy()
    done, stop = np.searchsorted(destinations, [nodes.start, nodes.stop])
    for rows in files.base_rows("edges", names, of, part, numbering.divided(nodes)[0]):
        rows = numbering.renumbered(rows.filter(~sorted_among(pairs_of(rows), touched)))
        if len(rows):
            upto = np.searchsorted(destinations, rows["dst"][-1].as_py(), side="right")
            rows = pa.concat_batches([rows, changed[done:upto].cast(rows.schema)])
            done = upto
            yield rows.take(rows["dst"].to_numpy().argsort(kind="stable")).select(list(columns))
    if done < stop:
        yield changed[done:stop].select(list(columns))


def changed_since(files: GraphFiles, version: int) -> np.ndarray:
    """The nodes whose rows or edges a later update changed, ascending."""
    files.manifest_at(version)
    found = [np.empty(0, np.int64)]
    for table, columns, types in (
        ("nodes", ["node"], files.manifest.node_types),
        ("edges", ["dst", "src"], files.manifest.edge_types),
    ):
        for of in range(len(types)):
            found += [
                ends.to_numpy()
                for rows in files.changed_rows(table, columns, of, version)
                for ends in rows.columns
            ]
    nodes = Numbering.of(files).nodes[np.concatenate(found)]
    return np.unique(nodes[nodes >= 0])
