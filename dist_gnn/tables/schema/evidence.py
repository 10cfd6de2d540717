"""Statistics for inferring each column's kind and spelling. The order of rows and files does not matter."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.tables.cells.dates import count_dates
from dist_gnn.tables.cells.parsing import (
    READERS,
    BadValue,
    plain_numbers,
    proven_spelling,
    read_values,
    unreadable,
    with_null_words_removed,
)
from dist_gnn.tables.cells.values import (
    as_text,
    decoded,
    is_list,
    is_number,
    is_spark_vector,
    is_text,
    widths,
)
from dist_gnn.tables.source import Table

_SKETCH_SIZE = 16_384
_MAX_KEPT_WORDS = 1000
_ITEM = r"([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-?inf|nan|null|none)"
_BRACKETED = rf"(?i)^[\[{{(]\s*{_ITEM}([,;|\s]+{_ITEM})*[,\s]*[\]}})]$"
_BARE = rf"(?i)^{_ITEM}([,;|\s]+{_ITEM})+$"


def split_lists(text: pa.Array) -> pa.Array:
    """The items of text such as `[1, 2]`, `{1,2}` or `1 2`."""
    return pc.split_pattern_regex(pc.utf8_trim(with_null_words_removed(text), "[]{}(), \n"), r"[,;|\s]+")


class Evidence:
    """What one column's values show about its kind and spelling."""

    def __init__(self) -> None:
        self.example: pa.Array | None = None  # one value
        self.values = 0
        self.words = 0  # values in text, apart from those that stand for a gap
        self.fits = Counter[str]()  # words that are a number, boolean, date, bracketed list or bare list
        self.misfits = dict[str, str]()  # for each kind, a word that is not of that kind
        self.formats = dict[str, str | None]()  # by kind. Rows in another spelling are refused later
        self.has_points = False  # whether a list without brackets has a decimal point
        self.widths = Counter[int]()
        self.largest = 0.0  # the largest magnitude in any list
        self.few: set[str] | None = set()  # the distinct words, unless they are many
        self.has_codes = False  # whether a value has a leading zero, such as 007
        self._hashes = np.empty(0, np.uint64)  # the smallest hashes of the distinct values

    @property
    def is_nearly_unique(self) -> bool:
        distinct = len(self._hashes)
        if distinct == _SKETCH_SIZE:
            distinct = int(_SKETCH_SIZE * 2.0**64 / float(self._hashes[-1]))
        return 10 <= (self.words or self.values) < 1.15 * distinct

    def add(self, column: pa.Array, as_words: bool, closely: bool) -> None:
        """Adds some rows. Distinct numbers are counted only with `closely`."""
        column = decoded(column).drop_null()
        if not len(column):
            return
        self.values += len(column)
        if self.example is None or is_text(self.example):
            self.example = column.take([0])
        if is_list(column) or is_spark_vector(column):
            self._add_lists(column)
        elif as_words:
            with suppress(BadValue):  # reported with its row when the column is read
                self._add_text(as_text(column).drop_null(), is_text(column), closely)

    def _add_lists(self, lists: pa.Array) -> None:
        sizes, counts = widths(lists).drop_null().value_counts().flatten()
        self.widths.update(dict(zip(sizes.to_pylist(), counts.to_pylist(), strict=True)))
        items = decoded(lists.flatten()) if is_list(lists) else lists.field("values").flatten()
        items = plain_numbers(with_null_words_removed(items)) if is_text(items) else items
        if (
            items is not None
            and is_number(items)
            and items.type.bit_width > 16
            and items.type != pa.float32()
        ):
            sizes = pc.abs(items.cast(pa.float64(), safe=False))
            self.largest = max(self.largest, pc.max(sizes).as_py() or 0)

    def _add_text(self, text: pa.Array, is_written: bool, closely: bool) -> None:
        numbers = plain_numbers(text)
        if numbers is None:
            words = with_null_words_removed(text).drop_null()
            self._classify(words)
        else:
            is_gap = pc.is_nan(numbers)
            words = text.filter(pc.invert(is_gap)) if is_gap.true_count else text
            self.fits["number"] += len(words)
            self.fits["boolean"] += pc.is_in(words, pa.array(["0", "1"])).true_count
        self.words += len(words)
        for kind, form in {"number": "number", "date": "likely date"}.items() if is_written else ():
            if self.fits[form] and not self.formats.get(kind):
                self.formats[kind] = proven_spelling(words, kind)
        if closely or numbers is None:
            self._count_distinct(text.unique())

    def _classify(self, words: pa.Array) -> None:
        others = {kind: unreadable(words, kind) for kind in ("number", "boolean")}
        self.fits.update({kind: len(words) - len(rest) for kind, rest in others.items()})
        others["date"] = unreadable(words, "date") if len(others["number"]) else words
        if len(others["date"]) < len(words):
            self.fits.update(count_dates(words.filter(pc.invert(pc.is_in(words, others["date"])))))
        self.misfits = {kind: rest[0].as_py() for kind, rest in others.items() if len(rest)} | self.misfits
        bracketed, bare = (pc.match_substring_regex(words, pattern) for pattern in (_BRACKETED, _BARE))
        self.fits.update({"bracketed": bracketed.true_count, "bare": bare.true_count})
        if bracketed.true_count or bare.true_count:
            self._add_lists(split_lists(words.filter(pc.or_(bracketed, bare))))
            self.has_points |= pc.match_substring(words.filter(bare), ".").true_count > 0

    def _count_distinct(self, distinct: pa.Array) -> None:
        from pandas.util import hash_array

        hashes = hash_array(distinct.to_numpy(zero_copy_only=False), categorize=False)
        self._hashes = np.union1d(self._hashes, np.sort(hashes)[:_SKETCH_SIZE])[:_SKETCH_SIZE]
        self.has_codes |= pc.match_substring_regex(distinct, r"^0\d").true_count > 0
        if self.few is not None:
            self.few = self.few | set(distinct.to_pylist()) if len(self._hashes) <= _MAX_KEPT_WORDS else None


