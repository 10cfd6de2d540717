"""Finding the kind of the graph's times, and each node's time. A node may take a linked row's time."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.store.partition.reading.codes import PositionIndex
from dist_gnn.store.partition.reading.nodes import NodeChunk, TypeNodes
from dist_gnn.store.partition.reading.sources import NodeSource
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.row_checks import inheritance_order
from dist_gnn.tables.cells.times import first_values, is_zoned, refuse_other_units, time_range_of
from dist_gnn.tables.rows import convert
from dist_gnn.tables.schema.definition import NO_TIME, Roles, TimeKind
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")


def _check_units(tables: Sequence[tuple[Table, Roles]]) -> None:
    """Refuses time columns whose units differ. A column is read whole only if its first rows suggest that."""

    def time_ranges(chunks: int | None) -> dict[str, tuple[float, float]]:
        by_column = {}
        for table, roles in tables:
            only_time = replace(roles, names={"time": roles.names["time"]}, features=())
            read = islice(table.chunks([roles.names["time"]]), chunks)
            ends = [time_range_of(convert(chunk, only_time)["time"].to_numpy()) for chunk in read]
            by_column[f"{roles.names['time']!r} of {table.name}"] = time_range_of(
                np.array(ends)[np.isfinite(ends)]
            )
        return by_column

    if len(tables) < 2:
        return
    try:
        refuse_other_units(time_ranges(1))
    except UserError:
        refuse_other_units(time_ranges(None))


def common_kind(tables: Sequence[tuple[Table | None, Roles]]) -> TimeKind | None:
    """Whether the graph's times are dates or numbers, or None if it has none. Refuses a mix."""
    kinds = {}
    zones = {}
    for table, roles in tables:
        if table and roles.time_kind:
            column = f"{roles.names['time']!r} of {table.name}"
            kinds[roles.time_kind] = column
            zones[is_zoned(first_values(table, roles.names["time"]))] = column
    has_times = bool(kinds)
    for table, roles in tables:
        if not (table and roles.known_at_columns):
            continue
        if not has_times:
            raise UserError(
                f"{table.name} has `known_at`, but the graph has no times. Give a table a `time`."
            )
        for known_at in roles.known_at_columns:
            kinds["date" if known_at.kind == "date" else "number"] = f"{known_at.name!r} of {table.name}"
    if len(kinds) > 1:
        raise UserError(
            f"The times in {kinds['date']} are dates, and those in {kinds['number']} are numbers. "
            "They cannot be compared. Convert one of them."
        )
    if "number" in kinds:
        _check_units([(table, roles) for table, roles in tables if table and roles.time_kind])
    if True in zones and False in zones:
        log.warning("%s has a time zone, but %s has none. It is taken as UTC.", zones[True], zones[False])
    if not kinds and any("time" in roles.names for _, roles in tables):
        raise UserError("Every column of times is empty. Fill one, or do not name it.")
    return next(iter(kinds), None)


def _chunk_times(spill: Spill, chunk: NodeChunk) -> tuple[np.ndarray, np.ndarray]:
    return chunk.positions(spill), chunk.keys(spill)["time"].fill_null(NO_TIME).to_numpy()


def _linked_positions(
    spill: Spill, node_type: int, kind: pa.DataType, chunk: NodeChunk
) -> tuple[np.ndarray, ...]:
    """The positions of a chunk's nodes that link to a node of this type, and of the linked nodes."""
    others = PositionIndex(spill, node_type, is_only_type=False).named(chunk.keys(spill)["time"], kind)
    return chunk.positions(spill)[others >= 0], others[others >= 0]


def save_times(stages: Stages, sources: Sequence[NodeSource], types: Sequence[TypeNodes]) -> None:
    """Saves `times` by position."""
    names = [source.name for source in sources]
    time_from = {
        node_type: names.index(source.schema.time_from)
        for node_type, source in enumerate(sources)
        if source.schema.time_from
    }
    times = np.full(sum(map(len, types)), NO_TIME)
    for node_type in inheritance_order(range(len(types)), time_from):
        nodes = types[node_type]
        if node_type in time_from:
            linked_type = time_from[node_type]
            key_type = types[linked_type].key_type
            for positions, linked in stages.map(_linked_positions, nodes.chunks, linked_type, key_type):
                times[positions] = times[linked]
        elif nodes.roles.time_kind:
            for positions, chunk_times in stages.map(_chunk_times, nodes.chunks):
                times[positions] = chunk_times
    stages.spill.save("times", times)
