"""Telling a retry from a new update, so that nothing is counted twice and nothing is skipped by mistake."""

import hashlib
import logging
import zlib
from collections.abc import Sequence

import pyarrow as pa

from dist_gnn.errors import UserError, shown
from dist_gnn.store.manifest import AppliedUpdate, Manifest
from dist_gnn.store.updates.delta import Tables
from dist_gnn.store.updates.update import Update
from dist_gnn.tables.cells.values import is_list
from dist_gnn.tables.rows import Rows

log = logging.getLogger("dist_gnn")

_KINDS = ("nodes", "edges", "removed_nodes", "removed_edges")  # an update's fields that hold tables


def _comparable(rows: Rows) -> dict[str, pa.Array]:
    """The columns with their ids as text, so that a file's format makes no difference."""
    columns = {}
    # The links and the weight go last, so that fingerprints stored by earlier releases still match.
    for name in sorted(rows.columns, key=lambda name: name.startswith(("link", "weight"))):
        is_id = name in ("id", "src", "dst") or name.startswith("link")
        columns[name] = rows.columns[name].cast(pa.string()) if is_id else rows.columns[name]
    return columns


def fingerprint_of(update: Update) -> str:
    """A hash of an update's tables and flags, with the rows in the order given."""
    is_usual = update.at is None and not update.corrects
    digest = hashlib.sha256(b"" if is_usual else repr((update.at, update.corrects)).encode())
    for kind in _KINDS:
        for type_index, rows in getattr(update, kind):
            columns = _comparable(rows)
            digest.update(repr((kind, type_index, list(columns), len(rows))).encode())
            for values in columns.values():
                if is_list(values):
                    digest.update(values.flatten().to_numpy().tobytes())
                else:
                    digest.update(repr(values.to_pylist()).encode())
    return digest.hexdigest()[:20]


def _cells(values: pa.Array) -> list[object]:
    if not is_list(values):
        return values.to_pylist()
    return [zlib.crc32(row.tobytes()) for row in values.flatten().to_numpy().reshape(len(values), -1)]


def _unordered_fingerprint(update: Update) -> str:
    """A hash of an update that ignores the order of rows, because a database may reorder them in a retry."""
    lines = list[str]()
    for kind in _KINDS:
        for type_index, rows in getattr(update, kind):
            columns = _comparable(rows)
            names = sorted(columns.keys() - ({"id"} if rows.is_numbered else set()))
            table = repr((kind, type_index, names))
            cells = ([table] * len(rows), *(_cells(columns[name]) for name in names))
            lines += (hashlib.sha256(repr(row).encode()).hexdigest()[:20] for row in zip(*cells, strict=True))
    return hashlib.sha256(repr((update.at, update.corrects, sorted(lines))).encode()).hexdigest()[:20]


def _rows(tables: Tables, number: int, names: Sequence[str]) -> list[tuple[object, ...]]:
    """The rows of one type's or relation's tables, as tuples of the named columns that each table has."""
    tuples = list[tuple[object, ...]]()
    for type_index, rows in tables:
        if type_index == number:
            columns = _comparable(rows)
            tuples += zip(*(columns[name].to_pylist() for name in names if name in columns), strict=True)
    return tuples


def _added_again(manifest: Manifest, update: Update) -> str | None:
    """A hash of the rows that a second copy would add again: summed weights, and rows without ids.

    None if there are no such rows. Weights do not count if the update first removes all of their pairs.
    """
    removals = [(type_index, rows) for type_index, rows in update.removed_edges if "time" not in rows.columns]
    added: list[object] = []
    for number, relation in enumerate(manifest.relations):
        if relation.merge != "sum":
            continue
        edges = _rows(update.edges, number, ("src", "dst", "time", "weight"))
        if not {row[:2] for row in edges} <= set(_rows(removals, number, ("src", "dst"))):
            added.append((number, sorted(edges)))
    for type_index, rows in update.nodes:
        if rows.is_numbered:
            contents = _rows([(type_index, rows)], type_index, sorted(rows.columns.keys() - {"id"}))
            added.append((type_index, sorted(map(repr, contents))))
    return hashlib.sha256(repr(added).encode()).hexdigest()[:20] if added else None


def record_of(manifest: Manifest, request: Update, key: str | None) -> AppliedUpdate:
    """What the graph will remember of this update, as its next version."""
    return AppliedUpdate(
        version=manifest.latest.number + 1,
        key=key,
        request=fingerprint_of(request),
        rows=None if key is None else _unordered_fingerprint(request),
        added=_added_again(manifest, request),
    )


def with_key(manifest: Manifest, key: str | None) -> AppliedUpdate | None:
    """The earlier update that had this key, if any."""
    return next((applied for applied in manifest.applied if key is not None and applied.key == key), None)


def check_retry(earlier: AppliedUpdate, request: Update | None) -> None:
    """Refuses an update that reuses the key of `earlier`, unless it is a retry of `earlier`."""
    made = f"The update with the key {shown(earlier.key)} made version {earlier.version}"
    if (
        request
        and fingerprint_of(request) != earlier.request
        and _unordered_fingerprint(request) != earlier.rows
    ):
        raise UserError(
            f"{made}, but this one differs from it, in its rows, --at or --correct. Nothing was changed. "
            "If this update is new, give it another --key."
        )
    unread = "" if request else " Its tables are missing, so their rows were not compared."
    log.warning("%s, so this one is skipped.%s", made, unread)


def copied_update(manifest: Manifest, update: AppliedUpdate) -> AppliedUpdate | None:
    """The last applied update, if `update`, which has no key, is a harmless copy of it. Otherwise None.

    A copy that would add weights or rows again is refused, because it could be either a retry or new data.
    """
    earlier = [applied for applied in manifest.applied if applied.request]
    copies = [
        applied for applied in earlier if applied.request == update.request or applied.added == update.added
    ]
    if update.added and copies:
        raise UserError(
            f"This update has the same rows as the one that made version {copies[-1].version}, "
            "and they would be added again. If it is a retry, there is nothing to do. "
            "If it is new, name it with --key NAME."
        )
    if not earlier or earlier[-1].request != update.request:
        return None
    log.warning(
        "This update is identical to the one that made version %d, so it is skipped.", earlier[-1].version
    )
    return earlier[-1]
