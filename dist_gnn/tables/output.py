"""Writing predictions."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dist_gnn.tables.labels import label_text


def _flat(rows: pa.Table) -> pa.Table:
    """For CSV, a list is one cell of JSON."""
    for place, field in enumerate(rows.schema):
        if pa.types.is_list(field.type) and pa.types.is_floating(field.type.value_type):
            joined = pc.binary_join(rows[place].cast(pa.list_(pa.string())), ", ")
            rows = rows.set_column(place, field.name, pc.binary_join_element_wise("[", joined, "]", ""))
        elif pa.types.is_list(field.type):
            rows = rows.set_column(place, field.name, label_text(rows[place]))
    return rows


class TableWriter:
    """Parquet or CSV, with the columns of the first rows that it is given."""

    def __init__(self, path: Path, as_csv: bool, metadata: dict[str, str]) -> None:
        path.touch()  # fails before the work, if it is to fail
        self._path, self._as_csv, self._metadata, self.rows = str(path), as_csv, metadata, 0
        self._writer: Any = None

    def write(self, rows: pa.Table) -> None:
        rows = _flat(rows) if self._as_csv else rows.replace_schema_metadata(self._metadata)
        if self._writer is None and self._as_csv:
            self._writer = pyarrow.csv.CSVWriter(self._path, rows.schema)
        elif self._writer is None:
            self._writer = pq.ParquetWriter(self._path, rows.schema, use_dictionary=["label"])
        self._writer.write_table(rows)
        self.rows += len(rows)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
