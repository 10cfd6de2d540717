"""Changing graphs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dist_gnn.api import PathLike, Tables, within
from dist_gnn.api.graphs import open_stages
from dist_gnn.errors import Conflict, Missing, UserError

if TYPE_CHECKING:
    from dist_gnn.store.manifest import AppliedUpdate
    from dist_gnn.store.reader import StoredGraph
    from dist_gnn.store.updates.counts import Counts

log = logging.getLogger("dist_gnn")


@contextmanager
def _tables_of(
    schema: PathLike | Mapping[str, Any], memory: str, scratch: PathLike | None
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yields the node tables and the edge tables that an update's schema names, each by name."""
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.store.partition.options import parse_memory
    from dist_gnn.tables.beside import with_matrices
    from dist_gnn.tables.databases.copies import copied
    from dist_gnn.tables.schema.file import read_schema

    with (
        Scratch(scratch).temporary() as staging,
        copied(read_schema(schema, is_whole=False), staging, parse_memory(memory)) as copies,
    ):
        tables = with_matrices(copies)
        nodes = {name: entry.table for name, entry in tables.nodes.items()}
        edges = {name: entry.table for name, entry in tables.edges.items()}
        yield nodes, edges


def _sync(
    stored: "StoredGraph",
    tables: tuple[dict[str, Any], dict[str, Any]],
    key: str | None,
    at: float | None,
    correct: bool,
    drop_unknown: bool,
    force: bool,
) -> tuple["AppliedUpdate | None", "Counts"]:
    """Makes the graph agree with the tables. Returns the update, if one was needed, and its counts."""
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.store.manifest import AppliedUpdate
    from dist_gnn.store.updates import retries
    from dist_gnn.store.updates.counts import counts_of
    from dist_gnn.store.updates.sync import refuse_large_removals, synced_delta
    from dist_gnn.store.updates.update import commit, empty_delta

    delta = empty_delta(stored, drop_unknown, at, correct)
    with (stored.scratch or Scratch()).temporary() as staging:
        synced_delta(delta, *tables, drop_unknown, staging)
    counts, earlier = counts_of(delta), retries.with_key(stored.manifest, key)
    if not any(count for by_table in counts.values() for count in by_table.values()):
        log.info("The graph already agrees with the tables.")
        return earlier, counts
    if earlier:
        raise UserError(
            f"The update with the key {key!r} made version {earlier.version}, but the tables differ from the "
            "graph. Nothing was changed. Give another --key, or none: repeating --sync is always safe."
        )
    if not force:
        refuse_large_removals(stored, counts)
    number = stored.manifest.latest.number + 1
    applied = AppliedUpdate(version=number, key=key, request=f"sync-{number}")
    commit(delta, applied)
    return applied, counts


def _compact(
    stored: "StoredGraph",
    parts: int | None,
    key: str | None,
    memory: str,
    scratch: PathLike | None,
    workers: int,
    wait: float | None,
) -> None:
    """Partitions the graph again, unless it is compact already, and erases its earlier versions."""
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.store.partition import compaction
    from dist_gnn.store.partition.stages import SHARED_SPILL
    from dist_gnn.store.reader import StoredGraph

    location, manifest = stored.location, stored.manifest
    parts = parts or min(len(manifest.parts), manifest.nodes)
    if manifest.base.number == manifest.latest.number > 1 and parts == len(manifest.parts):
        log.warning("Version %d is compact already, so compacting is skipped.", manifest.latest.number)
        (location / SHARED_SPILL).remove()  # the command that compacted it may have been killed
    else:
        with open_stages(location, (manifest.fingerprint, parts), memory, scratch, workers, wait) as stages:
            compaction.compact(stages, stored.using(None) if workers else stored, parts, key)
    compaction.erase_copies(StoredGraph(location), Scratch(scratch))


