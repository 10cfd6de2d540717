"""Reading the rows of delimited text, such as CSV. Only these lines are skipped:

- a line above the header;
- a line with nothing in its cells;
- a repeat of the header, as `cat` leaves.

Arrow reads the cells. It would let an unclosed quote swallow the rows below, so we check the quotes first.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import IO, Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dist_gnn.errors import UserError, listed, shown
from dist_gnn.files import Location
from dist_gnn.tables.formats.header import LINES_SEARCHED, Layout, find_layout
from dist_gnn.tables.formats.pieces import (
    ROW_NUMBER,
    SAVED_INDEX,
    Expected,
    FileFormat,
    Piece,
    column_name,
    second_name,
)
from dist_gnn.tables.schema.definition import plain

# Both count characters.
_BLOCK = 8 << 20
LONGEST_ROW = 16 << 20
_PLAIN_LINE_BYTES = 8  # a low guess, from which a file's rows are estimated
_COMPRESSED_LINE_BYTES = 3
_COMPRESSIONS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh\d1AY", "zstd": rb"\x28\xb5\x2f\xfd"}
_QUOTED = r'"(?:[^"]++|"")*+"'
_QUOTED_BY_SPARK = r'"(?:[^"\\]++|\\[\s\S])*+"'


def _unzipped(file: Location, raw: pa.NativeFile) -> IO[bytes]:
    """The only file in a zip archive."""
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not re.search(r"(^|/)[_.]|/$", name)]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise UserError(f"{file} is a spreadsheet. Save it as CSV or Parquet.")
    if len(names) != 1:
        raise UserError(f"{file} holds {len(names)} files: {listed(names)}. Unzip it, and give one file.")
    return archive.open(names[0])


@contextmanager
def _opened(file: Location) -> Iterator[TextIO]:
    """The file as text, decompressed if its first bytes call for that."""
    try:
        with file.open() as raw:
            start = raw.read(16)
            raw.seek(0)
            if start.startswith(b"SQLite format 3"):
                raise UserError(f"{file} is a SQLite database. Export each table as CSV or Parquet.")
            if start.startswith(b"\x93NUMPY"):
                raise UserError(
                    f"{file} is a matrix, not a table. Give it as --features, beside a table of ids."
                )
            compression = next((name for name, mark in _COMPRESSIONS.items() if re.match(mark, start)), None)
            is_zip = start.startswith(b"PK\x03\x04")
            stream = (
                _unzipped(file, raw) if is_zip else pa.input_stream(raw, compression, buffer_size=1 << 20)
            )
            yield io.TextIOWrapper(stream, "utf-8-sig")
    except UnicodeError as error:
        raise UserError(
            f"{file} is neither Parquet nor UTF-8 text ({error}). Save it as Parquet or UTF-8 CSV."
        ) from error
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise UserError(f"Cannot read {file}: {error}. Export it again.") from error


def _first_lines(file: Location) -> list[str]:
    """The lines in which the header is looked for."""
    with _opened(file) as text:
        lines: list[str] = []
        size = 0
        while len(lines) < LINES_SEARCHED and size < LONGEST_ROW and (line := text.readline(LONGEST_ROW)):
            lines.append(line)
            size += len(line)
        return lines


class _Quoting:
    """The grammar of rows. A quote opens only at the start of a cell, and closes only at its end."""

    def __init__(self, separator: str, quoted: str) -> None:
        mark = re.escape(separator)
        spaces = "" if separator == " " else " \t".replace(separator, "")
        pad = f"[{spaces}]*+" if spaces else ""
        self.cell = rf'{pad}(?:{quoted}{pad}|(?!")[^{mark}\n]*+)'
        unpadded = rf'(?:{quoted}|[^"{mark}\n{spaces}][^{mark}\n]*+(?<![\n{spaces}])|)'
        self.rows, self._unpadded_rows = (
            re.compile(rf"(?:{cell}(?:{mark}{cell})*+\n)*+") for cell in (self.cell, unpadded)
        )
        self._cells = re.compile(rf"({self.cell})([{mark}\n])")
        self._uses_backslashes = quoted == _QUOTED_BY_SPARK

    def whole_rows(self, text: str) -> tuple[int, bool]:
        """Where the well-formed rows end, and whether Arrow can read them without `standard`."""
        unpadded = self._unpadded_rows.match(text).end()  # type: ignore[union-attr]
        end = self.rows.match(text, unpadded).end()  # type: ignore[union-attr]
        return end, end == unpadded and not self._uses_backslashes

    def standard(self, text: str) -> str:
        """Removes the spaces around cells, and turns escaped quotes into doubled ones."""

        def rewrite(match: re.Match[str]) -> str:
            cell = match[1].strip(" \t")
            if self._uses_backslashes and cell.startswith('"'):
                cell = re.sub(r'\\(["\\])', lambda escape: escape[1].replace('"', '""'), cell)
            return cell + match[2]

        return self._cells.sub(rewrite, text)


def _is_quoted(file: Location, layout: Layout) -> bool:
    """Whether quotes enclose cells. They do not in the tab-separated text of IMDb and many databases.

    In such a file, each line with a quote is a whole row, and some quotes enclose no cell.
    """
    if layout.separator != "\t":
        return True
    grammars = [_Quoting("\t", quoted).rows for quoted in (_QUOTED, _QUOTED_BY_SPARK)]
    has_stray_quote = False
    with _opened(file) as source:
        for _ in range(layout.skip):
            source.readline()
        while text := source.read(_BLOCK) + source.readline(LONGEST_ROW):
            if '"' not in text:
                continue
            for line in text.split("\n"):
                if '"' in line and line.count("\t") != len(layout.names) - 1:
                    return True
                if '"' in line and not has_stray_quote:
                    has_stray_quote = not any(rows.fullmatch(line + "\n") for rows in grammars)
    return not has_stray_quote


def _blocks(file: Location, layout: Layout) -> Iterator[tuple[int, str]]:
    """Whole rows in standard quoting, each block with the number of its first line."""
    quoting, spark_quoting = (_Quoting(layout.separator, quoted) for quoted in (_QUOTED, _QUOTED_BY_SPARK))
    with _opened(file) as source:
        for _ in range(layout.skip):
            source.readline()
        line = layout.skip + 1
        unfinished = ""
        while text := unfinished + (fresh := source.read(_BLOCK) + source.readline(LONGEST_ROW)):
            if not text.endswith("\n"):
                if source.read(1):
                    place = line + text.count("\n")
                    raise UserError(
                        f"{file}, line {place} is over {LONGEST_ROW >> 20} MB. Save the table as Parquet."
                    )
                text += "\n"
            end, is_standard = len(text), True
            if layout.is_quoted and '"' in text:
                end, is_standard = quoting.whole_rows(text)
            if end < len(text) and '\\"' in text and spark_quoting.whole_rows(text)[0] > end:
                quoting = spark_quoting
                end, is_standard = quoting.whole_rows(text)
            if end:
                yield line, text[:end] if is_standard else quoting.standard(text[:end])
            elif not fresh or len(text) > LONGEST_ROW:
                raise UserError(
                    f"{file}, line {line} has a quote that is not closed at the end of its cell: "
                    f"{shown(text[: text.index(chr(10))])}. Mend it: a quote inside a quoted cell is doubled."
                )
            line = line + text.count("\n", 0, end)
            unfinished = text[end:]


def _parse(text: str, layout: Layout) -> pa.Table | Any:
    """The text's cells as a table, or else Arrow's record of the first row with too many or too few."""
    ragged = []

    def judge(row: Any) -> str:
        if not row.text.strip(layout.separator + ' \t"'):
            return "skip"
        ragged.append(row)
        return "error"

    data = text.encode()
    names = [str(place) for place in range(len(layout.names))]
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                quote_char='"' if layout.is_quoted else False,
                newlines_in_values=True,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return ragged[0]


def _without_spare_separators(text: str, layout: Layout) -> str:
    """Removes separators after a row's last cell, and spaces that only align the columns."""
    if layout.separator == " ":
        return re.sub(rf"(?m)((?<![^ \n]){_QUOTED})|^ +| +(?= |$)", r"\1", text)
    cell = _Quoting(layout.separator, _QUOTED).cell
    mark = re.escape(layout.separator)
    return re.sub(rf"(?m)^((?:{cell}{mark}){{{len(layout.names) - 1}}}{cell})[{mark} ]*\n", "\\1\n", text)


