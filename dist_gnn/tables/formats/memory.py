"""Tables in memory: an Arrow table, a data frame, a mapping of columns, or a list of rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.tables.formats.pieces import BATCH_BYTES, Piece, Reader, column_name, range_index


@dataclass(frozen=True)
class _Slice:
    """A `Reader` of rows in memory, which can be sent to a worker."""

    table: pa.Table

    def __call__(self, places: list[int]) -> Iterator[list[pa.Array]]:
        rows = max(256, BATCH_BYTES * len(self.table) // max(1, self.table.nbytes))
        for batch in self.table.select(places).to_batches(rows):
            yield batch.columns

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the slice's rows. By default, Arrow would send the whole table to a worker."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as stream:
            stream.write_table(self.table)
        return _unpickle_slice, (sink.getvalue(),)


def _unpickle_slice(stream: pa.Buffer) -> _Slice:
    return _Slice(pa.ipc.open_stream(stream).read_all())


def memory_piece(source: Any, name: str) -> Piece:
    """A table in memory as a piece. Its columns keep their types."""
    if isinstance(source, list) and not (source and isinstance(source[0], Mapping)):
        raise UserError(f"Cannot read {name}: a list needs at least one row, as a dict by column name.")
    try:
        if isinstance(source, list):  # of rows
            source = pa.Table.from_struct_array(pa.array(source))
        table = pa.Table.from_pandas(source) if hasattr(source, "iloc") else pa.table(source)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {name}: {error}. Give each column values of one type.") from error

    def divide(rows: int) -> Iterator[tuple[Reader, int]]:
        for start in range(0, len(table), rows):
            yield _Slice(table.slice(start, rows)), min(rows, len(table) - start)

    names = list(map(column_name, table.column_names))
    return Piece(
        name, names, table.schema.types, _Slice(table), len(table), range_index(table.schema), divide=divide
    )