def update(
    graph: PathLike,
    *,
    nodes: Tables = None,
    edges: Tables = None,
    remove_nodes: Tables = None,
    remove_edges: Tables = None,
    schema: PathLike | Mapping[str, Any] | None = None,
    sync: bool = False,
    force: bool = False,
    at: Any = None,
    correct: bool = False,
    key: str | None = None,
    drop_unknown: bool = False,
    compact: bool = False,
    parts: int | None = None,
    memory: str = "2GB",
    scratch: PathLike | None = None,
    workers: int = 0,
    wait: float | None = None,
) -> dict[str, Any]:
    """Add, change or remove a stored graph's rows, as its next version.

    Example: dist-gnn update graphs/mine --nodes today.csv --edges todays_edges.csv --remove-nodes left.csv

    Returns the graph's sizes, and for each table the rows that this call `added`, `changed` and `removed`.
    `made_version` is the version that the update made, even if this call was skipped as a retry.

    Args:
        graph: A stored graph.
        nodes: A table of new or changed nodes, or TYPE=TABLE for each of several types.
        edges: A table of new edges, or RELATION=TABLE.
        remove_nodes: A table of the ids to remove, or TYPE=TABLE.
        remove_edges: A table of the src and dst of edges to remove, or RELATION=TABLE.
        schema: A schema whose `table` or `sql` keys give the new rows, in place of --nodes and --edges.
        sync: Take the schema's tables as the whole truth: add, change and remove rows until the graph agrees.
        force: With --sync: go on even if that removes over half of a table.
        at: In a graph with time: when the changes to stored rows became known.
        correct: In a graph with time: rewrite the past, instead of adding revisions of rows.
        key: A name for this update. A retry under the same name is skipped.
        drop_unknown: Skip rows that name unknown ids.
        compact: Partition the graph again, and erase its earlier versions.
        parts: With --compact: another number of parts.
        memory: Memory for sorts and buffers. With --workers, each worker has this much.
        scratch: A local folder for what does not fit in memory.
        workers: With --compact: the number of Ray workers; 0 runs in this process.
        wait: Seconds to wait for room on the cluster; 900 by default.
    """
    from dist_gnn.files import Location
    from dist_gnn.files.scratch import Scratch, digest
    from dist_gnn.store.graph_files import split_version
    from dist_gnn.store.manifest import GRAPH_INDEX
    from dist_gnn.store.partition.options import MAX_PARTS
    from dist_gnn.store.reader import StoredGraph
    from dist_gnn.store.summary import describe_graph
    from dist_gnn.store.updates import retries
    from dist_gnn.store.updates.counts import counts_of, no_counts
    from dist_gnn.store.updates.update import Update, commit, read_update, resolved
    from dist_gnn.store.writer import GraphWriter
    from dist_gnn.tables.cells.times import one_time

    has_tables = any(table is not None for table in (nodes, edges, remove_nodes, remove_edges, schema))
    if schema is not None and not (nodes is None and edges is None):
        raise UserError("--schema takes the place of --nodes and --edges. Leave those out.")
    if sync and (schema is None or remove_nodes is not None or remove_edges is not None):
        raise UserError("--sync takes all rows from --schema. Give that, and no other tables.")
    if force and not sync:
        raise UserError("--force is for --sync. Add it, or leave --force out.")
    if correct and at is not None:
        raise UserError("--correct holds for all times, so it takes no --at. Keep one.")
    if not (has_tables or compact):
        raise UserError("Give --nodes, --edges, --remove-nodes, --remove-edges or --compact.")
    if not compact and (parts or workers):
        raise UserError("--parts and --workers are for --compact. Add it, or leave them out.")
    location, version = split_version(Location(graph))
    if version is not None:
        raise UserError(f"Only the latest version can be updated. Leave @{version} out.")
    if key is not None and not str(key).strip():
        raise UserError("--key is empty. Give the update a name, such as its date.")
    key = None if key is None else str(key)
    conflict = Conflict(f"Another command is compacting {location}, so this one changed nothing.")
    with Scratch(scratch).alone(digest("compact", str(location)), conflict) if compact else nullcontext():
        stored = StoredGraph(location, Scratch(scratch))
        if GRAPH_INDEX in stored.manifest.base.files:
            raise UserError(f"{location} holds many graphs, which updates do not cover. Partition it again.")
        within("--parts", parts, 1, min(MAX_PARTS, stored.manifest.nodes))
        GraphWriter(stored.snapshot).sweep()  # a killed command may have committed, but not yet erased
        known_from = None if at is None else one_time(at, stored.manifest, "--at")

        def read() -> Update:
            if schema is None:
                request = read_update(stored, nodes, edges, remove_nodes, remove_edges, drop_unknown)
            else:
                with _tables_of(schema, memory, scratch) as (new_nodes, new_edges):
                    request = read_update(
                        stored, new_nodes, new_edges, remove_nodes, remove_edges, drop_unknown
                    )
            return replace(request, at=known_from, corrects=correct)

        applied = retries.with_key(stored.manifest, key)
        counts = no_counts(stored.manifest)
        if sync and schema is not None:
            with _tables_of(schema, memory, scratch) as tables:
                applied, counts = _sync(stored, tables, key, known_from, correct, drop_unknown, force)
            stored = StoredGraph(location, stored.scratch)
        elif applied:
            request = None
            with suppress(Missing):  # a retry's tables may be gone
                request = read() if has_tables else None
            retries.check_retry(applied, request)
        elif has_tables:
            request = read()
            record = retries.record_of(stored.manifest, request, key)
            if schema is not None:
                from dist_gnn.store.updates import whole_tables  # it needs pandas, which is slow to import

                whole_tables.refuse_whole_tables(stored, request)
            applied = None if key else retries.copied_update(stored.manifest, record)
            if not applied:
                delta = resolved(stored, request, drop_unknown)
                applied, counts = record, counts_of(delta)
                commit(delta, record)
                stored = StoredGraph(location, stored.scratch)
        if compact and (has_tables or not applied):
            _compact(stored, parts, None if has_tables else key, memory, scratch, workers, wait)
    summary = describe_graph(StoredGraph(location))
    if applied:
        summary["made_version"] = applied.version
    return summary | counts
