"""Numbers, booleans and dates as people write them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DATE_TYPE = pa.timestamp("us")
_GAPS = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"])
_TRUTHS = pa.array(["false", "true", "no", "yes", "0", "1"])
_NAMED_MONTHS = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"]
_TIMES = ["", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p"]


class BadValue(Exception):
    """A value that its column cannot hold. `problem` follows the column's name in a sentence."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def without_gaps(text: pa.Array) -> pa.Array:
    """Null for the words that stand for a missing value."""
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _GAPS), None, text)


def _floats(text: pa.Array) -> pa.Array:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:  # older Arrow refuses what overflows
        return pa.array([word and float(word) for word in text.to_pylist()], pa.float64())


def _numbers(text: pa.Array, point: str, grouping: str) -> pa.Array:
    if point == ".":
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    marks = f"[{grouping}' \u00a0\u202f]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({marks}\d{{3}})+)"
    pattern = rf"(?i)^[+-]?(({whole}([{point}]\d*)?|[{point}]\d+)(e[+-]?\d+)?|inf|infinity)$"
    text = pc.replace_substring(text, "−", "-")
    digits = pc.replace_substring_regex(
        pc.if_else(pc.match_substring_regex(text, pattern), text, None), marks, ""
    )
    return _floats(pc.replace_substring(digits, point, "."))


def _booleans(text: pa.Array) -> pa.Array:
    return pa.array([False, True] * 3).take(pc.index_in(pc.utf8_lower(text), _TRUTHS))


def _dates(text: pa.Array, order: str) -> pa.Array:
    import pandas as pd

    distinct = text.unique()
    distinct = distinct.filter(pc.match_substring_regex(distinct, r"^\w+[-/. ]+\w+[-/., ]+\d+"))
    words = distinct.to_pandas()
    dates = pd.to_datetime(words, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    words = words.str.replace(r"[-/., ]+", " ", regex=True)
    for form in (day + time for day in [f"{order} %Y", f"{order} %y", *_NAMED_MONTHS] for time in _TIMES):
        if (left := dates.isna()).any():
            dates[left] = pd.to_datetime(words[left], format=form, errors="coerce", utc=True).dt.as_unit("us")
    return pa.array(dates).cast(DATE_TYPE).take(pc.index_in(text, distinct))


READERS: dict[str, dict[str, Callable[[pa.Array], pa.Array]]] = {
    "number": {
        ".": partial(_numbers, point=".", grouping=","),
        ",": partial(_numbers, point=",", grouping="."),
    },
    "boolean": {"": _booleans},
    "date": {"dmy": partial(_dates, order="%d %m"), "mdy": partial(_dates, order="%m %d")},
}
_FLAGS = {"number": "--decimal . or --decimal ,", "date": "--dates dmy or --dates mdy"}


def parse(text: pa.Array, kind: str, usual: str | None) -> tuple[pa.Array, str | None]:
    """The values of a text column, and their spelling if they can be read in only one.

    `usual` settles values such as 1,234 or 01/02/2024, which are otherwise refused.
    """
    text = without_gaps(pc.utf8_trim_whitespace(text))
    if kind == "number" and pc.all(pc.ascii_is_decimal(text)).as_py():  # digits alone prove no spelling
        return _floats(text), usual
    readings = {}
    for spelling in sorted(READERS[kind], key=lambda spelling: spelling != usual):
        readings[spelling] = READERS[kind][spelling](text)
        if spelling == usual and readings[spelling].null_count == text.null_count:
            return readings[spelling], usual
    whole = {spelling: v for spelling, v in readings.items() if v.null_count == text.null_count}
    if not whole:
        best = min(readings.values(), key=lambda values: values.null_count)
        row = int(np.argmax(pc.and_(best.is_null(), text.is_valid())))
        raise BadValue(
            row, f"holds {text[row].as_py()!r}, which is not a {kind} like its other values. Mend it."
        )
    (spelling, first), *others = whole.items()
    if not others:
        return first, spelling or None
    differ = np.flatnonzero(pc.not_equal(first, others[0][1]).fill_null(False))
    if len(differ) == 0 or (kind == "number" and not pc.any(pc.match_substring(text, ",")).as_py()):
        return first, None
    row = int(differ[0])
    raise BadValue(row, f"holds {text[row].as_py()!r}, which can be read in two ways. Add {_FLAGS[kind]}")
