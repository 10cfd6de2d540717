"""--compact: partitioning again, with the stored graph in place of the first two stages' tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import Scratch, scratch_folder
from dist_gnn.store.edge_splits import split_columns_of_edges, stored_edge_splits
from dist_gnn.store.history import revision_rows
from dist_gnn.store.indexes.node_arrays import node_times, node_types
from dist_gnn.store.manifest import AppliedUpdate, Manifest, Version
from dist_gnn.store.partition.pipeline import Read, store_joined
from dist_gnn.store.partition.reading.edges import Joined, bucket_cuts, entry_bytes
from dist_gnn.store.partition.reading.nodes import NodeChunk, TypeNodes, text_bytes
from dist_gnn.store.partition.reading.positions import position_nodes
from dist_gnn.store.partition.shuffle import BucketFile, Shuffle, in_chunks, packed, write_buckets
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.repeats import entry_schema
from dist_gnn.store.times import scan_edges
from dist_gnn.store.writer import GraphWriter
from dist_gnn.tables.cells.labels import label_text
from dist_gnn.tables.schema.definition import Roles


def _node_ranges(stored: StoredGraph) -> list[range]:
    return [*stored.manifest.parts, stored.manifest.new_nodes]


def _with_split(roles: Roles) -> Roles:
    """Adds the role `split`, so that the stored splits are kept even if they came from hashes."""
    return replace(roles, names=roles.names | {"split": "split"})


def _node_chunks(
    spill: Spill, stored: StoredGraph, node_type: int, size: int, nodes: range
) -> tuple[list[NodeChunk], int]:
    """Saves these nodes of one type as chunks. Returns the chunks, and the bytes of text in them."""
    roles = stored.manifest.node_types[node_type].roles
    names = stored.schema("nodes", node_type).names[1:]

    def batches() -> Iterator[pa.RecordBatch]:
        for rows in stored.scan("nodes", names, nodes, node_type):
            columns = {name: rows[name] for name in names if name != "time"}
            columns |= {"id": rows["id"].cast(pa.string()), "label": label_text(rows["label"])}
            yield pa.record_batch(columns | {"split": split_codes(rows["split"])})

    chunks = list[NodeChunk]()
    text = 0
    for rows in in_chunks(batches(), size):
        chunks.append(NodeChunk.saved(spill, f"{node_type}-{nodes.start}-{len(chunks)}", roles, rows))
        text += text_bytes(rows)
    return chunks, text


def _revision_chunks(
    spill: Spill, stored: StoredGraph, node_type: int, size: int, positions: np.ndarray
) -> list[NodeChunk]:
    """Saves one type's revisions as chunks. `positions` has each stored node's position."""
    roles = stored.manifest.node_types[node_type].roles
    chunks = list[NodeChunk]()
    done = 0
    for rows in in_chunks(
        revision_rows(stored, node_type, [feature.stored_name for feature in roles.features]), size
    ):
        name = f"{node_type}-later-{len(chunks)}"
        spill.save(f"positions-{name}", positions[rows["node"].to_numpy()])
        places = pa.array(np.arange(done, done + len(rows)))
        done += len(rows)
        rows = rows.rename_columns({"known_from": "time"}).append_column("place", places)
        chunks.append(NodeChunk.saved(spill, name, roles, rows))
    return chunks


def _read(stages: Stages, stored: StoredGraph, parts: int) -> Read:
    """The stage "reading nodes", from the stored graph."""
    manifest = stored.manifest
    spill = stages.spill
    size = stages.chunk_bytes(sum(file.size for file in manifest.paths.values()))
    types = []
    for node_type, definition in enumerate(manifest.node_types):
        chunks = []
        text = 0
        for range_chunks, range_text in stages.map(
            _node_chunks, _node_ranges(stored), stored, node_type, size
        ):
            chunks += range_chunks
            text += range_text
        label_type = stored.schema("nodes", node_type).field("label").type
        types.append(
            TypeNodes(_with_split(definition.roles), definition.arrow_key_type, label_type, text, chunks)
        )
    position_nodes(stages, types, manifest.type_names)
    is_alive = stored.are_alive()
    positions = np.full(manifest.size, -1, np.int32)
    for node_type, nodes in enumerate(types):
        positions[is_alive & (node_types(stored) == node_type)] = np.concatenate(
            [positions[:0], *(chunk.positions(spill) for chunk in nodes.chunks)]
        )
    spill.save("join-positions", positions)
    types = [
        replace(nodes, revisions=_revision_chunks(spill, stored, node_type, size, positions))
        for node_type, nodes in enumerate(types)
    ]
    if any(manifest.timed_types):
        times = np.empty(manifest.nodes)
        times[positions[is_alive]] = node_times(stored)[is_alive]
        spill.save("times", times)
    return Read(
        types, [_with_split(relation.roles) for relation in manifest.relations], False, parts, manifest.time
    )


def _bucket_edges(
    spill: Spill, stored: StoredGraph, relation: int, cuts: list[int], size: int, nodes: range
) -> list[BucketFile]:
    """Writes to buckets one relation's edges that end at these nodes, as `join_edges` would."""
    definition = stored.manifest.relations[relation]
    schema = entry_schema(_with_split(definition.roles))
    names = [name for name in schema.names if name not in ("ends", "split")]
    positions = spill.mapped("join-positions", np.int32)
    edge_type = stored.manifest.metagraph.edge_types_of(relation)[0]

    def batches() -> Iterator[pa.RecordBatch]:
        for rows in scan_edges(
            stored, [*split_columns_of_edges(stored, edge_type), *names], nodes, edge_type
        ):
            src, dst = (positions.take(rows[end].to_numpy()).view(np.uint32) for end in ("src", "dst"))
            columns = {name: label_text(rows[name]) if name == "label" else rows[name] for name in names}
            columns["split"] = stored_edge_splits(stored, edge_type, rows, both_ways=False)
            yield pa.record_batch({"ends": packed(dst, src << 1)} | columns, schema=schema)
            if definition.direction != "undirected":
                yield pa.record_batch({"ends": packed(src, dst << 1 | 1)} | columns, schema=schema)

    chunks = enumerate(in_chunks(batches(), size))
    return [
        write_buckets(spill, f"entries-{relation}-{nodes.start}-{number}", rows, cuts)
        for number, rows in chunks
    ]


