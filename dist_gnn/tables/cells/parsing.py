"""Numbers, booleans and dates as people write them."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import shown
from dist_gnn.tables.cells.dates import ORDERS, read_dates

_ZERO_DATES = [
    "0000-00-00" + clock for clock in ("", " 00:00", " 00:00:00", " 00:00:00.000", " 00:00:00.000000")
]
_GAPS = pa.array(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?", *_ZERO_DATES]
)
_TRUTHS = pa.array(["false", "true", "no", "yes", "0", "1"])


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


def with_null_words_removed(text: pa.Array) -> pa.Array:
    """Trimmed, and null for the words that stand for a missing value."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _GAPS), None, text)


def plain_numbers(text: pa.Array) -> pa.Array | None:
    """The fast path. Returns None unless all values are plain numbers, such as 1234.5."""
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


READERS: dict[str, dict[str, Callable[[pa.Array], pa.Array]]] = {
    "number": {
        ".": partial(_numbers, point=".", grouping=","),
        ",": partial(_numbers, point=",", grouping="."),
    },
    "boolean": {"": _booleans},
    "date": {order: partial(read_dates, order=order) for order in ORDERS},
}
_FLAGS = {"number": "--decimal . or --decimal ,", "date": "--dates dmy, mdy or ymd"}
_PLAIN_FORMS = {"number": "1234.5", "date": "2024-01-31"}
_NAMES = {
    ".": "with a decimal point",
    ",": "with a decimal comma",
    "dmy": "with the day first",
    "mdy": "with the month first",
    "ymd": "with the year first",
}


def _readings(words: pa.Array, kind: str) -> list[pa.Array]:
    return [read(words) for read in READERS[kind].values()]


def unreadable(words: pa.Array, kind: str) -> pa.Array:
    """The words that are not of this kind in any spelling."""
    for read in READERS[kind].values():
        words = words.filter(read(words).is_null()) if len(words) else words
    return words


def proven_spelling(words: pa.Array, kind: str) -> str | None:
    """The spelling that the words prove, if any: 2,5 needs a decimal comma, but 1,250 proves nothing."""
    if kind == "number" and not pc.any(pc.match_substring_regex(words, "[.,]")).as_py():
        return None
    readings = _readings(words, kind)
    failures = [values.null_count for values in readings]
    best = [
        spelling for spelling, count in zip(READERS[kind], failures, strict=True) if count == min(failures)
    ]
    is_mixed = min(failures) > pc.coalesce(*readings).null_count  # any choice then refuses the other rows
    return best[0] if len(best) == 1 or is_mixed else None


def read_values(words: pa.Array, kind: str, spelling: str | None) -> pa.Array:
    """Reads each word as a value of this kind, or as null if it is none. No value depends on another.

    If `spelling` is given, only that spelling is read. Otherwise a word with two readings is null too,
    except that 1.250 is taken to have a decimal point.
    """
    if spelling or kind == "boolean":
        return READERS[kind][spelling or ""](words)
    if kind == "number" and (numbers := plain_numbers(words)) is not None:
        return numbers
    readings = _readings(words, kind)
    first = pc.coalesce(*readings)
    ambiguous = reduce(pc.or_, (pc.not_equal(first, other).fill_null(False) for other in readings[1:]))
    if kind == "number":
        ambiguous = pc.and_(ambiguous, pc.match_substring(words, ","))
    return pc.if_else(ambiguous, None, first)


def parse(text: pa.Array, kind: str, spelling: str | None) -> pa.Array:
    """As `read_values`, but each value must be of this kind, or a gap."""
    if kind == "number" and spelling != "," and (numbers := plain_numbers(text)) is not None:
        return numbers
    words = with_null_words_removed(text)
    values = read_values(words, kind, spelling)
    if values.null_count == words.null_count:
        return values
    row = int(np.argmax(pc.and_(values.is_null(), words.is_valid())))
    holds = f"holds {shown(words[row].as_py())}, which"
    if len(unreadable(words[row : row + 1], kind)):
        raise BadValue(row, f"{holds} is not a {kind} like its other values. Mend it.", "--categorical {}")
    if spelling:
        raise BadValue(row, f"{holds} is not a {kind} {_NAMES[spelling]}, as this column's are. Mend it.")
    raise BadValue(row, f"{holds} can be read in two ways. Write it like {_PLAIN_FORMS[kind]}.", _FLAGS[kind])
