"""Parquet files. A large file is divided between tasks by its row groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.formats.pieces import (
    BATCH_BYTES,
    FileFormat,
    Piece,
    Reader,
    column_name,
    consecutive_groups,
    range_index,
)

_BATCH_VALUES = 4 << 20


def _batch_rows(parquet: pq.ParquetFile, groups: range, columns: list[str]) -> int:
    """How many rows to read at once. The metadata hides a dictionary's size, so we also measure some rows."""
    rows = 1 << 20
    for group in map(parquet.metadata.row_group, groups):
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        share = min(_BATCH_VALUES / max(1, values), 2 * BATCH_BYTES / max(1, group.total_byte_size))
        if group.num_rows:
            rows = min(rows, int(share * group.num_rows))
    first = next(parquet.iter_batches(256, groups, columns))
    return max(256, min(rows, BATCH_BYTES * len(first) // max(1, first.nbytes)))


@contextmanager
def _opened_parquet(file: Location) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as handle:
            # In nanoseconds, Spark's dates after 2262 would wrap around.
            yield pq.ParquetFile(
                handle, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{file} is a damaged Parquet file: {error}. Export it again.") from error


def _read_groups(file: Location, groups: range, places: list[int]) -> Iterator[list[pa.Array]]:
    with _opened_parquet(file) as parquet:
        names = parquet.schema_arrow.names
        wanted = [names[place] for place in places]
        if any(parquet.metadata.row_group(group).num_rows for group in groups):
            for batch in parquet.iter_batches(_batch_rows(parquet, groups, wanted), groups, wanted):
                yield [batch[name] for name in wanted]


def parquet_piece(file: Location) -> Piece:
    """A Parquet file as a piece. Only the file's metadata is read now."""
    with _opened_parquet(file) as parquet:
        schema = parquet.schema_arrow
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]

    def divide(rows: int) -> Iterator[tuple[Reader, int]]:
        for groups in consecutive_groups(sizes, rows):
            yield partial(_read_groups, file, groups), sum(sizes[groups.start : groups.stop])

    names = list(map(column_name, schema.names))
    read = partial(_read_groups, file, range(len(sizes)))
    return Piece(str(file), names, schema.types, read, sum(sizes), range_index(schema), divide=divide)


def _is_parquet(name: str, start: bytes) -> bool:
    return start.startswith(b"PAR1") or name.endswith(".parquet")


FORMAT = FileFormat((".parquet",), lambda file, _: parquet_piece(file), _is_parquet)
