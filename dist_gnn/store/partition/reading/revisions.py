"""Rows of a timed type that share an id. The earliest is the node, and the others are its revisions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dist_gnn.store.indexes.hashes import codes_of
from dist_gnn.store.links import next_change
from dist_gnn.store.partition.reading.codes import PositionIndex
from dist_gnn.store.partition.reading.nodes import NodeChunk, TypeNodes
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.row_checks import find_revisions
from dist_gnn.store.sorted_arrays import among, timed_keys
from dist_gnn.tables.cells.values import keys_like
from dist_gnn.tables.schema.definition import NO_TIME, Roles


def _identities(
    spill: Spill, nodes: TypeNodes, chunk: NodeChunk
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's code, its time, and a hash of its label."""
    rows = chunk.keys(spill)
    codes = codes_of(keys_like(rows["id"], nodes.key_type))
    return codes, rows["time"].fill_null(NO_TIME).to_numpy(), codes_of(rows["label"].fill_null(""))[:, 0]


def _divide(spill: Spill, roles: Roles, item: tuple[NodeChunk, np.ndarray]) -> tuple[NodeChunk, NodeChunk]:
    """Saves a chunk's first rows and its revisions as two chunks.

    `item` is the chunk and each row's place: 0 for a node's first row, and rising for its revisions.
    """
    chunk, places = item
    keys = chunk.keys(spill)
    rows = pa.record_batch(dict(zip(keys.schema.names, keys.columns, strict=True)) | chunk.features(spill))
    later = rows.append_column("place", pa.array(places)).filter(places > 0)
    return (
        NodeChunk.saved(spill, f"{chunk.name}-first", roles, rows.filter(places == 0)),
        NodeChunk.saved(spill, f"{chunk.name}-later", roles, later),
    )


def with_revisions(stages: Stages, nodes: TypeNodes, table_name: str) -> TypeNodes:
    """The nodes, with each id's later rows moved into `revisions`.

    Two rows with the same id and time stay, and `position_nodes` refuses them.
    """
    if not (nodes.roles.time_kind and nodes.chunks):
        return nodes
    by_chunk = stages.map(_identities, nodes.chunks, nodes)
    codes, times, labels = map(np.concatenate, zip(*by_chunk, strict=True))
    if np.diff(np.sort(codes[:, 0])).all():  # no id has two rows
        return nodes
    shared = find_revisions(table_name, nodes.roles, codes, times, labels)
    places = np.zeros(len(codes), np.uint32)  # 0 for a first row; rising over a node's revisions
    places[shared.order[shared.is_revision]] = np.flatnonzero(shared.is_revision)
    shares = np.split(places, np.cumsum([chunk.rows for chunk in nodes.chunks])[:-1])
    divided = list(stages.map(_divide, list(zip(nodes.chunks, shares, strict=True)), nodes.roles))
    return replace(
        nodes,
        chunks=[first for first, _ in divided if first.rows],
        revisions=[later for _, later in divided if later.rows],
    )


def _save_positions(
    spill: Spill, index: PositionIndex, key_type: pa.DataType, chunk: NodeChunk
) -> np.ndarray:
    rows = chunk.keys(spill)
    positions = index.find(keys_like(rows["id"], key_type))
    spill.save(f"positions-{chunk.name}", positions)
    return timed_keys(positions, rows["time"].to_numpy())


def position_revisions(stages: Stages, types: Sequence[TypeNodes]) -> None:
    """Saves the position of each revision's node, and all revisions' `timed_keys` for `link_times`."""
    keys = list[np.ndarray]()
    for node_type, nodes in enumerate(types):
        index = PositionIndex(stages.spill, node_type, len(types) == 1)
        keys += stages.map(_save_positions, nodes.revisions, index, nodes.key_type)
    if keys:
        stages.spill.save("join-revisions", np.sort(np.concatenate(keys)))


def link_times(spill: Spill, positions: np.ndarray, times: np.ndarray) -> dict[str, pa.Array]:
    """When the links in these rows begin and end. A row is given by its node's position, and its time."""
    revisions = spill.mapped("join-revisions", np.complex128)
    is_revision, _ = among(timed_keys(positions, times), revisions)
    begins = np.where(is_revision, times, NO_TIME)
    return {"time": pa.array(begins), "until": pa.array(next_change(revisions, positions, times))}