def _is_judged_by_type(table: Table, name: str) -> bool:
    """Whether the type gives the column's kind. Reading can then stop at its first value."""
    if table.is_untyped(name):
        return False
    for kind in table.types(name):
        empty = decoded(pa.nulls(0, kind))
        is_exact_list = is_list(empty) and empty.type.value_type in (pa.float32(), pa.float16(), pa.bool_())
        if (
            is_text(empty)
            or pa.types.is_dictionary(kind)
            or (pa.types.is_nested(empty.type) and not is_exact_list)
        ):
            return False
    return True


def gather_evidence(table: Table, names: Sequence[str], closely: Sequence[str] = ()) -> dict[str, Evidence]:
    """Gathers the evidence in one pass, which ends early if the columns' types settle their kinds."""
    found = {name: Evidence() for name in names}
    typed = {name for name in names if _is_judged_by_type(table, name)}
    for chunk in table.chunks(names) if names else ():
        for name in names:
            if name not in typed or not found[name].values:
                is_close = name in closely or not table.is_untyped(name)
                found[name].add(chunk.columns[name], name not in typed, is_close)
        if len(typed) == len(found) and all(evidence.values for evidence in found.values()):
            break
    return found


def usual_format(evidence: Sequence[Evidence], kind: str) -> str | None:
    """The spelling that a table's columns of this kind prove. None if they prove none, or disagree."""
    of_kind = [each for each in evidence if 2 * each.fits[kind] > each.words]
    proven = {each.formats.get(kind) for each in of_kind} - {None}
    return proven.pop() if len(proven) == 1 else None


def written_format(table: Table, name: str, kind: str) -> str | None:
    """How a column spells numbers or dates. Reading stops at the first value that settles it."""
    for chunk in table.chunks([name]) if not _is_judged_by_type(table, name) else ():
        column = decoded(chunk.columns[name])
        if is_text(column) and (spelling := proven_spelling(with_null_words_removed(column), kind)):
            return spelling
    return None


def spelling_of_new_rows(table: Table, name: str, kind: str, known: str | None) -> str | None:
    """The spelling of a column in a later table, given the spelling that is `known` from the graph's own.

    A spreadsheet may have saved the later file in another spelling. That spelling is taken only if it reads
    every row, and no row has another meaning in the known spelling.
    """
    if kind not in ("number", "date") or not table.is_untyped(name):
        return known
    possible = list(READERS[kind])
    for chunk in table.chunks([name]):
        if is_text(column := decoded(chunk.columns[name])):
            words = with_null_words_removed(column).drop_null()
            alone = read_values(words, kind, known)
            readings = {spelling: read_values(words, kind, spelling) for spelling in possible}
            possible = [
                spelling
                for spelling, values in readings.items()
                if not values.null_count and not pc.not_equal(values, alone).true_count
            ]
    if len(possible) == 1:
        return possible[0]
    return known if possible else known or next(iter(READERS[kind]))  # some row is then refused
