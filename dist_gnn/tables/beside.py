"""A matrix of features beside a table. Each row of the matrix belongs to the table's row in that place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.cells.values import list_array
from dist_gnn.tables.formats.matrices import ArrayMatrix, Matrix, NpyMatrix, batch_rows
from dist_gnn.tables.formats.pieces import Copy, Piece, Reader
from dist_gnn.tables.schema.definition import plain
from dist_gnn.tables.schema.file import MATRIX_COLUMN, SchemaFile

FEATURES_TYPE = pa.list_(pa.float32())


@dataclass(frozen=True)
class Beside:
    """A table, and the matrix that is read as its column `features`."""

    source: Any
    matrix: str | np.ndarray  # a path or URI, or the array itself


def with_matrices(schema: SchemaFile) -> SchemaFile:
    """The schema, with each matrix of features moved into its table. Databases must be copied first."""
    sections: dict[str, dict[str, Any]] = {"nodes": dict(schema.nodes), "edges": dict(schema.edges)}
    for section, tables in sections.items():
        for name, entry in tables.items():
            if entry.matrix is None:
                continue
            if isinstance(entry.table, Copy) and "order by" not in " ".join(
                (entry.sql or "").lower().split()
            ):
                raise UserError(
                    f"The table of {section}.{name} has no order of rows, so a matrix cannot lie beside it. "
                    "Use `sql` with ORDER BY, or give the ids as a file."
                )
            tables[name] = entry.model_copy(
                update={"table": Beside(entry.table, entry.matrix), "matrix": None}
            )
    return schema.model_copy(update=sections)


def feature_lists(values: np.ndarray) -> pa.Array:
    """Some rows of a matrix as a column of features."""
    with np.errstate(over="ignore"):  # an infinity is refused later, with its row
        return list_array(np.ascontiguousarray(values, np.float32))


def _read_beside(
    read: Reader, matrix_place: int, matrix: Matrix, rows: range, places: list[int]
) -> Iterator[list[pa.Array]]:
    if matrix_place not in places:
        yield from read(places)
        return
    table_places = [place for place in places if place != matrix_place] or [0]
    size = batch_rows(matrix.width)
    start = rows.start
    for arrays in read(table_places):
        done = 0
        for values in matrix.batches(range(start, start + len(arrays[0])), size):
            slices = (array.slice(done, len(values)) for array in arrays)
            columns = dict(zip(table_places, slices, strict=True)) | {matrix_place: feature_lists(values)}
            yield [columns[place] for place in places]
            done += len(values)
        start += done


def _piece_beside(piece: Piece, matrix: Matrix, rows: range) -> Piece:
    def beside(read: Reader, rows: range) -> Reader:
        return partial(_read_beside, read, len(piece.columns), matrix, rows)

    def divide(most: int) -> Iterator[tuple[Reader, int]]:
        start = rows.start
        for smaller in replace(piece, rows=len(rows)).divided(most):
            yield beside(smaller.read, range(start, start + smaller.rows)), smaller.rows
            start += smaller.rows

    untyped: list[Any] = [None] * len(piece.columns)
    return replace(
        piece,
        name=f"{piece.name} with {matrix.name}",
        columns=[*piece.columns, MATRIX_COLUMN],
        types=[*(piece.types or untyped), FEATURES_TYPE],
        read=beside(piece.read, rows),
        rows=len(rows),
        divide=divide,
    )


def _exact_rows(piece: Piece) -> int:
    return sum(len(arrays[0]) for arrays in piece.read([0])) if piece.types is None else piece.rows


def pieces_beside(pieces: Sequence[Piece], given: str | np.ndarray, table_name: str) -> list[Piece]:
    """A table's pieces, each with its rows of the matrix as one more column."""
    matrix: Matrix
    matrix = NpyMatrix.open(Location(given)) if isinstance(given, str) else ArrayMatrix("the matrix", given)
    if any(MATRIX_COLUMN in map(plain, piece.columns) for piece in pieces):
        raise UserError(
            f"{table_name} has a column {MATRIX_COLUMN!r}, and {matrix.name} would be another. "
            "Rename the column, or leave out the matrix."
        )
    starts = [0, *accumulate(map(_exact_rows, pieces))]
    if starts[-1] != matrix.rows:
        raise UserError(
            f"{matrix.name} has {matrix.rows:,} rows, but {table_name} has {starts[-1]:,}. "
            "Give the matrix one row for each row of the table, in the same order."
        )
    return [
        _piece_beside(piece, matrix, range(start, stop))
        for piece, start, stop in zip(pieces, starts, starts[1:], strict=False)
    ]
