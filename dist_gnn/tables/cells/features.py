"""Turning a feature column into its stored form."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import shown
from dist_gnn.tables.cells.dates import DATE_TYPE
from dist_gnn.tables.cells.lists import split_numbers
from dist_gnn.tables.cells.parsing import BadValue, parse, refuse
from dist_gnn.tables.cells.text_model import embedded
from dist_gnn.tables.cells.values import (
    as_integers,
    as_kind,
    as_text,
    decoded,
    expanded,
    is_list,
    is_number,
    is_spark_vector,
    is_text,
    widths,
    without_nulls,
)
from dist_gnn.tables.schema.definition import Feature


def _as_matrix(column: pa.Array, feature: Feature) -> np.ndarray:
    """A column of lists as a matrix in the feature's stored type, with NaN for an empty cell."""
    column = split_numbers(column) if is_text(column) else column
    if not (is_list(column) or is_spark_vector(column)):
        raise BadValue(0, f"holds {shown(column[0].as_py())}, but a list of numbers is needed.")
    lengths = widths(column)
    refuse(
        pc.not_equal(lengths, feature.width) if lengths.null_count else lengths.to_numpy() != feature.width,
        lambda row: f"holds {lengths[row]} numbers instead of {feature.width}. Give every row as many.",
        "--exclude {}",
    )
    present = np.flatnonzero(column.is_valid()) if column.null_count else np.arange(len(column))
    if feature.as_is and column.null_count:
        refuse(column.is_null(), lambda _: f"is empty. Give every row {feature.width} numbers.")
    flat = decoded((column if is_list(column) else expanded(column)).flatten())
    if not (is_text(flat) or is_number(flat) or pa.types.is_boolean(flat.type)):
        raise BadValue(0, f"holds lists of {flat.type}, but lists of numbers are needed.", "--exclude {}")
    try:
        flat = parse(flat, "number", ".") if is_text(flat) else flat
    except BadValue as bad:
        raise BadValue(int(present[bad.row // feature.width]), bad.problem, "--exclude {}") from None
    flat = flat if pa.types.is_floating(flat.type) else flat.cast(pa.float64(), safe=False)
    with np.errstate(over="ignore"):
        values = flat.to_numpy(zero_copy_only=False).astype(
            np.float64 if feature.doubled else np.float32, copy=False
        )
    values = values.reshape(-1, feature.width)
    if len(values) < len(column):
        given = values
        values = np.full((len(column), feature.width), np.nan, values.dtype)
        values[present] = given
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float16 if feature.halved else np.float32, copy=False)
    wrong = ~np.isfinite(narrow) if feature.as_is else np.isinf(narrow)
    refuse(
        wrong.any(axis=1),
        lambda row: f"holds {values[row][wrong[row]][0]}, which is not a finite {narrow.dtype}. Replace it.",
    )
    return values if feature.doubled else narrow


def as_feature(column: pa.Array, feature: Feature) -> pa.Array:
    """A user's column in its stored type."""
    column = decoded(column)
    if feature.rewrite and is_text(column):
        column = pc.replace_substring_regex(column, *feature.rewrite)
    if feature.kind == "list":
        return pa.FixedSizeListArray.from_arrays(_as_matrix(column, feature).reshape(-1), feature.width)
    if feature.kind == "text":
        if is_list(column):  # of categories, such as a film's genres
            column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
        text = without_nulls(as_text(column))
        if feature.text_model is None:
            return text
        return pa.FixedSizeListArray.from_arrays(embedded(text, feature).reshape(-1), feature.width)
    if feature.kind == "category":
        text = as_text(column) if feature.rewrite else without_nulls(as_text(column))
        return pc.coalesce(as_integers(text).cast(pa.string()), text)  # 3 and 3.0 are one category
    values = as_kind(column, feature.kind, feature.spelling)
    if feature.kind != "number":
        return values.cast(DATE_TYPE if feature.kind == "date" else pa.bool_(), safe=False)
    stored = values.cast(pa.float32() if feature.halved else pa.float64(), safe=False)
    infinite = pc.is_inf(stored.cast(pa.float32(), safe=False))
    refuse(infinite, lambda row: f"holds {values[row]}, which is not finite. Replace it, or leave it empty.")
    return pc.if_else(pc.is_nan(stored), None, stored)


def null_column(feature: Feature, rows: int) -> pa.Array:
    """The stored column of nodes that no table describes."""
    if feature.as_is:
        zeros = np.zeros(rows * feature.width, np.float16 if feature.halved else np.float32)
        return pa.FixedSizeListArray.from_arrays(zeros, feature.width)
    return as_feature(pa.nulls(rows, pa.string()), feature)


def sort_keys(columns: Sequence[pa.Array]) -> np.ndarray:
    """A matrix whose rows sort as the rows of these stored columns do. A null sorts first."""
    keys = [np.empty((len(columns[0]), 0))]
    for column in columns:
        if is_list(column):
            values = column.flatten().to_numpy(zero_copy_only=False).astype(np.float64)
            keys.append(np.nan_to_num(values, nan=-np.inf).reshape(len(column), -1 if len(column) else 0))
        else:
            positions = pc.rank(column, tiebreaker="dense").to_numpy()
            keys.append(np.where(column.is_valid(), positions, 0)[:, None])
    return np.hstack(keys)
