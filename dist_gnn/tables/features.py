"""Feature columns: telling what each holds, and turning it into its stored form."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.columns import Feature, Kind, plain
from dist_gnn.errors import UserError
from dist_gnn.tables.source import Chunk, Table
from dist_gnn.tables.spelling import DATE_TYPE, READERS, BadValue, is_text, parse, without_gaps
from dist_gnn.tables.values import as_integers, as_text, refuse, undone

log = logging.getLogger("dist_gnn")

_SAMPLE = 10_000


def is_list(column: pa.Array) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(column: pa.Array) -> bool:
    return (
        pa.types.is_integer(column.type)
        or pa.types.is_floating(column.type)
        or pa.types.is_decimal(column.type)
    )


def _is_date(column: pa.Array) -> bool:
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def _stored_type(feature: Feature) -> pa.DataType:
    """Of all but lists."""
    return {
        "number": pa.float32() if feature.halved else pa.float64(),
        "boolean": pa.bool_(),
        "date": DATE_TYPE,
        "category": pa.string(),
    }[feature.kind]


def _lists(column: pa.Array) -> pa.Array:
    """A column of lists, from lists or from text such as `[1, 2]` or `1 2`."""
    if is_text(column):
        return pc.split_pattern_regex(pc.utf8_trim(without_gaps(column), "[]{}() \n"), r"[,;|\s]+")
    if not is_list(column):
        raise BadValue(0, f"holds {column[0].as_py()!r}, but a list of numbers is needed.")
    return column


def _as_matrix(column: pa.Array, feature: Feature) -> np.ndarray:
    column = _lists(column)
    lengths = pc.list_value_length(column)
    refuse(
        pc.not_equal(lengths, feature.width),
        lambda row: (
            f"holds {lengths[row]} numbers instead of {feature.width}. Give every row {feature.width}."
        ),
    )
    present = np.flatnonzero(column.is_valid())
    if feature.as_is:
        refuse(column.is_null(), lambda _: f"is empty. Give every row {feature.width} numbers.")
    flat = undone(column.flatten())
    if not (is_text(flat) or _is_number(flat) or pa.types.is_boolean(flat.type)):
        raise BadValue(0, f"holds lists of {flat.type}, but lists of numbers are needed.")
    try:
        flat = parse(flat, "number", ".")[0] if is_text(flat) else flat
    except BadValue as bad:
        raise BadValue(int(present[bad.row // feature.width]), bad.problem) from None
    values = flat.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(-1, feature.width)
    if len(values) < len(column):
        values, given = np.full((len(column), feature.width), np.nan, np.float32), values
        values[present] = given
    with np.errstate(over="ignore"):
        stored = values.astype(np.float16) if feature.halved else values
    wrong = ~np.isfinite(stored) if feature.as_is else np.isinf(stored)
    refuse(
        wrong.any(axis=1),
        lambda row: f"holds {values[row][wrong[row]][0]}, which is not a finite {stored.dtype}. Replace it.",
    )
    return stored


def list_array(matrix: np.ndarray) -> pa.Array:
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * np.int32(matrix.shape[1])
    return pa.ListArray.from_arrays(offsets, pa.array(matrix.reshape(-1)))


def as_feature(column: pa.Array, feature: Feature) -> pa.Array:
    """A user's column in its stored type."""
    column = undone(column)
    if feature.kind == "list":
        return pa.FixedSizeListArray.from_arrays(_as_matrix(column, feature).reshape(-1), feature.width)
    if feature.kind == "category":
        text = as_text(column)  # 3 is one category, whether it came as 3 or as 3.0
        return pc.coalesce(as_integers(text).cast(pa.string()), text)
    typed = {"number": _is_number(column), "date": _is_date(column)}.get(feature.kind, False)
    if not typed and not (pa.types.is_boolean(column.type) and feature.kind != "date"):
        column = parse(as_text(column), feature.kind, feature.spelling)[0]
    stored = column.cast(_stored_type(feature), safe=False)
    if feature.kind == "number":
        infinite = pc.is_inf(stored.cast(pa.float32(), safe=False))
        refuse(
            infinite, lambda row: f"holds {column[row]}, which is not finite. Replace it, or leave it empty."
        )
        return pc.if_else(pc.is_nan(stored), None, stored)
    return stored


