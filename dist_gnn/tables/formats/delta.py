"""Delta Lake tables, read by `deltalake`."""

from collections.abc import Sequence

import pyarrow as pa

from dist_gnn.errors import UserError, optional
from dist_gnn.files import Location
from dist_gnn.tables.formats.lakes import Lake
from dist_gnn.tables.formats.memory import memory_piece
from dist_gnn.tables.formats.pieces import ROW_NUMBER, Piece


class DeltaTable(Lake):
    """A Delta table, whose `location` is its folder."""

    is_ordered = False

    def reader(self) -> pa.RecordBatchReader:
        uri, options = self.location.storage_options()
        table = optional("deltalake", "delta", "A Delta table").DeltaTable(uri, storage_options=options)
        return pa.RecordBatchReader.from_stream(table.scan())

    def piece(self, name: str, keys: Sequence[str]) -> Piece:
        """The rows in memory, so that every pass over them sees one order."""
        batches = self.batches()
        schema = next(batches).schema
        if ROW_NUMBER in keys and ROW_NUMBER not in schema.names:
            raise UserError(
                f"{name} is a Delta table, whose rows have no order to count. Give it a column of ids."
            )
        return memory_piece(pa.Table.from_batches(batches, schema), name)


def find_lake(path: Location) -> Lake | None:
    """The Delta table whose folder this is, or None."""
    log = path / "_delta_log"
    return DeltaTable(path) if path.is_folder() and log.is_folder() and log.files() else None
