"""Reading and checking the node table, into chunks in the spill."""

import logging
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.store.partition.shuffle import in_chunks
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import ArrowType, Stages
from dist_gnn.store.row_checks import magnitude_checks
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.cells.labels import LabelReader
from dist_gnn.tables.cells.outliers import Magnitudes
from dist_gnn.tables.cells.values import as_integers, as_keys, as_text, is_list, is_text
from dist_gnn.tables.rows import convert, total_warnings, used_columns
from dist_gnn.tables.schema.definition import NO_SPLIT, Roles
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

_CHUNK_VALUES = 8 << 20


@dataclass(frozen=True)
class NodeChunk:
    """Some checked rows of one type, in two files."""

    name: str
    rows: int

    def keys(self, spill: Spill) -> pa.RecordBatch:
        """The columns other than features: `id`, `label` and `split`, and `graph` and `time` if present."""
        return spill.load_rows(f"keys-{self.name}")

    def features(self, spill: Spill) -> dict[str, pa.Array]:
        rows = spill.load_rows(f"features-{self.name}")
        return dict(zip(rows.schema.names, rows.columns, strict=True))

    def positions(self, spill: Spill) -> np.ndarray:
        return spill.load(f"positions-{self.name}", np.int32)

    @classmethod
    def saved(cls, spill: Spill, name: str, roles: Roles, rows: pa.RecordBatch) -> "NodeChunk":
        features = [feature.stored_name for feature in roles.features]
        spill.save_rows(f"keys-{name}", rows.drop_columns(features))
        spill.save_rows(f"features-{name}", rows.select(features))
        return cls(name, len(rows))


@dataclass(frozen=True)
class TypeNodes:
    """All nodes of one type, as chunks in the spill."""

    roles: Roles
    key_type: ArrowType
    label_type: ArrowType
    text_bytes: int  # the total over all rows
    chunks: list[NodeChunk]
    # these also have `time`, and `place` for their order
    revisions: list[NodeChunk] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    @property
    def text_bytes_a_row(self) -> int:
        return self.text_bytes // max(1, len(self))

    @property
    def row_bytes(self) -> int:
        return _row_bytes(self.roles) + self.text_bytes_a_row


def bare_rows(roles: Roles, keys: pa.Array) -> pa.RecordBatch:
    """The rows of nodes that have only an id."""
    count = len(keys)
    columns = {"label": pa.nulls(count, pa.string()), "split": np.full(count, NO_SPLIT, np.int8), "id": keys}
    if "graph" in roles.names:
        columns["graph"] = pa.nulls(count, pa.string())
    if "time" in roles.names:
        columns["time"] = pa.nulls(count, pa.float64() if roles.time_kind else pa.string())
    return pa.record_batch(
        columns | {feature.stored_name: null_column(feature, count) for feature in roles.features}
    )


def text_bytes(rows: pa.RecordBatch) -> int:
    return sum(pc.sum(pc.binary_length(column)).as_py() or 0 for column in rows.columns if is_text(column))


def feature_bytes(roles: Roles) -> int:
    """The bytes of a row's features in memory, apart from their text."""
    total = 0
    for feature in roles.features:
        if feature.is_vector:
            total += feature.width * (8 if feature.doubled else 4)
        else:
            total += 8
    return total


def _row_bytes(roles: Roles) -> int:
    """A row's bytes in memory, apart from its text."""
    return 32 + feature_bytes(roles)


def _checked_rows(table: Table, roles: Roles, labels: LabelReader | None) -> Iterator[pa.RecordBatch]:
    """The table's converted rows. If `roles` has no `time_kind`, `time` holds the ids of a link instead."""
    rows = max(16, _CHUNK_VALUES // (1 + sum(feature.width for feature in roles.features)))
    names = {
        "link" if role == "time" and not roles.time_kind else role: name for role, name in roles.names.items()
    }
    for read in table.chunks(used_columns(table, roles)):
        for chunk in read.slices(rows):  # in slices, because sparse vectors grow when expanded
            columns = convert(chunk, replace(roles, names=names), labels.read if labels else as_text)
            columns["id"] = columns["id"].cast(pa.string())
            if "link" in columns:
                columns["time"] = columns.pop("link").cast(pa.string())
            unlabelled = {
                "label": pa.nulls(len(chunk), pa.string()),
                "split": np.full(len(chunk), NO_SPLIT, np.int8),
            }
            yield pa.record_batch(unlabelled | columns)


def may_be_integers(table: Table, column: str) -> bool:
    """Whether the column's types allow integer ids. Ids that a file types as text stay text."""
    kinds = [kind.value_type if is_list(pa.nulls(0, kind)) else kind for kind in table.types(column)]
    return all(
        not pa.types.is_nested(kind) and pa.types.is_integer(as_keys(pa.nulls(0, kind)).type)
        for kind in kinds
    )


@dataclass
class _Summary:
    """The chunks and statistics from some subtables of a node table."""

    labels: LabelReader | None
    magnitudes: list[Magnitudes]
    chunks: list[NodeChunk]
    text_ids: int = 0  # the number of ids that are not integers; counting may stop at 2
    text_bytes: int = 0
    last_id: str = ""

    def absorb(self, later: "_Summary") -> None:
        if self.labels and later.labels:
            self.labels.absorb(later.labels)
        for ours, theirs in zip(self.magnitudes, later.magnitudes, strict=True):
            ours.absorb(theirs)
        self.chunks += later.chunks
        self.text_ids += later.text_ids
        self.text_bytes += later.text_bytes
        self.last_id = later.last_id or self.last_id


def _read_subtable(
    spill: Spill, node_type: int, roles: Roles, blank: _Summary, size: int, subtable: tuple[int, Table]
) -> _Summary:
    number, table = subtable
    seen = deepcopy(blank)
    for rows in in_chunks(_checked_rows(table, roles, seen.labels), size):
        seen.chunks.append(NodeChunk.saved(spill, f"{node_type}-{number}-{len(seen.chunks)}", roles, rows))
        if seen.text_ids < 2:
            seen.text_ids += as_integers(rows["id"]).null_count
        seen.text_bytes += text_bytes(rows)
        seen.last_id = rows["id"][-1].as_py()
        for magnitudes in seen.magnitudes:
            magnitudes.add(rows[magnitudes.feature.stored_name])
    return seen


def read_nodes(
    stages: Stages, node_type: int, table: Table, roles: Roles, labels: LabelReader | None
) -> TypeNodes:
    """Checks one type's table, and saves its rows as chunks in the spill."""
    size = stages.chunk_bytes(table.rows * _row_bytes(roles))
    subtables = table.subtables(used_columns(table, roles), max(1, size // _row_bytes(roles)))
    blank = _Summary(labels, magnitude_checks(roles), [])
    seen = deepcopy(blank)
    for summary in stages.map(_read_subtable, list(enumerate(subtables)), node_type, roles, blank, size):
        seen.absorb(summary)
    count = sum(chunk.rows for chunk in seen.chunks)
    warnings = total_warnings(table, seen.last_id, seen.text_ids == 1 and count > 1)
    label_type = seen.labels.finish() if seen.labels else pa.string()
    if seen.labels:
        warnings += seen.labels.warnings()
    for magnitudes in seen.magnitudes:
        warnings += magnitudes.warnings()
    for warning in warnings:
        log.warning("%s", warning)
    are_integers = not seen.text_ids and may_be_integers(table, roles.names["id"])
    return TypeNodes(
        roles, pa.int64() if are_integers else pa.string(), label_type, seen.text_bytes, seen.chunks
    )
