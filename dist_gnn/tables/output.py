"""Writing predictions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dist_gnn.errors import UserError
from dist_gnn.files import Location


def _flat(rows: pa.Table) -> pa.Table:
    """For CSV, a list is one cell of JSON."""
    for place, field in enumerate(rows.schema):
        if pa.types.is_list(field.type):
            joined = pc.binary_join(rows[place].cast(pa.list_(pa.string())), ", ")
            rows = rows.set_column(place, field.name, pc.binary_join_element_wise("[", joined, "]", ""))
    return rows


@contextmanager
def table_writer(out: Location, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """A function that adds rows to Parquet, or to CSV for a `.csv` name. The file appears only if whole."""
    if out.is_folder():
        raise UserError(f"{out} is a folder. Give --out a file name, ending in .parquet or .csv.")
    with out.writing() as draft:
        if not out.name.lower().endswith(".csv"):
            with pq.ParquetWriter(draft, schema, use_dictionary=["label"]) as parquet:
                yield parquet.write_table
            return
        with pyarrow.csv.CSVWriter(str(draft), _flat(schema.empty_table()).schema) as text:
            yield lambda rows: text.write_table(_flat(rows))
