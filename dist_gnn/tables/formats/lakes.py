"""What Delta Lake and Iceberg tables share: a log names their current files, and a library reads those."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

import pyarrow as pa

from dist_gnn.errors import Outage, UserError
from dist_gnn.files import Location
from dist_gnn.tables.formats.pieces import Piece


def with_empty_first(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """The reader's batches after an empty one, so that even a table without rows shows its columns."""
    return chain([pa.RecordBatch.from_pylist([], reader.schema)], reader)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """The type with plain text and bytes. Arrow can neither filter views nor write them to Parquet."""
    if pa.types.is_list(kind):
        return pa.list_(_without_views(kind.value_type))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


@contextmanager
def reading_lake(table: Location) -> Iterator[None]:
    """Reports a failure of the format's library as the user's error."""
    try:
        yield
    except (UserError, Outage):
        raise
    except Exception as error:  # these libraries have no common base class for their errors
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot read {table}: {cause}") from None


@dataclass(frozen=True)
class Lake(ABC):
    """A table at its current snapshot. Each module in `registry.LAKE_FORMATS` finds one with `find_lake`."""

    location: Location

    is_ordered: ClassVar[bool]  # whether every read gives the rows in the same order

    @abstractmethod
    def reader(self) -> pa.RecordBatchReader:
        """The rows, as the format's own library reads them."""

    @abstractmethod
    def piece(self, name: str, keys: Sequence[str]) -> Piece:
        """The table as a piece, for reading it without a copy. The columns `keys` identify a row."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The table's rows, after an empty batch that has its columns."""
        with reading_lake(self.location):
            for rows in with_empty_first(self.reader()):
                fields = (field.with_type(_without_views(field.type)) for field in rows.schema)
                yield rows.cast(pa.schema(fields))
