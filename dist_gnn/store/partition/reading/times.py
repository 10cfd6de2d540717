"""Finding the kind of the graph's times, and each node's time. A node may take a linked row's time."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.store.partition.reading.codes import Ranks
from dist_gnn.store.partition.reading.nodes import NodePiece, TypeNodes
from dist_gnn.store.partition.reading.sources import NodeSource
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.tables.cells.times import first_values, is_zoned, refuse_other_units, time_range_of
from dist_gnn.tables.rows import convert
from dist_gnn.tables.schema.definition import NO_TIME, Roles, TimeKind
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")


def _check_units(tables: Sequence[tuple[Table, Roles]]) -> None:
    """Refuses times in different units. Whole columns are read only if their first rows are suspect."""

    def spans(chunks: int | None) -> dict[str, tuple[float, float]]:
        found = {}
        for table, roles in tables:
            only_time = replace(roles, names={"time": roles.names["time"]}, features=())
            read = islice(table.chunks([roles.names["time"]]), chunks)
            ends = [time_range_of(convert(chunk, only_time)["time"].to_numpy()) for chunk in read]
            found[f"{roles.names['time']!r} of {table.name}"] = time_range_of(
                np.array(ends)[np.isfinite(ends)]
            )
        return found

    try:
        refuse_other_units(spans(1) if len(tables) > 1 else {})
    except UserError:
        refuse_other_units(spans(None))


def common_kind(tables: Sequence[tuple[Table | None, Roles]]) -> TimeKind | None:
    kinds = {}
    zones = {}
    for table, roles in tables:
        if table and roles.time_kind:
            column = f"{roles.names['time']!r} of {table.name}"
            kinds[roles.time_kind] = column
            zones[is_zoned(first_values(table, roles.names["time"]))] = column
    has_times = bool(kinds)
    for table, guard in (
        (table, guard) for table, roles in tables if table for guard in roles.known_at_columns
    ):
        if not has_times:
            raise UserError(
                f"{table.name} has `known_at`, but the graph has no times. Give a table a `time`."
            )
        kinds["date" if guard.kind == "date" else "number"] = f"{guard.name!r} of {table.name}"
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


def _own_times(spill: Spill, piece: NodePiece) -> tuple[np.ndarray, np.ndarray]:
    return piece.ranks(spill), piece.keys(spill)["time"].fill_null(NO_TIME).to_numpy()


def _linked_ranks(
    spill: Spill, node_type: int, kind: pa.DataType, piece: NodePiece
) -> tuple[np.ndarray, ...]:
    others = Ranks(spill, node_type, is_only_type=False).named(piece.keys(spill)["time"], kind)
    return piece.ranks(spill)[others >= 0], others[others >= 0]


def save_times(stages: Stages, sources: Sequence[NodeSource], types: Sequence[TypeNodes]) -> None:
    """Saves `times` by rank."""
    names = [source.name for source in sources]
    times = np.full(sum(map(len, types)), NO_TIME)

    def steps_to_own(node_type: int) -> int:
        source = sources[node_type].schema.time_from
        return 1 + steps_to_own(names.index(source)) if source else 0

    for node_type in sorted(range(len(types)), key=steps_to_own):
        nodes = types[node_type]
        if source := sources[node_type].schema.time_from:
            other = names.index(source)
            for ranks, others in stages.map(_linked_ranks, nodes.pieces, other, types[other].key_type):
                times[ranks] = times[others]
        elif nodes.roles.time_kind:
            for ranks, own in stages.map(_own_times, nodes.pieces):
                times[ranks] = own
    stages.spill.save("times", times)