def _join(
    stages: Stages, stored: StoredGraph, types: Sequence[TypeNodes], all_roles: Sequence[Roles]
) -> list[Joined]:
    """The stage "joining edges", from the stored graph."""
    manifest = stored.manifest
    total = 2 * manifest.edges * max(map(entry_bytes, all_roles))
    size = stages.chunk_bytes(total)
    cuts = bucket_cuts(types, total // size)
    joined = []
    for number, relation in enumerate(manifest.relations):
        edge_type = manifest.metagraph.edge_types_of(number)[0]
        files = chain.from_iterable(
            stages.map(_bucket_edges, _node_ranges(stored), stored, number, cuts, size)
        )
        entries = Shuffle.from_files(stages.spill, f"entries-{number}", cuts, list(files))
        label_type = (
            stored.schema("edges", edge_type).field("label").type
            if "label" in relation.roles.names
            else pa.string()
        )
        rows = manifest.edges_by_type[edge_type] // (2 if relation.direction == "undirected" else 1)
        joined.append(Joined(relation.name, entries, label_type, rows, self_loops=0, unknown=0))
    return joined


def compact(stages: Stages, stored: StoredGraph, parts: int, key: str | None) -> None:
    """Commit a new base that holds all updates, and erase the earlier versions."""
    writer = GraphWriter(stored.snapshot)
    manifest = stored.manifest
    read = stages.run("reading nodes", _read, stored, parts)
    joined = stages.run("joining edges", _join, stored, read.types, read.edge_roles, uses_up=("join-",))

    def make_manifest(version: Version) -> Manifest:
        number = manifest.latest.number + 1
        applied = [] if key is None else [AppliedUpdate(version=number, key=key)]
        compacted = manifest.with_versions([version.model_copy(update={"number": number})], *applied)
        erased = [*manifest.erased, *(old.fingerprint for old in manifest.versions)]
        return compacted.model_copy(update={"erased": erased})

    store_joined(stages, read, joined, manifest, writer, make_manifest)


def erase_copies(stored: StoredGraph, scratch: Scratch) -> None:
    """Remove the shards, ids and tables that this machine derived from the erased versions."""
    erased = set(stored.manifest.erased) - {version.fingerprint for version in stored.manifest.versions}
    for folder in filter(Path.exists, {scratch.root, scratch_folder()}):  # runs may not have had --scratch
        Scratch(folder).erase(erased)
