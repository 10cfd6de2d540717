"""Where a text file's rows start, and what their columns are called."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dist_gnn.errors import UserError, listed
from dist_gnn.tables.schema.definition import plain

log = logging.getLogger("dist_gnn")

LINES_SEARCHED = 100
_SEPARATORS = ",;\t| "
_COMMENT = re.compile(r"[#%]+ *")
_JSON_START = re.compile(r'\[?\s*{\s*"')
_NUMBER = re.compile(r"[+-]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """How a text file is cut into rows and named columns."""

    separator: str
    skip: int  # lines before the first row
    names: list[str]
    has_header: bool = True
    is_quoted: bool = True  # otherwise a quote is a letter like any other


class _FirstLines:
    """The first lines of a file, each of which can be tried as a header or as a row."""

    def __init__(self, lines: list[str]) -> None:
        csv.field_size_limit(2**31 - 1)
        self.lines = lines
        self.filled = [i for i, line in enumerate(lines) if line.strip(_SEPARATORS + "\n")]
        self.uncommented = [i for i in self.filled if not _COMMENT.match(lines[i])]

    def as_header(self, line: int, separator: str) -> Layout:
        """The layout if this line is the header. A quoted name may go on over several lines."""
        lines = (text.strip(" \n") + "\n" for text in self.lines[line:])
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        names = [cell.strip() for cell in next(reader)]
        return Layout(separator, line + reader.line_num, names)

    def cells(self, line: int, separator: str) -> list[str]:
        return self.as_header(line, separator).names

    def widest(self, line: int) -> Layout:
        """The layout that cuts this line into most cells. Spaces count only where nothing else does."""
        *others, by_spaces = (self.as_header(line, separator) for separator in _SEPARATORS)
        best = max(others, key=lambda layout: len(layout.names))
        return by_spaces if len(best.names) == 1 < len(by_spaces.names) else best

    def possible_headers(self) -> Iterator[Layout]:
        """Candidate headers: the first line that is no comment, the comments above, then the lines below."""
        first = self.uncommented[0] if self.uncommented else len(self.lines)
        comments = [line for line in reversed(self.filled) if line < first]
        for line in [*self.uncommented[:1], *comments, *self.uncommented[1:]]:
            for separator in _SEPARATORS:
                layout = self.as_header(line, separator)
                names = layout.names
                below = [i for i in self.uncommented if i >= layout.skip][:2]
                if line in comments:
                    bare = _COMMENT.sub("", names[0], 1)
                    readings = [names, [bare, *names[1:]]]
                    if not bare:
                        readings.append(names[1:])
                else:
                    readings = [names]
                # Any sentence may hold a column's name. Only the rows below can tell it from a header.
                is_sure = separator != " " and line not in comments
                for reading in readings:
                    if is_sure or all(len(self.cells(i, separator)) == len(reading) for i in below):
                        yield Layout(separator, layout.skip, reading)

    def looks_like_names(self, line: int, separator: str) -> bool:
        """Whether the line looks like a header: it has no number, but stands above a column of numbers."""
        cells = self.cells(line, separator)
        rows = [self.cells(i, separator) for i in self.filled if i > line]
        if not rows or not all(cells) or any(map(_NUMBER.fullmatch, cells)):
            return False
        return any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=False))

    def first_row(self) -> int | None:
        """Where a file without a header begins. `#a b` may be a row, but `# a b` is a comment."""
        if self.lines[0].startswith("%%MatrixMarket"):  # its first line of numbers gives the sizes
            return self.uncommented[1] if len(self.uncommented) > 1 else None
        rows = [i for i in self.filled if not re.match(r"[#%][\s#%]", self.lines[i] + "\n")]
        if not rows:
            return None
        model = self.widest(self.uncommented[0] if self.uncommented else rows[-1])
        for line in rows:
            if line in self.uncommented:
                return line
            has_row_width = len(self.cells(line, model.separator)) == len(model.names)
            if has_row_width and not self.looks_like_names(line, model.separator):
                return line
        return None


def _expanded(header: Sequence[str], cells: list[str], file: str) -> list[str]:
    """A name for each cell; `...` stands for as many as are left."""
    names = list(header)
    if "..." in names and len(cells) >= len(names) - 1:
        at = names.index("...")
        names[at : at + 1] = [f"column{at + i}" for i in range(len(cells) - len(names) + 1)]
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise UserError(f"{file} has {len(cells)} columns, but the header given names {listed(header)}.")
    return names


def _header_in_file(
    top: _FirstLines, file: str, required: Sequence[str], given: Sequence[str] | None
) -> Layout | None:
    """The layout under the first possible header that names all `required` columns, or None."""
    wanted = set(map(plain, required))
    if not wanted:
        return None
    for layout in top.possible_headers():
        names = set(map(plain, layout.names))
        if not wanted <= names:
            continue
        header_line = layout.skip - 1 - "".join(layout.names).count("\n")
        above = [line for line in top.uncommented if line < header_line]
        if above and given and not names <= set(map(plain, given)):
            continue  # a row of a file without a header, which happens to hold those names
        filled_cells = (sum(map(bool, top.cells(line, layout.separator))) for line in above)
        if len(names) > 1 and len(names) in filled_cells:
            log.warning("%s has its header in line %d. The lines above are skipped.", file, layout.skip)
        return layout
    return None


def find_layout(
    lines: list[str], file: str, required: Sequence[str], given: Sequence[str] | None
) -> Layout | None:
    """Finds a file's layout. The header is the line that names the `required` columns.

    A file without a header gets the `given` names. Returns None if the file has neither a header nor rows.
    """
    top = _FirstLines(lines)
    if not top.filled:
        return None
    start = "".join(line[:20] for line in lines[top.filled[0] :][:3]).lstrip()
    if _JSON_START.match(start):
        raise UserError(f"{file} is JSON. Name it .jsonl if it has an object on each line, or leave it out.")
    if layout := _header_in_file(top, file, required, given):
        return layout
    if (first := top.first_row()) is None:
        return None
    row = top.widest(first)
    are_integers = all(cell.lstrip("-").isdigit() for cell in row.names)
    if given is None and not required and all(map(_NUMBER.fullmatch, row.names)):
        given = ["..."]
    elif given is None and len(required) == len(row.names) and are_integers:
        given = required  # a bare list of ids or of edges, as SNAP publishes them
    if given is None:
        widths = {len(top.cells(line, row.separator)) for line in top.uncommented[:5]}
        if row.separator != " " and widths == {len(row.names)} != {1}:
            return row  # though a cell below may hold more of another separator, as in Comedy|Drama|War
        return max(map(top.widest, top.uncommented[:5] or [first]), key=lambda layout: len(layout.names))
    if len(set(row.names)) < len(row.names) and top.looks_like_names(first, row.separator):
        first = row.skip  # the file's own header cannot tell its columns apart
    elif top.looks_like_names(first, row.separator):
        raise UserError(
            f"Line {first + 1} of {file} looks like a header ({listed(row.names)}), though other names were "
            "given. Use the file's own names, or remove that line."
        )
    return Layout(row.separator, first, _expanded(given, row.names, file), has_header=False)
