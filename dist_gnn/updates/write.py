"""An update's files, and the graph's counts after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.store.changes import flag_of
from dist_gnn.store.manifest import MAX_NODES, Part, Version, change_file
from dist_gnn.store.reader import StoredGraph, split_codes, split_names
from dist_gnn.store.sorted_arrays import among
from dist_gnn.store.writer import DataFolder
from dist_gnn.tables.labels import labels_like
from dist_gnn.tables.schema import NO_SPLIT, TRAIN
from dist_gnn.tables.values import is_list
from dist_gnn.updates.edges import EdgeChange, reversed_pairs
from dist_gnn.updates.nodes import TypeUpdate
from dist_gnn.updates.roster import Roster


def _as_stored(field: pa.Field, values: pa.Array, places: np.ndarray, is_given: np.ndarray) -> pa.Array:
    """The values at these places. Other rows get a filler, which nothing reads."""
    if not len(values):
        values = pa.nulls(0, field.type)
    elif field.name == "label":
        values = labels_like(values, field.type)
    elif field.name.endswith("split") and not field.name.startswith("x_"):
        values = split_names(values.to_numpy())
    values = values.cast(field.type)
    filler = pa.nulls(1, field.type)
    if is_list(values) and field.name != "label":  # Parquet cannot hold a null of a fixed size
        filler = pa.array([[0.0] * field.type.list_size], pa.list_(pa.float32())).cast(field.type)
    return pa.concat_arrays([values, filler]).take(np.where(is_given, places, len(values)))


@dataclass(frozen=True)
class Outcome:
    stored: StoredGraph
    roster: Roster
    types: Sequence[TypeUpdate]
    changes: Sequence[EdgeChange]  # by relation
    new_parts: np.ndarray

    @cached_property
    def _part_of(self) -> np.ndarray:
        """By serial."""
        return np.append(self.roster.numbering.parts, self.new_parts.astype(np.int16))

    def _parts(self, serials: np.ndarray) -> np.ndarray:
        return self._part_of.take(serials)

    def _by_part(self, serials: np.ndarray) -> np.ndarray:
        return np.bincount(self._parts(serials), minlength=len(self.stored.manifest.parts))

    def _node_rows(self, of: int) -> pa.RecordBatch:
        fields = list(self.stored.schema("nodes", of))[1:]
        given = {field.name: self.types[of].values(field.name) for field in fields}
        serials = np.unique(np.concatenate([self.roster.removed[of], *(own for own, _ in given.values())]))
        columns = {
            "node": serials,
            "part": self._parts(serials),
            "removed": np.isin(serials, self.roster.removed[of]),
        }
        for field in fields:
            is_given, places = among(serials, given[field.name][0])
            columns[field.name] = _as_stored(field, given[field.name][1], places, is_given)
            columns[flag_of(field.name)] = is_given
        return pa.record_batch(columns)

    def _edge_rows(self, of: int) -> pa.RecordBatch:
        edge_type = self.stored.manifest.edge_types[of]
        change = self.changes[edge_type.relation]
        values = dict(zip(change.after.schema.names, change.after.columns, strict=True))
        if "split" in values:
            has_reverse, places = among(reversed_pairs(change.ends), change.ends)
            splits = np.append(values["split"].to_numpy(), np.int8(NO_SPLIT))
            values["reverse_split"] = pa.array(splits[np.where(has_reverse, places, -1)])
        ends = np.append(change.ends, change.emptied)
        ends = reversed_pairs(ends) if edge_type.is_reversed else ends
        order = ends.argsort(kind="stable")
        is_kept = order < len(change.ends)
        columns = {"dst": ends[order] >> 32, "src": ends[order] & 0xFFFFFFFF, "removed": ~is_kept}
        for field in list(self.stored.schema("edges", of))[2:]:
            columns[field.name] = _as_stored(field, values[field.name], order, is_kept)
        return pa.record_batch(columns)

    def _training_gains(self, of: int) -> np.ndarray:
        serials, splits = self.types[of].values("split")
        gains = self._by_part(serials[splits.cast(pa.int8()).to_numpy() == TRAIN])
        old = np.union1d(serials[serials < self.roster.first_new], self.roster.removed[of])
        nodes = np.sort(self.roster.numbering.nodes[old])
        for rows in self.stored.scan("nodes", ["split"], of=of) if len(old) else ():
            rows = rows.filter(among(rows["node"].to_numpy(), nodes)[0])
            gains -= self._by_part(
                self.roster.numbering.serials[rows["node"].to_numpy()[split_codes(rows["split"]) == TRAIN]]
            )
        return gains

    def _counts(self) -> dict[str, object]:
        manifest = self.stored.manifest
        nodes, edges, training = np.array([list(dict(part).values()) for part in manifest.parts]).T
        by_type = list(manifest.nodes_by_type)
        for of, (new, removed) in enumerate(zip(self.roster.new, self.roster.removed, strict=True)):
            nodes += self._by_part(new) - self._by_part(removed)
            training += self._training_gains(of)
            by_type[of] += len(new) - len(removed)
        if not 0 < nodes.sum() <= self.roster.size <= MAX_NODES:
            raise UserError(
                f"This update would leave {nodes.sum():,} nodes. A graph has from 1 to {MAX_NODES:,}."
            )
        cut = manifest.latest.cut_edges
        by_edge_type = list(manifest.edges_by_type)
        for of, edge_type in enumerate(manifest.edge_types):
            change = self.changes[edge_type.relation]
            for sign, ends in ((1, change.ends), (-1, change.before)):
                ends = reversed_pairs(ends) if edge_type.is_reversed else ends
                parts = self._parts(ends >> 32)
                edges += sign * np.bincount(parts, minlength=len(edges))
                cut += sign * int((parts != self._parts(ends & 0xFFFFFFFF)).sum())
                by_edge_type[of] += sign * len(ends)
        counted = [
            Part(nodes=a, edges=b, training_nodes=c) for a, b, c in zip(nodes, edges, training, strict=True)
        ]
        return {"parts": counted, "cut_edges": cut, "nodes_by_type": by_type, "edges_by_type": by_edge_type}

    def write(self, folder: DataFolder, staging: Path, dropped: dict[str, int]) -> Version:
        manifest = self.stored.manifest
        counts = self._counts()
        files = {change_file("nodes", of): self._node_rows(of) for of in range(len(self.types))}
        files |= {change_file("edges", of): self._edge_rows(of) for of in range(len(manifest.edge_types))}
        for name, rows in files.items():
            if len(rows):
                with folder.parquet(name, rows.schema, staging) as file:
                    file.write_batch(rows)
        return Version(
            number=manifest.latest.number + 1,
            folder=folder.location.name,
            files=folder.written,
            dropped=dropped,
            changed_rows=sum(map(len, files.values())),
            **counts,  # type: ignore[arg-type]
        )