def _cells(file: Location, layout: Layout, line: int, text: str) -> pa.Table:
    """The cells of a block of rows, which begins at `line`. A ragged row is refused."""
    if not isinstance(parsed := _parse(text, layout), pa.Table):
        text = _without_spare_separators(text, layout)
        parsed = _parse(text, layout)
    if not isinstance(parsed, pa.Table):
        line += text.count("\n", 0, f"\n{text}".find(f"\n{parsed.text}\n"))
        compared = "more" if parsed.actual_columns > len(layout.names) else "fewer"
        raise UserError(
            f"{file}, line {line} has {compared} cells "
            f"than the header's {len(layout.names)}: {shown(parsed.text)}. "
            f"Mend the line, or quote cells that hold {layout.separator!r}."
        )
    if '"' in text and text.count("\n") > len(parsed):
        _refuse_swallowed_rows(file, layout, line, text, parsed)
    return parsed


def _refuse_swallowed_rows(file: Location, layout: Layout, line: int, text: str, cells: pa.Table) -> None:
    """Refuses a cell that looks like several rows. Two stray quotes make one cell of the rows between."""
    separators_per_row = len(layout.names) - 1
    for column in cells.columns:
        breaks = pc.count_substring(column, "\n")
        marks = pc.count_substring(column, layout.separator)
        fits = pc.and_(pc.equal(marks, pc.multiply(breaks, separators_per_row)), pc.greater(marks, 3))
        for cell in column.filter(fits).to_pylist():
            inner = cell.split("\n")[1:-1]
            if inner and all(row.count(layout.separator) == separators_per_row for row in inner):
                line += text.count("\n", 0, text.find('"' + cell.replace('"', '""')))
                raise UserError(
                    f"{file}, line {line} opens a quote that takes in {len(inner) + 1} more lines, which "
                    "look like rows. Close the quote. If the lines are one cell, save the table as Parquet."
                )


