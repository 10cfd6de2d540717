"""Feature columns: telling what each holds, and turning it into its stored form."""

import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, shown
from dist_gnn.tables.cells.dates import DATE_TYPE
from dist_gnn.tables.cells.lists import split_numbers
from dist_gnn.tables.cells.parsing import BadValue, parse, refuse
from dist_gnn.tables.cells.text_model import embedded
from dist_gnn.tables.cells.values import (
    MAX_WIDTH,
    as_integers,
    as_kind,
    as_text,
    decoded,
    expanded,
    is_date,
    is_list,
    is_number,
    is_spark_vector,
    is_text,
    twin_warnings,
    widths,
    without_nulls,
)
from dist_gnn.tables.schema.definition import Feature, Kind, plain
from dist_gnn.tables.schema.evidence import Evidence
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

_LARGEST_EXACT_FLOAT32 = 2**24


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


def _kind_of_words(name: str, evidence: Evidence, is_untyped: bool, is_named: bool) -> Kind:
    """The kind of a text column. Mostly numbers means numbers, so that a typo is reported as an error."""

    def mostly(*forms: str) -> bool:
        return 2 * sum(evidence.fits[form] for form in forms) > evidence.words

    def always(form: str) -> bool:
        return evidence.fits[form] == evidence.words > 0

    if mostly("bracketed") or (
        plain(name) == "features" and mostly("bracketed", "bare") and not always("number")
    ):
        return "list"
    # Typed text such as "90210" is a category, unless it would make a category of each row.
    is_measured = always("number") and evidence.is_nearly_unique and not evidence.has_codes
    if (is_untyped and mostly("number")) or (not is_untyped and is_measured):
        return "number"
    if is_untyped and always("boolean"):
        return "boolean"
    if mostly("date") or always("likely date"):
        return "date"
    is_vector = evidence.has_points or name.endswith("[]") or (is_named and evidence.is_nearly_unique)
    return "list" if always("bare") and len(evidence.widths) == 1 and is_vector else "category"


def kind_of_column(table: Table, name: str, evidence: Evidence, is_named: bool) -> Kind:
    """The kind of feature that a column holds. `is_named` says that the user asked for the column."""
    example = evidence.example
    if is_spark_vector(example) or is_list(example):
        items = decoded(example.flatten()) if is_list(example) else example  # type: ignore[union-attr]
        if not is_text(items) or evidence.largest or plain(name) == "features":
            return "list"
    elif is_text(example):
        return _kind_of_words(name, evidence, table.is_untyped(name), is_named)
    elif is_number(example) or is_date(example):
        return "number" if is_number(example) else "date"
    elif table.types(name) == {pa.bool_()}:
        return "boolean"
    kind = ", ".join(map(str, table.types(name)))
    raise UserError(f"{table.name}: column {name!r} has the type {kind}. Add --exclude {name}.")


def describe_features(
    table: Table,
    evidence_by_column: Mapping[str, Evidence],
    *,
    named: Collection[str] = (),
    categorical: Collection[str] = (),
    halved: bool = False,
) -> list[Feature]:
    """Each column's feature, without its format. A useless column is left out, unless it is `named`."""
    features = []
    mixed = {}
    for name, evidence in evidence_by_column.items():
        is_named = name in named or name in categorical
        if not evidence.values and name in named:
            raise UserError(f"The column {name!r} of {table.name} is empty. Take it out of --features.")
        if not evidence.values:
            log.warning("The column %r of %s is empty, so it is left out.", name, table.name)
            continue
        is_declared = name in categorical or any(map(pa.types.is_dictionary, table.types(name)))
        kind = "category" if is_declared else kind_of_column(table, name, evidence, is_named)
        if kind == "category" and evidence.is_nearly_unique and not is_named:
            log.warning(
                "The text column %r has nearly a value per row, so it is left out. "
                "--text reads it as language, and --categorical as categories.",
                name,
            )
            continue
        if kind in ("number", "date") and kind in evidence.misfits:
            mixed[name] = f"{name!r} holds {shown(evidence.misfits[kind])} among {kind}s"
        if kind == "category":
            for warning in twin_warnings(evidence.few_words, f"The column {name!r}"):
                log.warning("%s", warning)
        width = evidence.usual_width if kind == "list" else 1
        if width > MAX_WIDTH:
            raise UserError(f"{table.name}: column {name!r} has over {MAX_WIDTH:,} numbers a row. Use fewer.")
        is_scaled_list = kind == "list" and plain(name) != "features"
        doubled = is_scaled_list and evidence.largest > _LARGEST_EXACT_FLOAT32 and not halved
        features.append(
            Feature(name, kind, width, halved=halved and kind in ("list", "number"), doubled=doubled)
        )
    if len(mixed) > 1:  # a single mixed column is reported with its row, when it is read
        raise UserError(
            f"{table.name} has columns of mixed kinds: {'; '.join(mixed.values())}. "
            f"Mend them. Or add --categorical {','.join(mixed)}"
        )
    return features
