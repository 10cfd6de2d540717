"""Writing a table of predictions or labels as one Parquet or text file."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dist_gnn.errors import UserError
from dist_gnn.files import Location, reporting
from dist_gnn.tables.cells.labels import label_text

log = logging.getLogger("dist_gnn")

LARGEST_OBJECT = 64 * 10**9  # Arrow uploads at most 10,000 parts of 10 MiB, so stay well below that
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_FORMULA = r"^(?:[\t\r]|\s*[-=+@＝＋－＠])"
_OTHER_FORMATS = re.compile(r"\.(jsonl?|ndjson|xlsx?|feather|arrow|orc|avro|np[yz]|pkl|pt|zip|xz|html?)$")


def _with_lists_as_json(rows: pa.Table) -> pa.Table:
    """Turns each list into one cell of JSON, for a text file."""
    for index, field in enumerate(rows.schema):
        if pa.types.is_list(field.type) and pa.types.is_floating(field.type.value_type):
            joined = pc.binary_join(rows[index].cast(pa.list_(pa.string())), ", ")
            rows = rows.set_column(index, field.name, pc.binary_join_element_wise("[", joined, "]", ""))
        elif pa.types.is_list(field.type):
            rows = rows.set_column(index, field.name, label_text(rows[index].combine_chunks()))
    return rows


def _without_formulas(rows: pa.Table) -> tuple[pa.Table, int]:
    """Puts a ' before text that a spreadsheet would run as a formula.

    Returns the rows, and the number of cells that were changed.
    """
    count = 0
    for index, field in enumerate(rows.schema):
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            text = rows[index].cast(pa.string())
            count += pc.sum(pc.match_substring_regex(text, _FORMULA), min_count=0).as_py()
            rows = rows.set_column(
                index, field.name, pc.replace_substring_regex(text, _FORMULA, r"'\0", max_replacements=1)
            )
    return rows, count


def with_named_scores(rows: pa.Table, classes: Sequence[object]) -> pa.Table:
    """Adds a score column for each class, because a text file has no metadata to name the classes in."""
    if "scores" not in rows.column_names:
        return rows
    scores = pc.list_flatten(rows["scores"]).to_numpy().reshape(len(rows), len(classes)).T
    names = [*rows.column_names, *(f"score_{name}" for name in classes)]
    return pa.Table.from_arrays([*rows.columns, *map(pa.array, scores)], names)


class TableWriter:
    """Writes rows to `target`, in the format that its suffix names. The first `write` fixes the columns."""

    def __init__(self, target: Location, metadata: dict[str, str]) -> None:
        name = Path(target.name.lower())
        self._compression = _COMPRESSIONS.get(name.suffix)
        name = name.with_suffix("") if self._compression else name
        self._separator = _SEPARATORS.get(name.suffix)
        if _OTHER_FORMATS.search(name.name):
            raise UserError(f"Cannot write {target}. End its name in .parquet, .csv or .tsv.")
        self._target = target.resolved()
        self._escaped_cells = 0
        self._metadata = metadata
        self._drafts: list[Path] = []
        self._all_drafts = ExitStack()
        self._open_file = ExitStack()
        self._writer: Any = None
        self.rows = 0

    @contextmanager
    def writing(self, scratch: Path) -> Iterator[None]:
        """The rows written in this block reach the target when the block ends. If it fails, none do."""
        self._staging = scratch
        with reporting("write", self._target), self._all_drafts:
            with self._open_file:
                self._start_file()  # so that an unwritable target fails before the work is done
                yield
            for number, draft in reversed(list(enumerate(self._drafts[1:], 2))):
                self._file(number).upload(draft)
        if len(self._drafts) > 1:
            log.warning("The rows are too many for one object. They go on in %s, and so on.", self._file(2))
        if self._escaped_cells:
            log.warning(
                "%s cell(s) of %s begin like a formula, so they got a leading ' that keeps them text in a "
                "spreadsheet. A .parquet file has them exactly as given.",
                f"{self._escaped_cells:,}",
                self._target,
            )

    def _file(self, number: int) -> Location:
        """Where the file with this number goes, when the rows are too many for one object."""
        stem, dot, suffixes = self._target.name.partition(".")
        return self._target.parent / f"{stem}-{number}-of-{len(self._drafts)}{dot}{suffixes}"

    def _start_file(self) -> None:
        self._open_file.close()
        if self._drafts:
            self._drafts.append(self._staging / f"rows-{len(self._drafts)}")
        else:
            self._drafts.append(self._all_drafts.enter_context(self._target.writing(self._staging)))
        self._writer = None

    def _new_writer(self, schema: pa.Schema) -> Any:
        path = str(self._drafts[-1])
        if self._separator is None:
            return pq.ParquetWriter(path, schema, use_dictionary=["label"])
        stream = self._open_file.enter_context(pa.output_stream(path, self._compression))
        options = pyarrow.csv.WriteOptions(delimiter=self._separator)
        return pyarrow.csv.CSVWriter(stream, schema, write_options=options)

    def write(self, rows: pa.Table) -> None:
        if not self._target.is_local and self._drafts[-1].stat().st_size > LARGEST_OBJECT:
            self._start_file()
        if self._separator:
            rows = _with_lists_as_json(with_named_scores(rows, json.loads(self._metadata["classes"])))
            rows, escaped = _without_formulas(rows)
            self._escaped_cells += escaped
        else:
            rows = rows.replace_schema_metadata(self._metadata)
        if self._writer is None:
            self._writer = self._open_file.enter_context(closing(self._new_writer(rows.schema)))
        self._writer.write_table(rows)
        self.rows += len(rows)
