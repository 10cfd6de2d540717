"""Reading labels. Until their type is known, labels are held as text, and a list of labels as JSON."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed, shown
from dist_gnn.tables.cells.lists import LABEL_ITEM, list_items
from dist_gnn.tables.cells.parsing import parse, read_values, refuse, with_null_words_removed
from dist_gnn.tables.cells.values import (
    are_null_keys,
    as_integers,
    as_text,
    composed,
    decoded,
    is_list,
    is_text,
    twin_warnings,
    without_nulls,
)
from dist_gnn.tables.schema.definition import Roles
from dist_gnn.tables.schema.distinct import DistinctValues
from dist_gnn.tables.schema.evidence import Evidence, format_of_new_rows, gather_evidence
from dist_gnn.tables.source import Table

_ONE_HOT = (["0", "1"], ["0.0", "1.0"], ["0.", "1."], ["false", "true"], ["False", "True"])
_NAME_THE_CLASSES = "List the classes' names, not a 0 or 1 for each (one-hot)."


def label_text(column: pa.Array) -> pa.Array:
    """The labels as text. A list of labels becomes JSON."""
    if not is_list(column):
        return as_text(column)
    dump = partial(json.dumps, default=str, ensure_ascii=False)
    return pa.array([None if row is None else dump(row) for row in column.to_pylist()], pa.string())


def _parse_list(label: str) -> list[str]:
    return list_items(label, LABEL_ITEM) if label.startswith("[") else [label]


def _as_lists(text: pa.Array) -> pa.Array:
    """Labels as text, turned into lists. A single label becomes a list of one."""
    distinct = text.unique().drop_null()
    lists = pa.array(map(_parse_list, distinct.to_pylist()), pa.list_(pa.string()))
    return lists.take(pc.index_in(text, distinct))


def _are_numbers(evidence: Evidence, decimal: str | None) -> bool:
    """Whether the labels are numbers, and not codes such as 007, or 1.1 beside 1.10."""
    if evidence.fits["number"] < evidence.words or evidence.has_codes:
        return False
    words = with_null_words_removed(pa.array(sorted(evidence.few_words), pa.string()))
    numbers = read_values(words, "number", decimal).drop_null().to_pylist()
    fractions = [number for number in numbers if number % 1]
    return len(set(fractions)) == len(fractions) and all(map(math.isfinite, numbers))


def _number_text(text: pa.Array, decimal: str | None) -> pa.Array:
    """The numbers written plainly, such as 1234.5. Integers keep all their digits."""
    digits = pc.if_else(pc.match_substring_regex(text, r"^-?\d+$"), text, None)
    return pc.coalesce(digits, as_text(parse(text, "number", decimal)))


class LabelReader:
    """Turns a column's labels into text, and finds the type that they all fit."""

    def __init__(
        self, table: Table, column: str, decimal: str | None, evidence: Evidence | None = None
    ) -> None:
        self._is_untyped = table.is_untyped(column)
        self._are_numbers = False
        self._truths = list[str]()  # how to write true and false, if the labels are only these two
        if self._is_untyped:
            evidence = evidence or gather_evidence(table, [column], closely=[column])[column]
            self._decimal = decimal or evidence.formats.get("number")
            self._are_numbers = _are_numbers(evidence, self._decimal)
            by_lower_case = {word.lower(): word for word in sorted(evidence.few_words, reverse=True)}
            self._truths = list(by_lower_case.values()) if by_lower_case.keys() == {"true", "false"} else []
        self._are_lists = False
        self._are_one_hot = True
        self._types: set[pa.DataType] = set()
        self._distinct = DistinctValues(max_hashes=0)

    def read(self, column: pa.Array) -> pa.Array:
        """One chunk's labels as text. The reader also notes which type they fit."""
        column = decoded(column)
        text = label_text(column)
        if self._is_untyped and is_text(column):
            text = without_nulls(text)
            if self._are_numbers:
                text = _number_text(text, self._decimal)
            if self._truths:
                text = _as_known_classes(text, self._truths)
            column = text
        text = composed(text)
        if is_list(column):
            self._note_lists(text, column.flatten())
        elif self._is_untyped and pc.any(pc.match_substring_regex(text, r"^\[.*\]$")).as_py():
            self._note_lists(text, _as_lists(text).flatten())
        else:
            self._note(column)
        return text

    def _note_lists(self, text: pa.Array, items: pa.Array) -> None:
        self._are_lists = True
        rows = _as_lists(text).to_pylist()
        refuse(
            pa.array([len(set(row or ())) < len(row or ()) for row in rows]),
            lambda row: f"repeats a label in {shown(text[row].as_py())}. {_NAME_THE_CLASSES}",
        )
        self._are_one_hot &= all(row is None or sorted(row) in _ONE_HOT for row in rows)
        self._note(items)

    def _note(self, column: pa.Array) -> None:
        """Notes the distinct values of these single labels, and the narrowest type that holds them."""
        column = decoded(column)
        distinct = as_text(column).unique().drop_null()
        self._distinct.add(distinct)
        words = with_null_words_removed(distinct).drop_null()
        if pa.types.is_boolean(column.type):
            self._types.add(pa.bool_())
        elif is_text(column) and not (self._are_numbers or (self._is_untyped and self._are_lists)):
            if len(distinct):
                self._types.add(pa.string())
        elif len(words) and as_integers(words).null_count == 0:
            self._types.add(pa.int64())
        elif len(words):
            is_code = pc.match_substring_regex(words, r"^0\d").true_count
            is_text_only = is_code or labels_like(words, pa.float64()).null_count
            self._types.add(pa.string() if is_text_only else pa.float64())

    def absorb(self, other: "LabelReader") -> None:
        """Adds what a copy of this reader has noted in other rows."""
        self._are_lists |= other._are_lists
        self._are_one_hot &= other._are_one_hot
        self._types |= other._types
        self._distinct.absorb(other._distinct)

    def finish(self) -> pa.DataType:
        """The type that all labels fit. Call it once all have been read."""
        if self._are_lists and self._are_one_hot and self._distinct.sample:
            raise UserError(f"Every label is a list of a 0 and a 1. {_NAME_THE_CLASSES}")
        types = {pa.float64()} if self._types == {pa.int64(), pa.float64()} else self._types
        item_type = next(iter(types)) if len(types) == 1 else pa.string()
        return pa.list_(item_type) if self._are_lists else item_type

    def warnings(self) -> list[str]:
        """Warnings about labels that are probably not meant as they were read."""
        label_type = self.finish()
        item_type = label_type.value_type if self._are_lists else label_type
        labels = labels_like(pa.array(self._distinct.sample, pa.string()), item_type).drop_null().to_pylist()
        return class_warnings(labels) + twin_warnings(map(str, labels), "The label column")


