"""Reading and checking the node table, into pieces in the spill."""

import logging
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.columns import NO_SPLIT, Roles, plain
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.options import RESERVED, Reading, assign_roles, used_columns
from dist_gnn.ingest.shuffle import in_pieces
from dist_gnn.ingest.spill import Spill
from dist_gnn.ingest.stages import ArrowType, Stages
from dist_gnn.tables.evidence import gather_evidence, usual_spelling
from dist_gnn.tables.features import converted, describe_features
from dist_gnn.tables.labels import LabelReader
from dist_gnn.tables.masks import MASKS, read_splits
from dist_gnn.tables.outliers import Magnitudes
from dist_gnn.tables.source import Table
from dist_gnn.tables.types import is_text
from dist_gnn.tables.values import as_integers, as_keys, as_text

log = logging.getLogger("dist_gnn")

MAX_NODES = 2**31 - 2
_CHUNK_VALUES = 8 << 20


@dataclass(frozen=True)
class NodePiece:
    """Some checked rows, in two files."""

    name: str
    start: int  # among the table's rows
    stop: int

    def keys(self, spill: Spill) -> pa.RecordBatch:
        """`id`, `label` and any `graph` as text, and `split`."""
        return spill.load_rows(f"keys-{self.name}")

    def features(self, spill: Spill) -> dict[str, pa.Array]:
        rows = spill.load_rows(f"features-{self.name}")
        return dict(zip(rows.schema.names, rows.columns, strict=True))

    def ranks(self, spill: Spill) -> np.ndarray:
        return spill.load("ranks", np.int32, self.start, self.stop)


@dataclass(frozen=True)
class Nodes:
    roles: Roles
    key_type: ArrowType
    label_type: ArrowType
    text_bytes: int  # of a row, on average
    pieces: list[NodePiece]

    def __len__(self) -> int:
        return self.pieces[-1].stop

    @property
    def row_bytes(self) -> int:
        return _row_bytes(self.roles) + self.text_bytes


def _row_bytes(roles: Roles) -> int:
    """Apart from text."""
    return 32 + sum(f.width * (4 if f.kind == "list" and not f.doubled else 8) for f in roles.features)


def _feature_columns(table: Table, reading: Reading) -> tuple[dict[str, str], list[str]]:
    """The columns that have a role, and those that may be features."""
    picked = [table.require(name, "--features") for name in reading.features or ()]
    excluded = [table.require(name, "--exclude") for name in reading.exclude]
    categorical = [table.require(name, "--categorical") for name in reading.categorical]
    names = assign_roles(table, reading.node_names, [*picked, *excluded])
    if clash := [name for name in picked if name == names.get("label")]:
        raise UserError(f"The label {listed(clash)} cannot be a feature too. Take it out of --features.")
    # With another column as the id or label, one that is called so is still no feature.
    reserved = {*RESERVED, *MASKS, *reading.node_names}
    free = [name for name in table.columns if name not in names.values()]
    free = [name for name in free if name in categorical or plain(name) not in reserved]
    if reading.features is None:
        ready = [name for name in free if plain(name) == "features" and name not in excluded]
        picked = [*ready, *categorical] if ready else free
    return names, sorted({name for name in picked if name not in excluded}, key=plain)


def node_roles(table: Table, reading: Reading) -> tuple[Roles, LabelReader | None]:
    """Decides each column's kind and spelling, from all its values."""
    names, columns = _feature_columns(table, reading)
    label = names.get("label")
    written_label = [label] if label and table.is_untyped(label) else []
    evidence = gather_evidence(table, [*columns, *written_label], closely=written_label)
    features = describe_features(
        table,
        {name: evidence[name] for name in columns},
        named=[table.require(name) for name in reading.features or ()],
        categorical=[table.require(name) for name in reading.categorical],
        halved=reading.halved,
    )
    if not features:
        log.warning("%s has no feature columns, so every node gets a constant feature.", table.name)

    def spelling(name: str | None, kind: str) -> str | None:
        own = evidence[name].spellings.get(kind) if name in evidence else None
        alike = [evidence[feature.name] for feature in features if feature.kind == kind]
        return reading.spellings.get(kind) or own or usual_spelling(alike, kind)

    spelled = tuple(replace(feature, spelling=spelling(feature.name, feature.kind)) for feature in features)
    roles = Roles(names, spelled, table.given_header, tuple(reading.spellings), spelling(label, "number"))
    return roles, LabelReader(table, label, roles.decimal, evidence.get(label)) if label else None