def _are_empty_or_header(columns: list[pa.Array], names: list[str]) -> pa.Array:
    """Which rows have nothing in their cells, or repeat the header."""
    is_empty = pc.coalesce(*columns).is_null()
    if len(columns) == 1 or not pc.equal(columns[-1], names[-1]).true_count:
        return is_empty
    holds_name = (pc.equal(column.fill_null(""), name) for column, name in zip(columns, names, strict=True))
    return pc.or_(is_empty, reduce(pc.and_, holds_name))


def _read_cells(file: Location, layout: Layout, ids: Collection[int]) -> Iterator[list[pa.Array]]:
    """Batches of columns of trimmed text, null where empty. Quoted `ids` keep their spaces."""
    for line, text in _blocks(file, layout):
        if text.isspace():
            continue
        has_quotes = layout.is_quoted and '"' in text
        columns = []
        for place, chunks in enumerate(_cells(file, layout, line, text).columns):
            column = chunks.combine_chunks()
            column = column if has_quotes and place in ids else pc.utf8_trim_whitespace(column)
            is_empty = pc.equal(column, "")
            columns.append(pc.if_else(is_empty, None, column) if is_empty.true_count else column)
        skipped = _are_empty_or_header(columns, layout.names)
        yield [column.filter(pc.invert(skipped)) for column in columns] if skipped.true_count else columns


def _open(file: Location, expected: Expected) -> Piece | None:
    """A text file as a piece, or None if the file has neither a header nor rows."""
    second_names = [name for name in expected.keys if name in map(second_name, expected.keys)]
    in_header = [name for name in expected.keys if name not in (ROW_NUMBER, SAVED_INDEX, *second_names)]
    if (layout := find_layout(_first_lines(file), str(file), in_header, expected.header)) is None:
        return None
    layout = replace(layout, is_quoted=_is_quoted(file, layout))
    names = list(map(column_name, layout.names))
    for place, name in enumerate(names):
        if name in names[:place] and plain(second_name(name)) in map(plain, second_names):
            names[place] = second_name(name)
    ids = [place for place, name in enumerate(names) if plain(name) in map(plain, expected.keys)]

    def read(places: list[int]) -> Iterator[list[pa.Array]]:
        for columns in _read_cells(file, layout, ids):
            yield [columns[place] for place in places]

    is_compressed = file.name.endswith((".gz", ".bz2", ".zst", ".zip"))
    rows = file.info().size // (_COMPRESSED_LINE_BYTES if is_compressed else _PLAIN_LINE_BYTES)
    return Piece(str(file), names, None, read, rows, has_header=layout.has_header)


FORMAT = FileFormat((".csv", ".tsv"), _open)
