"""Statistics for inferring each column's kind and format. The order of rows and files does not matter."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.tables.cells.dates import count_dates
from dist_gnn.tables.cells.lists import BARE_NUMBERS, BRACKETED_NUMBERS, split_numbers
from dist_gnn.tables.cells.parsing import (
    READERS,
    BadValue,
    plain_numbers,
    proven_format,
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
from dist_gnn.tables.schema.distinct import SAMPLE_SIZE, DistinctValues
from dist_gnn.tables.source import Table

_SKETCH_SIZE = 16_384


class Evidence:
    """What one column's values show about its kind and format."""

    def __init__(self) -> None:
        self.example: pa.Array | None = None  # one value
        self.values = 0
        self.words = 0  # values in text, apart from words such as NA
        self.fits = Counter[str]()  # words that are a number, boolean, date, bracketed list or bare list
        self.misfits = dict[str, str]()  # for each kind, a word that is not of that kind
        self.formats = dict[str, str | None]()  # by kind. Rows in another format are refused later
        self.has_points = False  # whether a list without brackets has a decimal point
        self.widths = Counter[int]()
        self.largest = 0.0  # the largest magnitude in any list
        self.has_codes = False  # whether a value has a leading zero, such as 007
        self._distinct = DistinctValues(_SKETCH_SIZE)

    @property
    def is_nearly_unique(self) -> bool:
        """Whether nearly every row has a value that no other row has, as with ids and free text."""
        return 10 <= (self.words or self.values) < 1.15 * self._distinct.count

    @property
    def few_words(self) -> set[str]:
        """All distinct words if they are few, and otherwise none."""
        return self._distinct.sample if self._distinct.count <= SAMPLE_SIZE else set()

    @property
    def usual_width(self) -> int:
        """The commonest length of the column's lists, and at least 1."""
        return max(1, max(self.widths, key=lambda width: (self.widths[width], width)))

    def add(self, column: pa.Array, as_words: bool, closely: bool) -> None:
        """Adds some rows. `as_words` examines them as text, and `closely` also counts distinct numbers."""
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
        """Adds cells as text. `is_written` says that the table holds them as text, so they have a format."""
        numbers = plain_numbers(text)
        if numbers is None:
            words = with_null_words_removed(text).drop_null()
            self._classify(words)
        else:
            is_null = pc.is_nan(numbers)
            words = text.filter(pc.invert(is_null)) if is_null.true_count else text
            self.fits["number"] += len(words)
            self.fits["boolean"] += pc.is_in(words, pa.array(["0", "1"])).true_count
        self.words += len(words)
        if is_written:
            for kind, form in (("number", "number"), ("date", "likely date")):
                if self.fits[form] and not self.formats.get(kind):
                    self.formats[kind] = proven_format(words, kind)
        if closely or numbers is None:
            distinct = text.unique()
            self._distinct.add(distinct)
            self.has_codes |= pc.match_substring_regex(distinct, r"^0\d").true_count > 0

    def _classify(self, words: pa.Array) -> None:
        """Counts the words that fit each kind, and keeps a word that does not."""
        others = {kind: unreadable(words, kind) for kind in ("number", "boolean")}
        self.fits.update({kind: len(words) - len(rest) for kind, rest in others.items()})
        others["date"] = unreadable(words, "date") if len(others["number"]) else words
        if len(others["date"]) < len(words):
            self.fits.update(count_dates(words.filter(pc.invert(pc.is_in(words, others["date"])))))
        self.misfits = {kind: rest[0].as_py() for kind, rest in others.items() if len(rest)} | self.misfits
        bracketed, bare = (
            pc.match_substring_regex(words, pattern) for pattern in (BRACKETED_NUMBERS, BARE_NUMBERS)
        )
        self.fits.update({"bracketed": bracketed.true_count, "bare": bare.true_count})
        if bracketed.true_count or bare.true_count:
            self._add_lists(split_numbers(words.filter(pc.or_(bracketed, bare))))
            self.has_points |= pc.match_substring(words.filter(bare), ".").true_count > 0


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
    """Each column's evidence, from one pass that ends early if the columns' types settle their kinds.

    Distinct numbers are counted only in the columns named in `closely`, and in typed text.
    """
    if not names:
        return {}
    by_column = {name: Evidence() for name in names}
    typed = {name for name in names if _is_judged_by_type(table, name)}
    for chunk in table.chunks(names):
        for name, evidence in by_column.items():
            if name not in typed or not evidence.values:
                is_close = name in closely or not table.is_untyped(name)
                evidence.add(chunk.columns[name], as_words=name not in typed, closely=is_close)
        if len(typed) == len(by_column) and all(evidence.values for evidence in by_column.values()):
            break
    return by_column


def usual_format(evidence: Sequence[Evidence], kind: str) -> str | None:
    """The format that a table's columns of this kind prove. None if they prove none, or disagree."""
    columns = [column for column in evidence if 2 * column.fits[kind] > column.words]
    proven = {column.formats.get(kind) for column in columns} - {None}
    return proven.pop() if len(proven) == 1 else None


def written_format(table: Table, name: str, kind: str) -> str | None:
    """The format of a column's numbers or dates. Reading stops at the first chunk that proves one."""
    if _is_judged_by_type(table, name):
        return None
    for chunk in table.chunks([name]):
        column = decoded(chunk.columns[name])
        if is_text(column) and (text_format := proven_format(with_null_words_removed(column), kind)):
            return text_format
    return None


def format_of_new_rows(table: Table, name: str, kind: str, known: str | None) -> str | None:
    """The format of a column in a later table, given the format `known` from the graph's first table.

    A spreadsheet may have saved the later file in another format. That format is taken only if it reads
    every row, and no row has another meaning in the known format.
    """
    if kind not in ("number", "date") or not table.is_untyped(name):
        return known
    possible = list(READERS[kind])
    for chunk in table.chunks([name]):
        if is_text(column := decoded(chunk.columns[name])):
            words = with_null_words_removed(column).drop_null()
            as_known = read_values(words, kind, known)
            readings = {text_format: read_values(words, kind, text_format) for text_format in possible}
            possible = [
                text_format
                for text_format, values in readings.items()
                if not values.null_count and not pc.not_equal(values, as_known).true_count
            ]
    if len(possible) == 1:
        return possible[0]
    if possible or known:
        return known
    return next(iter(READERS[kind]))  # no format fits every row, so some row is refused later
