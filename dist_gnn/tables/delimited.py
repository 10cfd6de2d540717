"""Delimited text. We find the header by the column that it must name; DuckDB reads the rows."""

import csv
import glob
import gzip
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.columns import plain
from dist_gnn.errors import UserError, listed
from dist_gnn.tables.database import connect

_SEPARATORS = ",;\t| "
_LINES_SEARCHED = 100
_COMMENTS = ("#", "%")


@dataclass(frozen=True)
class Layout:
    separator: str
    skip: int  # lines before the first row
    names: list[str]


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _widest(line: str) -> tuple[str, list[str]]:
    splits = [(separator, _cells(line, separator)) for separator in _SEPARATORS]
    best = max(splits[:-1], key=lambda split: len(split[1]))
    return best if len(best[1]) > 1 else max(splits, key=lambda split: len(split[1]))  # spaces come last


def _expand(header: Sequence[str], count: int, name: str) -> list[str]:
    """Names for `count` columns; `...` stands for as many as are left."""
    names = list(header)
    if "..." in names and count >= len(names) - 1:
        at = names.index("...")
        names[at : at + 1] = [f"column{at + i}" for i in range(count - len(names) + 1)]
    if len(names) != count:
        raise UserError(f"{name} has {count} columns, but the header given names {listed(header)}.")
    return names


def find_layout(
    path: Path, name: str, required: Sequence[str], header: Sequence[str] | None
) -> Layout | None:
    """Where the rows start and what their columns are called; None for a file without any text."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = [line.rstrip("\n") for line in islice(file, _LINES_SEARCHED)]
    except (UnicodeError, OSError, EOFError) as error:
        raise UserError(f"{name} is neither Parquet nor UTF-8 text ({error}). Save it as either.") from error
    csv.field_size_limit(2**31 - 1)
    filled = [i for i, line in enumerate(lines) if line.strip(_SEPARATORS)]
    if not filled:
        return None
    uncommented = [i for i in filled if not lines[i].startswith(_COMMENTS)]
    if header is None:
        for i in uncommented:
            for separator in _SEPARATORS:
                cells = _cells(lines[i], separator)
                # A title may hold the word too; with spaces, only the rows below can tell.
                below = [len(_cells(lines[j], separator)) for j in uncommented if j > i][:2]
                fits = separator != " " or all(count == len(cells) for count in below)
                if fits and {plain(word) for word in required} <= set(map(plain, cells)):
                    return Layout(separator, i + 1, cells)
    if not uncommented:
        return None
    first = uncommented[0]
    separator, cells = _widest(lines[first])
    if header is None and len(required) == len(cells) and all(re.fullmatch(r"-?\d+", cell) for cell in cells):
        header = required  # a bare list of ids or of edges, as SNAP publishes them
    if header is None:
        first = max(uncommented[:5], key=lambda i: len(_widest(lines[i])[1]))
        separator, cells = _widest(lines[first])
        return Layout(separator, first + 1, cells)
    return Layout(separator, first, _expand(header, len(cells), name))


def read_rows(path: Path, name: str, layout: Layout, folder: Path) -> Iterator[list[pa.Array]]:
    """Batches of columns of trimmed text, null where empty, without the empty rows."""
    # Rows of any length are let through, with null only for a missing cell: a line of spaces is no error.
    query = """FROM read_csv($path, auto_detect = false, header = false, columns = $columns,
        delim = $separator, skip = $skip, quote = '"', escape = '"', nullstr = $null, null_padding = true,
        strict_mode = false, parallel = false, hive_partitioning = false, buffer_size = 8000000,
        max_line_size = 4000000)"""
    values = {
        "path": glob.escape(str(path)),
        "columns": {f"c{i}": "VARCHAR" for i in range(len(layout.names) + 1)},
        "null": "\x01",
        "separator": layout.separator,
        "skip": layout.skip,
    }
    rows = max(2048, min(1 << 18, (4 << 20) // len(layout.names)))
    try:
        with connect(folder, 1 << 30) as database:
            first_row = 1
            for batch in database.sql(query, params=values).to_arrow_reader(rows):
                columns = [pc.utf8_trim_whitespace(column) for column in batch.columns]
                columns = [pc.if_else(pc.equal(column, ""), None, column) for column in columns]
                filled = pc.coalesce(*columns).is_valid()
                ragged = pc.or_(batch.columns[-2].is_null(), columns[-1].is_valid()).filter(filled)
                if (row := pc.index(ragged, True).as_py()) >= 0:
                    cells = [
                        cell
                        for cell in batch.filter(filled)[row : row + 1].to_pylist()[0].values()
                        if cell is not None
                    ]
                    raise UserError(
                        f"{name}, row {first_row + row} ({listed(cells, 3)}) has "
                        f"{'more' if len(cells) > len(layout.names) else 'fewer'} "
                        f"cells than the header's {len(layout.names)}. "
                        f"Mend it, or quote cells that hold {layout.separator!r}."
                    )
                first_row += len(ragged)
                yield (
                    columns[:-1]
                    if len(ragged) == len(batch)
                    else [column.filter(filled) for column in columns[:-1]]
                )
    except (duckdb.Error, OSError) as error:
        cause = re.split(r"Possible (?:fixes|Solution)|\n\s*file ?=", str(error))[0].split("Error: ", 1)[-1]
        lines = "; ".join(line.strip()[:200] for line in cause.splitlines() if line.strip())
        raise UserError(
            f"Cannot read {name}: {lines}. Mend that line, and save the file as UTF-8."
        ) from error
