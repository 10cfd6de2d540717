"""Delta Lake and Iceberg tables, read at their current snapshot by their makers' libraries."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from dist_gnn.errors import Outage, UserError, optional
from dist_gnn.files import Location
from dist_gnn.tables.formats.iceberg import METADATA, current_metadata, iceberg_reader


def with_empty_first(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    return chain([pa.RecordBatch.from_pylist([], reader.schema)], reader)


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_without_views(kind.value_type))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


@contextmanager
def _reading(table: Location) -> Iterator[None]:
    try:
        yield
    except (UserError, Outage):
        raise
    except Exception as error:  # these libraries have no common base class for their errors
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot read {table}: {cause}") from None


@dataclass(frozen=True)
class Lake:
    location: Location  # a Delta table's folder, or an Iceberg table's file of metadata
    is_delta: bool  # its rows come in another order each time

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The table's rows, after an empty batch that has its columns."""
        with _reading(self.location):
            if self.is_delta:
                uri, options = self.location.storage_options()
                table = optional("deltalake", "delta", "A Delta table").DeltaTable(
                    uri, storage_options=options
                )
                reader = pa.RecordBatchReader.from_stream(table.scan())
            else:
                reader = iceberg_reader(self.location)
            for rows in with_empty_first(reader):  # Arrow can neither filter views nor write them to Parquet
                yield rows.cast(
                    pa.schema(field.with_type(_without_views(field.type)) for field in rows.schema)
                )


def lake_at(source: str) -> Lake | None:
    """None unless the path is such a table's folder, or one of an Iceberg table's files of metadata."""
    root = Location(source)
    if METADATA.fullmatch(root.name):
        return Lake(root, is_delta=False)
    if not root.is_folder():
        return None
    if (root / "_delta_log").is_folder() and (root / "_delta_log").files():
        return Lake(root, is_delta=True)
    if (root / "metadata").is_folder() and any(map(METADATA.fullmatch, (root / "metadata").files())):
        with _reading(root):
            return Lake(current_metadata(root / "metadata"), is_delta=False)
    return None