def class_warnings(labels: Collection[Any]) -> list[str]:
    """Warnings about distinct labels that are unlikely to be meant as classes."""
    null_like = [label for label in labels if label in ("NA", "N/A", "NULL", "null", "NaN", "nan", "None")]
    numbers = sorted(label for label in labels if isinstance(label, int | float))
    if numbers[:2] == [-1, 0] or (numbers[:2] == [-1, 1] and len(numbers) > 2):
        null_like = [-1]
    if not null_like:
        return []
    return [
        f"The label {listed(null_like)} counts as a class of its own. If it means no label, leave it empty."
    ]


def labels_like(text: pa.Array, label_type: pa.DataType) -> pa.Array:
    """Converts labels from text to `label_type`. A label that does not fit becomes null."""
    if pa.types.is_list(label_type):
        rows = _as_lists(text)
        items = labels_like(rows.values, label_type.value_type)
        return pa.ListArray.from_arrays(rows.offsets, items, mask=rows.is_null())
    if pa.types.is_integer(label_type):
        return as_integers(text)
    if pa.types.is_floating(label_type):
        numbers = read_values(text, "number", None)
        return pc.if_else(pc.is_finite(numbers), numbers, None)
    return read_values(text, "boolean", None) if pa.types.is_boolean(label_type) else text


def _as_known_classes(text: pa.Array, classes: Sequence[str]) -> pa.Array:
    """Writes labels as the known classes are written, since spreadsheets change letter case.

    For example, `true` becomes the class `True`, unless `true` is a class itself.
    """
    known = pa.array(classes, pa.string())
    are_booleans = len(classes) == 2 and not read_values(known, "boolean", None).null_count

    def normalized(words: pa.Array) -> list[str]:
        forms = pc.utf8_lower(words)
        if are_booleans:
            forms = pc.coalesce(read_values(words, "boolean", None).cast(pa.string()), forms)
        return forms.to_pylist()

    known_forms = normalized(known)
    counts = Counter(known_forms)
    by_form = {form: name for form, name in zip(known_forms, classes, strict=True) if counts[form] == 1}
    distinct = text.unique().drop_null()
    given = zip(normalized(distinct), distinct.to_pylist(), strict=True)
    names = [by_form.get(form, word) for form, word in given]
    return pa.array(names, pa.string()).take(pc.index_in(text, distinct))


def later_labels(
    table: Table,
    name: str,
    roles: Roles,
    label_type: pa.DataType | None,
    classes: Callable[[], Sequence[str]],
) -> Callable[[pa.Array], pa.Array]:
    """A function that reads a later table's labels as text. They must fit `label_type`, if it is given.

    `classes` returns the graph's classes. It is called only if the labels are text.
    """
    if label_type == pa.string():
        known = classes()
        cleaned = without_nulls if table.is_untyped(name) else decoded
        return lambda column: _as_known_classes(composed(cleaned(label_text(decoded(column)))), known)
    decimal = roles.decimal
    if "number" not in roles.flagged:
        decimal = format_of_new_rows(table, name, "number", decimal)
    reader = LabelReader(table, name, decimal)

    def read(column: pa.Array) -> pa.Array:
        text = reader.read(column)
        labels = labels_like(text, label_type)
        is_wrong = np.asarray(labels.is_null()) & ~are_null_keys(text)
        if is_list(labels):
            with_wrong_item = labels.value_parent_indices().filter(labels.flatten().is_null())
            is_wrong[np.asarray(with_wrong_item)] = True
        problem = f"but the graph's labels are {label_type}. Mend it, or partition again."
        refuse(is_wrong, lambda row: f"holds {shown(text[row].as_py())}, {problem}")
        return label_text(labels)

    return reader.read if label_type is None else read
