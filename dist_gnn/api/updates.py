"""Changing graphs."""

import logging
from typing import Any

from dist_gnn.api import PathLike, TableLike
from dist_gnn.api.graphs import open_stages, within
from dist_gnn.errors import UserError

log = logging.getLogger("dist_gnn")


def update(
    graph: PathLike,
    *,
    nodes: TableLike | None = None,
    edges: TableLike | None = None,
    remove_nodes: TableLike | None = None,
    remove_edges: TableLike | None = None,
    drop_unknown: bool = False,
    compact: bool = False,
    parts: int | None = None,
    memory: str = "2GB",
    scratch: PathLike | None = None,
    workers: int = 0,
    wait: float | None = None,
) -> dict[str, Any]:
    """Make a stored graph's next version, and return its sizes, cut and balance.

    Each table may be a mapping from the names of types or relations to tables. `compact` then makes a
    version that stands alone; `parts`, `memory` and `workers` are for that, as in `partition`.
    """
    from dist_gnn.files import Location
    from dist_gnn.ingest.options import MAX_PARTS
    from dist_gnn.store.graph_files import split_version
    from dist_gnn.store.in_use import without_training
    from dist_gnn.store.manifest import GRAPH_INDEX
    from dist_gnn.store.reader import StoredGraph
    from dist_gnn.store.scratch import Scratch
    from dist_gnn.store.summary import describe_graph
    from dist_gnn.store.writer import sole_updater
    from dist_gnn.updates.request import Request
    from dist_gnn.updates.update import apply_update

    tables = nodes, edges, remove_nodes, remove_edges
    has_tables = any(table is not None for table in tables)
    if not (has_tables or compact):
        raise UserError("Give --nodes, --edges, --remove-nodes, --remove-edges or --compact.")
    if not compact and (parts or workers):
        raise UserError("--parts and --workers are for --compact. Add it, or leave them out.")
    location, version = split_version(Location(graph))
    if version is not None:
        raise UserError(f"Only the latest version can be updated. Leave @{version} out.")
    if GRAPH_INDEX in StoredGraph(location).manifest.base.files:
        raise UserError(f"{location} holds many graphs, which updates do not cover. Partition it again.")

    with sole_updater(location) as writer:
        stored = StoredGraph(location, Scratch(scratch))
        within("--parts", parts, 1, min(MAX_PARTS, stored.manifest.nodes))
        request = Request.read(stored, *tables) if has_tables else None
        if request and request.fingerprint == stored.manifest.latest.request:
            log.warning(
                "This update is identical to the one that made version %d, so it is skipped.",
                stored.manifest.latest.number,
            )
        elif request:
            apply_update(stored, request, drop_unknown, writer)
            stored = StoredGraph(location, stored.scratch)
        manifest = stored.manifest
        parts = parts or min(len(manifest.parts), manifest.nodes)
        if compact and manifest.base.number == manifest.latest.number > 1 and parts == len(manifest.parts):
            log.warning("Version %d is compact already, so compacting is skipped.", manifest.latest.number)
        elif compact:
            from dist_gnn.updates import compaction

            question = manifest.fingerprint, parts
            with (
                without_training(stored),
                open_stages(location, question, memory, scratch, workers, wait) as stages,
            ):
                compaction.compact(
                    stages, stored.using(None), parts, request.fingerprint if request else None, writer
                )
        return describe_graph(StoredGraph(location))
