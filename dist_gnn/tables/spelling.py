"""Numbers, booleans and dates as people write them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import shown

DATE_TYPE = pa.timestamp("us")
_GAPS = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"])
_TRUTHS = pa.array(["false", "true", "no", "yes", "0", "1"])
_NAMED_MONTHS = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"]
_TIMES = ["", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p"]
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LIKE_A_DATE = rf"(?i)^(\d{{1,4}}|{_MONTH})[-/. ]+(\d\d?|{_MONTH})[-/., ]+\d{{1,4}}($|[ T,])"


class BadValue(Exception):
    """A value that its column cannot hold.

    `problem` follows the column's name in a sentence. `flags` of `partition` would help; {} is the column.
    """

    def __init__(self, row: int, problem: str, flags: str = "") -> None:
        self.row = row
        self.problem = problem
        self.flags = flags


def refuse(wrong: pa.Array | np.ndarray, problem: Callable[[int], str], flags: str = "") -> None:
    """Raise for the first row that is wrong."""
    if wrong.any() if isinstance(wrong, np.ndarray) else wrong.true_count:
        row = int(np.argmax(wrong if isinstance(wrong, np.ndarray) else wrong.fill_null(False)))
        raise BadValue(row, problem(row), flags)


def without_gaps(text: pa.Array) -> pa.Array:
    """Trimmed, and null for the words that stand for a missing value."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _GAPS), None, text)


def plain_numbers(text: pa.Array) -> pa.Array | None:
    """The quick case: all are written as a program writes them."""
    try:
        text[:16].cast(pa.float64())  # a cast that fails is slow, so most fail here
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _floats(text: pa.Array) -> pa.Array:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:  # older Arrow refuses what overflows
        return pa.array([word and float(word) for word in text.to_pylist()], pa.float64())


def _numbers(text: pa.Array, point: str, grouping: str) -> pa.Array:
    if point == "." and (numbers := plain_numbers(text)) is not None:
        return numbers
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
    distinct = distinct.filter(pc.match_substring_regex(distinct, _LIKE_A_DATE))
    if not len(distinct):
        return pa.nulls(len(text), DATE_TYPE)
    words = pc.replace_substring_regex(distinct, " UTC$", "").to_pandas()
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
_PLAIN_FORMS = {"number": "1234.5", "date": "2024-01-31"}
_NAMES = {
    ".": "with a decimal point",
    ",": "with a decimal comma",
    "dmy": "with the day first",
    "mdy": "with the month first",
}


def _readings(words: pa.Array, kind: str) -> list[pa.Array]:
    return [read(words) for read in READERS[kind].values()]


def readable(words: pa.Array, kind: str) -> int:
    """How many of them are of this kind, in any spelling."""
    first, *others = READERS[kind].values()
    left = words.filter(first(words).is_null())
    for read in others:
        left = left.filter(read(left).is_null())
    return len(words) - len(left)


def proven_spelling(words: pa.Array, kind: str) -> str | None:
    """The spelling that some of them need: 2,5 needs a decimal comma, and 1,250 proves nothing."""
    if kind == "number" and not pc.any(pc.match_substring_regex(words, "[.,]")).as_py():
        return None
    first, second = (values.is_valid() for values in _readings(words, kind))
    needing = [pc.and_not(first, second).true_count, pc.and_not(second, first).true_count]
    return list(READERS[kind])[needing[1] > needing[0]] if any(needing) else None


def read_values(words: pa.Array, kind: str, spelling: str | None) -> pa.Array:
    """Null for what is not of this kind. No value depends on another.

    A known spelling binds. Without one, a value that can be read in two ways is null too. The exception is
    1.250, which has a decimal point.
    """
    if spelling or kind == "boolean":
        return READERS[kind][spelling or ""](words)
    if kind == "number" and (numbers := plain_numbers(words)) is not None:
        return numbers
    first, second = _readings(words, kind)
    ambiguous = pc.not_equal(first, second).fill_null(False)
    if kind == "number":
        ambiguous = pc.and_(ambiguous, pc.match_substring(words, ","))
    return pc.if_else(ambiguous, None, pc.coalesce(first, second))


def parse(text: pa.Array, kind: str, spelling: str | None) -> pa.Array:
    """As `read_values`, but each value must be of this kind, or a gap."""
    if kind == "number" and spelling != "," and (numbers := plain_numbers(text)) is not None:
        return numbers
    words = without_gaps(text)
    values = read_values(words, kind, spelling)
    if values.null_count == words.null_count:
        return values
    row = int(np.argmax(pc.and_(values.is_null(), words.is_valid())))
    holds = f"holds {shown(words[row].as_py())}, which"
    if not readable(words[row : row + 1], kind):
        raise BadValue(row, f"{holds} is not a {kind} like its other values. Mend it.", "--categorical {}")
    if spelling:
        raise BadValue(row, f"{holds} is not a {kind} {_NAMES[spelling]}, as this column's are. Mend it.")
    raise BadValue(row, f"{holds} can be read in two ways. Write it like {_PLAIN_FORMS[kind]}.", _FLAGS[kind])
