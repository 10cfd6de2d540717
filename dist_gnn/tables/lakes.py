"""Delta Lake and Iceberg tables, read at their current snapshot by their makers' libraries."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError, optional
from dist_gnn.files import Location

Batches = Callable[[], Iterator[pa.RecordBatch]]
"""Gives a table's rows, after an empty batch that has its columns."""

_METADATA = re.compile(r"v?(\d+)[^/]*\.metadata\.json(\.gz)?")


def with_empty_first(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    return chain([pa.RecordBatch.from_pylist([], reader.schema)], reader)


def _read(table: Location, open_reader: Callable[[str], Any]) -> Iterator[pa.RecordBatch]:
    try:
        reader = pa.RecordBatchReader.from_stream(open_reader(str(table).partition("?")[0]))
        for rows in with_empty_first(reader):  # Arrow can neither filter views nor write them to Parquet
            yield rows.cast(pa.schema(field.with_type(_without_views(field.type)) for field in rows.schema))
    except UserError:
        raise
    except Exception as error:  # these libraries have no common base class for their errors
        raise UserError(f"Cannot read {table}: {str(error).strip().splitlines()[0]}") from None


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_without_views(kind.value_type))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def _delta(uri: str) -> Any:
    return optional("deltalake", "delta", "A Delta table").DeltaTable(uri).scan()


def _iceberg(uri: str) -> Any:
    tables = optional("pyiceberg.table", "iceberg", "An Iceberg table")
    return tables.StaticTable.from_metadata(uri).scan().to_arrow_batch_reader()


def lake_reader(source: str) -> Batches | None:
    """None unless the path is such a table's folder, or one of an Iceberg table's files of metadata."""
    root = Location(source)
    if _METADATA.fullmatch(root.name):
        return partial(_read, root, _iceberg)
    if not root.is_folder():
        return None
    if (root / "_delta_log").is_folder() and (root / "_delta_log").files():
        return partial(_read, root, _delta)
    names = (root / "metadata").files() if (root / "metadata").is_folder() else ()
    versions = {int(found[1]): name for name in names if (found := _METADATA.fullmatch(name))}
    return partial(_read, root / "metadata" / versions[max(versions)], _iceberg) if versions else None
