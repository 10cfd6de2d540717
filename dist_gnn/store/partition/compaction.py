"""--compact: partitioning again, with the stored graph in place of the first two stages' tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import Scratch, scratch_folder
from dist_gnn.store.edge_splits import split_columns_of_edges, stored_edge_splits
from dist_gnn.store.history import later_rows
from dist_gnn.store.indexes.node_arrays import node_times, node_types
from dist_gnn.store.manifest import AppliedUpdate, Manifest, Version
from dist_gnn.store.partition.pipeline import Read, store_joined
from dist_gnn.store.partition.reading.edges import Joined, bucket_cuts, entry_bytes
from dist_gnn.store.partition.reading.nodes import NodePiece, TypeNodes, text_bytes
from dist_gnn.store.partition.reading.positions import rank_nodes
from dist_gnn.store.partition.shuffle import BucketFile, Shuffle, in_pieces, packed, write_buckets
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.repeats import entry_schema
from dist_gnn.store.times import scan_edges
from dist_gnn.store.writer import GraphWriter
from dist_gnn.tables.cells.labels import label_text
from dist_gnn.tables.schema.definition import Roles


def _runs(stored: StoredGraph) -> list[range]:
    return [*stored.manifest.parts, stored.manifest.new_nodes]


def _with_split(roles: Roles) -> Roles:
    """Adds the role `split`, so that the stored splits are kept even if they came from hashes."""
    return replace(roles, names=roles.names | {"split": "split"})


def _node_pieces(
    spill: Spill, stored: StoredGraph, of: int, size: int, nodes: range
) -> tuple[list[NodePiece], int]:
    """Saves these nodes of one type as pieces. Returns the pieces, and the bytes of text in them."""
    roles = stored.manifest.node_types[of].roles
    names = stored.schema("nodes", of).names[1:]

    def batches() -> Iterator[pa.RecordBatch]:
        for rows in stored.scan("nodes", names, nodes, of):
            columns = {name: rows[name] for name in names if name != "time"}
            columns |= {"id": rows["id"].cast(pa.string()), "label": label_text(rows["label"])}
            yield pa.record_batch(columns | {"split": split_codes(rows["split"])})

    pieces = list[NodePiece]()
    text = 0
    for rows in in_pieces(batches(), size):
        pieces.append(NodePiece.saved(spill, f"{of}-{nodes.start}-{len(pieces)}", roles, rows))
        text += text_bytes(rows)
    return pieces, text


def _version_pieces(
    spill: Spill, stored: StoredGraph, of: int, size: int, ranks: np.ndarray
) -> list[NodePiece]:
    roles = stored.manifest.node_types[of].roles
    pieces = list[NodePiece]()
    done = 0
    for rows in in_pieces(later_rows(stored, of, [each.stored_name for each in roles.features]), size):
        name = f"{of}-later-{len(pieces)}"
        spill.save(f"ranks-{name}", ranks[rows["node"].to_numpy()])
        places = pa.array(np.arange(done, done := done + len(rows)))
        rows = rows.rename_columns({"known_from": "time"}).append_column("place", places)
        pieces.append(NodePiece.saved(spill, name, roles, rows))
    return pieces


def _read(stages: Stages, stored: StoredGraph, parts: int) -> Read:
    manifest = stored.manifest
    spill = stages.spill
    size = stages.piece_bytes(sum(file.size for file in manifest.paths.values()))
    types = []
    for of, own in enumerate(manifest.node_types):
        found = list(stages.map(_node_pieces, _runs(stored), stored, of, size))
        label_type = stored.schema("nodes", of).field("label").type
        pieces = [piece for its_pieces, _ in found for piece in its_pieces]
        types.append(
            TypeNodes(
                _with_split(own.roles), own.arrow_key_type, label_type, sum(n for _, n in found), pieces
            )
        )
    rank_nodes(stages, types, manifest.type_names)
    is_alive = stored.are_alive()
    ranks = np.full(manifest.size, -1, np.int32)
    for of, nodes in enumerate(types):
        ranks[is_alive & (node_types(stored) == of)] = np.concatenate(
            [ranks[:0], *(piece.ranks(spill) for piece in nodes.pieces)]
        )
    spill.save("join-ranks", ranks)
    types = [
        replace(own, versions=_version_pieces(spill, stored, of, size, ranks)) for of, own in enumerate(types)
    ]
    if any(manifest.timed_types):
        times = np.empty(manifest.nodes)
        times[ranks[is_alive]] = node_times(stored)[is_alive]
        spill.save("times", times)
    return Read(types, [_with_split(each.roles) for each in manifest.relations], False, parts, manifest.time)


def _bucket_edges(
    spill: Spill, stored: StoredGraph, relation: int, cuts: list[int], size: int, nodes: range
) -> list[BucketFile]:
    own = stored.manifest.relations[relation]
    schema = entry_schema(_with_split(own.roles))
    names = [name for name in schema.names if name not in ("ends", "split")]
    ranks = spill.mapped("join-ranks", np.int32)
    of = stored.manifest.metagraph.edge_types_of(relation)[0]

    def batches() -> Iterator[pa.RecordBatch]:
        for rows in scan_edges(stored, [*split_columns_of_edges(stored, of), *names], nodes, of):
            src, dst = (ranks.take(rows[end].to_numpy()).view(np.uint32) for end in ("src", "dst"))
            columns = {name: label_text(rows[name]) if name == "label" else rows[name] for name in names}
            columns["split"] = stored_edge_splits(stored, of, rows, both_ways=False)
            yield pa.record_batch({"ends": packed(dst, src << 1)} | columns, schema=schema)
            if own.direction != "undirected":
                yield pa.record_batch({"ends": packed(src, dst << 1 | 1)} | columns, schema=schema)

    pieces = enumerate(in_pieces(batches(), size))
    return [
        write_buckets(spill, f"entries-{relation}-{nodes.start}-{number}", rows, cuts)
        for number, rows in pieces
    ]


def _join(
    stages: Stages, stored: StoredGraph, types: Sequence[TypeNodes], all_roles: Sequence[Roles]
) -> list[Joined]:
    manifest = stored.manifest
    total = 2 * manifest.edges * max(map(entry_bytes, all_roles))
    size = stages.piece_bytes(total)
    cuts = bucket_cuts(types, total // size)
    joined = []
    for number, own in enumerate(manifest.relations):
        of = manifest.metagraph.edge_types_of(number)[0]
        found = stages.map(_bucket_edges, _runs(stored), stored, number, cuts, size)
        entries = Shuffle.from_pieces(
            stages.spill, f"entries-{number}", cuts, [each for own in found for each in own]
        )
        label_type = (
            stored.schema("edges", of).field("label").type if "label" in own.roles.names else pa.string()
        )
        rows = manifest.edges_by_type[of] // (1 + (own.direction == "undirected"))
        joined.append(Joined(own.name, entries, label_type, rows, self_loops=0, unknown=0))
    return joined


def compact(stages: Stages, stored: StoredGraph, parts: int, key: str | None) -> None:
    writer = GraphWriter(stored.snapshot)
    manifest = stored.manifest
    read = stages.run("reading nodes", _read, stored, parts)
    joined = stages.run("joining edges", _join, stored, read.types, read.edge_roles, uses_up=("join-",))

    def manifest_of(version: Version) -> Manifest:
        number = manifest.latest.number + 1
        applied = [] if key is None else [AppliedUpdate(version=number, key=key)]
        compacted = manifest.with_versions([version.model_copy(update={"number": number})], *applied)
        erased = [*manifest.erased, *(each.fingerprint for each in manifest.versions)]
        return compacted.model_copy(update={"erased": erased})

    store_joined(stages, read, joined, manifest, writer, manifest_of)


def erase_copies(stored: StoredGraph, scratch: Scratch) -> None:
    """Remove what this machine made from the erased versions: their shards, ids and tables."""
    erased = set(stored.manifest.erased) - {each.fingerprint for each in stored.manifest.versions}
    for folder in filter(Path.exists, {scratch.root, scratch_folder()}):  # runs may not have had --scratch
        Scratch(folder).erase(erased)