def _checked_rows(table: Table, roles: Roles, labels: LabelReader | None) -> Iterator[pa.RecordBatch]:
    readers = {"id": lambda column: as_keys(column).cast(pa.string()), "graph": as_text}
    readers |= {"label": labels.read} if labels else {}
    rows = max(16, _CHUNK_VALUES // (1 + sum(feature.width for feature in roles.features)))
    for read in table.chunks(used_columns(table, roles)):
        for chunk in read.slices(rows):  # sparse vectors grow
            columns = {
                "label": pa.nulls(len(chunk), pa.string()),
                "split": np.full(len(chunk), NO_SPLIT, np.int8),
            }
            for role, name in roles.names.items():
                with chunk.column(name) as column:
                    columns[role] = read_splits(chunk, name) if role == "split" else readers[role](column)
            features = {each.stored_name: converted(chunk, each.name, each) for each in roles.features}
            yield pa.record_batch(columns | features)


def _check_for_total(table: Table, last_id: str, others_are_numbers: bool) -> None:
    """A spreadsheet's closing sum."""
    if plain(last_id).rstrip(":") in ("total", "totals", "grand_total", "sum"):
        message = f"The last row of {table.name}, {last_id!r}, looks like a total."
        if others_are_numbers:
            raise UserError(f"{message} Remove it.")
        log.warning("%s It becomes a node unless you remove it.", message)


def _may_be_integers(table: Table, column: str) -> bool:
    """Ids that are typed as text stay text."""
    return all(pa.types.is_integer(as_keys(pa.nulls(0, kind)).type) for kind in table.types(column))


@dataclass
class _Seen:
    """What some rows showed."""

    labels: LabelReader | None
    magnitudes: list[Magnitudes]
    lengths: dict[str, int]  # of the pieces, by name
    text_ids: int = 0  # counted at least as far as 2
    text_bytes: int = 0
    last_id: str = ""

    def absorb(self, later: "_Seen") -> None:
        if self.labels and later.labels:
            self.labels.absorb(later.labels)
        for ours, theirs in zip(self.magnitudes, later.magnitudes, strict=True):
            ours.absorb(theirs)
        self.lengths |= later.lengths
        self.text_ids += later.text_ids
        self.text_bytes += later.text_bytes
        self.last_id = later.last_id or self.last_id


def _read_portion(spill: Spill, roles: Roles, blank: _Seen, size: int, portion: tuple[int, Table]) -> _Seen:
    number, table = portion
    seen = deepcopy(blank)
    features = [feature.stored_name for feature in roles.features]
    for rows in in_pieces(_checked_rows(table, roles, seen.labels), size):
        name = f"{number}-{len(seen.lengths)}"
        spill.save_rows(f"keys-{name}", rows.drop_columns(features))
        spill.save_rows(f"features-{name}", rows.select(features))
        seen.lengths[name] = len(rows)
        seen.text_ids += as_integers(rows["id"]).null_count if seen.text_ids < 2 else 0
        seen.text_bytes += sum(pc.sum(pc.binary_length(c)).as_py() or 0 for c in rows.columns if is_text(c))
        seen.last_id = rows["id"][-1].as_py()
        for each in seen.magnitudes:
            each.add(rows[each.feature.stored_name])
    return seen


def read_nodes(stages: Stages, table: Table, roles: Roles, labels: LabelReader | None) -> Nodes:
    size = stages.piece_bytes(table.rows * _row_bytes(roles))
    portions = table.portions(used_columns(table, roles), max(1, size // _row_bytes(roles)))
    blank = _Seen(labels, [Magnitudes(feature) for feature in roles.features if feature.kind == "number"], {})
    seen = deepcopy(blank)
    for found in stages.map(_read_portion, list(enumerate(portions)), roles, blank, size):
        seen.absorb(found)
    pieces = []
    count = 0
    for name, length in seen.lengths.items():
        pieces.append(NodePiece(name, count, count := count + length))
    if not count:
        raise UserError(f"{table.name} has no rows. A graph needs at least one node.")
    _check_for_total(table, seen.last_id, table.is_untyped(roles.names["id"]) and seen.text_ids == 1 < count)
    label_type = seen.labels.finish() if seen.labels else pa.string()
    for warning in chain(*(each.warnings() for each in filter(None, [seen.labels, *seen.magnitudes]))):
        log.warning("%s", warning)
    if count > MAX_NODES:
        raise UserError(f"{table.name} has {count:,} rows; a graph holds at most {MAX_NODES:,} nodes.")
    are_integers = not seen.text_ids and _may_be_integers(table, roles.names["id"])
    return Nodes(
        roles, pa.int64() if are_integers else pa.string(), label_type, seen.text_bytes // count, pieces
    )
