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
_NULL_WORDS = pa.array(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?", *_ZERO_DATES]
)
_TRUTHS = pa.array(["false", "true", "no", "yes", "0", "1"])


class BadValue(Exception):
    """A value that its column cannot hold.

    `problem` follows the column's name in the message.
    `flags` names flags of `partition` that would help, with {} for the column.
    """

    def __init__(self, row: int, problem: str, flags: str = "") -> None:
        self.row = row
        self.problem = problem
        self.flags = flags


def refuse(wrong: pa.Array | np.ndarray, problem: Callable[[int], str], flags: str = "") -> None:
    """Raises `BadValue` for the first row that is `wrong`. `problem` describes a row, given its number."""
    if not isinstance(wrong, np.ndarray):
        if not wrong.true_count:
            return
        wrong = np.asarray(wrong.fill_null(False))
    if wrong.any():
        row = int(wrong.argmax())
        raise BadValue(row, problem(row), flags)


def with_null_words_removed(text: pa.Array) -> pa.Array:
    """The text trimmed, with null for words such as NA that stand for a missing value."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _NULL_WORDS), None, text)


def plain_numbers(text: pa.Array) -> pa.Array | None:
    """The text as float64 if every value is a plain number such as 1234.5, and otherwise None."""
    try:
        text[:16].cast(pa.float64())  # a cast that fails is slow, so most fail here
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _floats(text: pa.Array) -> pa.Array:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:  # older Arrow refuses what overflows
        return pa.array([None if word is None else float(word) for word in text.to_pylist()], pa.float64())


def _numbers(text: pa.Array, point: str, grouping: str) -> pa.Array:
    """Numbers with this decimal `point` and this `grouping` of thousands. Other text becomes null."""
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


# By kind, and then by format. A reader gives null for text that is not in its format.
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
_FORMAT_NAMES = {
    ".": "with a decimal point",
    ",": "with a decimal comma",
    "dmy": "with the day first",
    "mdy": "with the month first",
    "ymd": "with the year first",
}


def _readings(words: pa.Array, kind: str) -> list[pa.Array]:
    return [read(words) for read in READERS[kind].values()]


def unreadable(words: pa.Array, kind: str) -> pa.Array:
    """The words that are not of this kind in any format."""
    for read in READERS[kind].values():
        words = words.filter(read(words).is_null()) if len(words) else words
    return words


def proven_format(words: pa.Array, kind: str) -> str | None:
    """The format that the words prove, if any: 2,5 needs a decimal comma, but 1,250 proves nothing."""
    if kind == "number" and not pc.any(pc.match_substring_regex(words, "[.,]")).as_py():
        return None
    readings = _readings(words, kind)
    failures = [values.null_count for values in readings]
    best = [
        text_format
        for text_format, count in zip(READERS[kind], failures, strict=True)
        if count == min(failures)
    ]
    is_mixed = min(failures) > pc.coalesce(*readings).null_count  # any choice then refuses the other rows
    return best[0] if len(best) == 1 or is_mixed else None


def read_values(words: pa.Array, kind: str, text_format: str | None) -> pa.Array:
    """Reads each word as a value of this kind, or as null if it is none. No value depends on another.

    If `text_format` is given, only that format is read. Otherwise a word with two readings is null too,
    except that 1.250 is taken to have a decimal point.
    """
    if text_format or kind == "boolean":
        return READERS[kind][text_format or ""](words)
    if kind == "number" and (numbers := plain_numbers(words)) is not None:
        return numbers
    readings = _readings(words, kind)
    first = pc.coalesce(*readings)
    ambiguous = reduce(pc.or_, (pc.not_equal(first, other).fill_null(False) for other in readings[1:]))
    if kind == "number":
        ambiguous = pc.and_(ambiguous, pc.match_substring(words, ","))
    return pc.if_else(ambiguous, None, first)


def parse(text: pa.Array, kind: str, text_format: str | None) -> pa.Array:
    """The text as numbers, booleans or dates. A value that is neither that nor missing raises `BadValue`."""
    if kind == "number" and text_format != "," and (numbers := plain_numbers(text)) is not None:
        return numbers
    words = with_null_words_removed(text)
    values = read_values(words, kind, text_format)
    if values.null_count == words.null_count:
        return values
    row = int(np.argmax(pc.and_(values.is_null(), words.is_valid())))
    holds = f"holds {shown(words[row].as_py())}, which"
    if len(unreadable(words[row : row + 1], kind)):
        raise BadValue(
            row, f"{holds} is not a {kind} like its other values. Mend the cell.", "--categorical {}"
        )
    if text_format:
        raise BadValue(
            row,
            f"{holds} is not a {kind} {_FORMAT_NAMES[text_format]}, as this column's are. Mend the cell.",
        )
    raise BadValue(row, f"{holds} can be read in two ways. Write it like {_PLAIN_FORMS[kind]}.", _FLAGS[kind])
