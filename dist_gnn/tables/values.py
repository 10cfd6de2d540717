"""Turning a column of ids, splits or weights, however it is typed, into its stored form."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.columns import NO_SPLIT, TEST, TRAIN, VAL
from dist_gnn.tables.spelling import BadValue, is_text, parse, without_gaps

_SPLIT_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
_SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "dev"], VAL)


def refuse(wrong: pa.Array | np.ndarray, problem: Callable[[int], str]) -> None:
    """Raise for the first row that is wrong."""
    rows = np.flatnonzero(wrong if isinstance(wrong, np.ndarray) else wrong.fill_null(False))
    if len(rows):
        raise BadValue(int(rows[0]), problem(int(rows[0])))


def undone(column: pa.Array) -> pa.Array:
    """A column without dictionary encoding, and with one type for text."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    return column.cast(pa.string()) if is_text(column) or pa.types.is_null(column.type) else column


def as_text(column: pa.Array) -> pa.Array:
    """Null where empty."""
    column = undone(column)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column.cast(pa.float64()))
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        raise BadValue(0, f"has the type {column.type}. Use numbers or text.") from None
    return pc.if_else(pc.equal(text, ""), None, text)


def as_integers(column: pa.Array) -> pa.Array:
    """Text or int64 as int64: null unless written as a number is, so 7 and 7.0 but not 007."""
    if not is_text(column):
        return column
    try:
        numbers = column.cast(pa.int64())
        if numbers.cast(pa.string()).equals(column):
            return numbers
    except pa.ArrowInvalid:
        pass
    digits = pc.struct_field(pc.extract_regex(column, r"^(?P<n>0|-?[1-9]\d{0,18})(?:[.,]0+)?$"), 0)
    size = pc.utf8_ltrim(digits, "-")
    fits = pc.or_(pc.less(pc.utf8_length(size), 19), pc.less_equal(size, str(2**63 - 1)))
    return pc.if_else(fits, digits, None).cast(pa.int64())


def as_keys(column: pa.Array) -> pa.Array:
    """Ids as int64 or text."""
    column = undone(column)
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        refuse(np.isnan(values), lambda _: "is empty. Every row needs it.")
        refuse(
            (values != np.floor(values)) | (np.abs(values) >= exact),
            lambda row: f"holds {values[row]}, a float that is no exact id. Export ids as integers or text.",
        )
        return column.cast(pa.int64())
    if pa.types.is_integer(column.type) and (pc.max(column).as_py() or 0) < 2**63:
        keys = column.cast(pa.int64())
    else:
        keys = as_text(column)
    if keys.null_count:
        refuse(keys.is_null(), lambda _: "is empty. Every row needs it.")
    return keys


def keys_like(keys: pa.Array, key_type: pa.DataType) -> pa.Array:
    """Keys in another table's type; null where that type cannot hold one."""
    return as_integers(keys) if pa.types.is_integer(key_type) else keys.cast(pa.string())


def as_splits(column: pa.Array) -> np.ndarray:
    words = without_gaps(pc.utf8_lower(pc.utf8_trim_whitespace(as_text(column))))
    places = pc.index_in(words, pa.array(list(_SPLIT_WORDS)))
    refuse(
        pc.and_(words.is_valid(), places.is_null()),
        lambda row: f"holds {column[row].as_py()!r}. A split is train, val, test or empty.",
    )
    return np.array([*_SPLIT_WORDS.values(), NO_SPLIT], np.int8)[places.fill_null(-1).to_numpy()]


def as_weights(column: pa.Array, decimal: str | None) -> np.ndarray:
    column = undone(column)
    if not (is_text(column) or pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
        raise BadValue(0, f"has the type {column.type}. Weights are positive numbers.")
    numbers = (
        parse(column, "number", decimal)[0] if is_text(column) else column.cast(pa.float64(), safe=False)
    )
    weights = numbers.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    refuse(
        ~(np.isfinite(weights) & (weights > 0)),
        lambda row: f"holds {column[row].as_py()!r}. Weights are positive numbers: mend or drop that edge.",
    )
    return weights
