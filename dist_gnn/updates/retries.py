"""Telling a retry from a new update, so that nothing is counted twice and nothing is skipped by mistake."""

import hashlib
import logging

from dist_gnn.errors import UserError, shown
from dist_gnn.store.manifest import AppliedUpdate, Manifest
from dist_gnn.updates.request import Given, Request

log = logging.getLogger("dist_gnn")


def _rows(tables: list[Given], relation: int, columns: tuple[str, ...]) -> list[tuple[object, ...]]:
    own = [given.rows for given in tables if given.of == relation]
    present = [[rows[name].to_pylist() for name in columns if name in rows.schema.names] for rows in own]
    return [row for lists in present for row in zip(*lists, strict=True)]


def _added_weights(manifest: Manifest, request: Request) -> str | None:
    """A hash of the rows that a second copy would add again; None if there are none.

    Weights do not add up if all their pairs are removed first.
    """
    removals = [given for given in request.removed_edges if "time" not in given.rows.schema.names]
    added = []
    for number in (number for number, each in enumerate(manifest.relations) if each.merge == "sum"):
        rows = _rows(request.edges, number, ("src", "dst", "time", "weight"))
        if not {row[:2] for row in rows} <= set(_rows(removals, number, ("src", "dst"))):
            added.append((number, sorted(rows)))
    return hashlib.sha256(repr(added).encode()).hexdigest()[:20] if added else None


def record_of(manifest: Manifest, request: Request, key: str | None) -> AppliedUpdate:
    """What the graph will remember of this update, as its next version."""
    added = _added_weights(manifest, request)
    return AppliedUpdate(
        version=manifest.latest.number + 1, key=key, request=request.fingerprint, added=added
    )


def with_key(manifest: Manifest, key: str | None) -> AppliedUpdate | None:
    return next((each for each in manifest.applied if key is not None and each.key == key), None)


def report_skipped_key(earlier: AppliedUpdate, request: Request | None) -> None:
    differs = request is not None and request.fingerprint != earlier.request
    log.warning(
        "The update with the key %s made version %d, so this one is skipped.%s",
        shown(earlier.key),
        earlier.version,
        " But its tables differ from that update's! If they are new, give another --key." * differs,
    )


def copied_update(manifest: Manifest, update: AppliedUpdate) -> AppliedUpdate | None:
    """For an update without a key: the last one, if this is a harmless copy of it.

    A copy that would add up is refused, as it may be a retry or be new.
    """
    earlier = [each for each in manifest.applied if each.request]
    copies = [each for each in earlier if each.request == update.request or each.added == update.added]
    if update.added and copies:
        raise UserError(
            f"This update has the same edges as the one that made version {copies[-1].version}, "
            "and their weights would be added again. If it is a retry, there is nothing to do. "
            "If it is new, name it with --key NAME."
        )
    if not earlier or earlier[-1].request != update.request:
        return None
    log.warning(
        "This update is identical to the one that made version %d, so it is skipped.", earlier[-1].version
    )
    return earlier[-1]