def converted(chunk: Chunk, name: str, feature: Feature) -> pa.Array:
    with chunk.column(name) as column:
        return as_feature(column, feature)


def _kind_of(name: str, sample: pa.Array, untyped: bool) -> Kind | None:
    if pa.types.is_boolean(sample.type):
        return "boolean"
    if not is_text(sample):
        return (
            "list"
            if is_list(sample)
            else "number"
            if _is_number(sample)
            else "date"
            if _is_date(sample)
            else None
        )
    words = without_gaps(sample).drop_null()
    listlike = r"^\[[^a-df-zA-DF-Z]+\]$" if plain(name) != "features" else r"^[\[{(]|\d[,;|\s]+[-\d.]"
    if 2 * (pc.sum(pc.match_substring_regex(words, listlike)).as_py() or 0) > len(words):
        return "list"
    # A column that is mostly numbers is numbers: a typo in it is reported, not made a category.
    kinds: list[Kind] = ["number", "boolean", "date"] if untyped else ["date"]
    for kind in kinds:
        misses = [read(words).null_count for read in READERS[kind].values()]
        if min(misses) == 0 < len(words) or (kind != "boolean" and 2 * min(misses) < len(words)):
            return kind
    return "category"


def _samples(table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    """The first values of each column that has any."""
    samples: dict[str, pa.Array] = {}
    for chunk in table.chunks(names):
        for name in names:
            values = chunk.columns[name].drop_null()[:_SAMPLE]
            known = samples.get(name)
            if len(values) and known is None:
                samples[name] = values
            elif known is not None and len(known) < _SAMPLE and is_text(known) and known.type == values.type:
                samples[name] = pa.concat_arrays([known, values])[:_SAMPLE]
        if len(samples) == len(names) and all(len(v) >= _SAMPLE or not is_text(v) for v in samples.values()):
            break
    return samples


def describe_features(
    table: Table,
    names: Sequence[str],
    categorical: Collection[str],
    spellings: dict[str, str | None],
    halved: bool,
) -> list[Feature]:
    """What each column holds, judged by its first values. Columns of no use are left out, with a warning."""
    samples = _samples(table, names)
    features, proven = [], {kind: set[str]() for kind in spellings}
    for name in names:
        if name not in samples:
            log.warning("The column %r of %s is empty, so it is left out.", name, table.name)
            continue
        sample = undone(samples[name])
        declared = name in categorical or pa.types.is_dictionary(samples[name].type)
        kind = "category" if declared else _kind_of(name, sample, table.is_untyped(name))
        if kind is None:
            raise UserError(
                f"{table.name}: column {name!r} has the type {sample.type}. Add --exclude {name}."
            )
        if kind == "category" and name not in categorical and 10 <= len(sample) < 1.15 * len(sample.unique()):
            log.warning("The text column %r has nearly a value per row, so it is left out.", name)
            continue
        if kind in proven and is_text(sample):
            with suppress(BadValue):  # reported with its row when the column is read
                proven[kind] |= {spelling for spelling in [parse(sample, kind, None)[1]] if spelling}
        width = max(1, pc.mode(pc.list_value_length(_lists(sample)))[0][0].as_py()) if kind == "list" else 1
        features.append(Feature(name, kind, width, halved=halved and kind in ("list", "number")))
    # One column that can be read in only one way settles the table's others.
    usual = {
        kind: spellings[kind] or (found.pop() if len(found) == 1 else None) for kind, found in proven.items()
    }
    return [replace(feature, spelling=usual.get(feature.kind)) for feature in features]
