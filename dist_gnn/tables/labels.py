"""Labels. They travel as text, a list of them as JSON, until their type is known."""

import json
import re

import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.tables.features import is_list
from dist_gnn.tables.spelling import is_text, without_gaps
from dist_gnn.tables.values import as_integers, as_text, refuse, undone

_ITEM = re.compile(
    r"""("(?:[^"\\]|\\.)*")|'([^']*)'|([^\s,\[\]]+)"""
)  # as JSON, Python and NumPy print lists


def label_text(column: pa.Array) -> pa.Array:
    if not is_list(column):
        return as_text(column)
    return pa.array(
        [None if row is None else json.dumps(row, default=str) for row in column.to_pylist()], pa.string()
    )


def _items(text: pa.Array) -> pa.Array:
    def read(row: str) -> list[str]:
        return [
            json.loads(quoted) if quoted else single or bare for quoted, single, bare in _ITEM.findall(row)
        ]

    distinct = text.unique().drop_null()
    lists = pa.array(
        [read(row) if row.startswith("[") else [row] for row in distinct.to_pylist()], pa.list_(pa.string())
    )
    return lists.take(pc.index_in(text, distinct))


class LabelType:
    """Watches labels pass, and finds the type that they all fit."""

    def __init__(self, untyped: bool) -> None:
        self._untyped, self._lists = untyped, False
        self._seen: set[pa.DataType] = set()

    def watch(self, column: pa.Array) -> pa.Array:
        column, text = undone(column), label_text(column)
        if is_list(column) or (self._untyped and pc.all(pc.match_substring_regex(text, r"^\[.*\]$")).as_py()):
            self._lists, rows = True, _items(text)
            refuse(
                pa.array([len(set(row or ())) < len(row or ()) for row in rows.to_pylist()]),
                lambda row: (
                    f"repeats a label in {text[row]}. List the classes' names, not a 0 or 1 for each."
                ),
            )
            self._note(column.flatten() if is_list(column) else rows.flatten())
        else:
            self._note(column)
        return text

    def _note(self, column: pa.Array) -> None:
        column, text = undone(column), as_text(column)
        distinct = without_gaps(text.unique()).drop_null()
        if pa.types.is_boolean(column.type):
            self._seen.add(pa.bool_())
        elif is_text(column) and not self._untyped:
            self._seen |= {pa.string()} if text.null_count < len(text) else set()
        elif len(distinct):
            coded = pc.any(pc.match_substring_regex(distinct, r"^0\d")).as_py()
            numeric = not coded and labels_like(distinct, pa.float64()).null_count == 0
            whole = as_integers(distinct).null_count == 0
            self._seen.add(pa.int64() if whole else pa.float64() if numeric else pa.string())

    @property
    def type(self) -> pa.DataType:
        seen = {pa.float64()} if self._seen == {pa.int64(), pa.float64()} else self._seen
        each = next(iter(seen)) if len(seen) == 1 else pa.string()
        return pa.list_(each) if self._lists else each


def labels_like(text: pa.Array, label_type: pa.DataType) -> pa.Array:
    """Labels in a graph's type; null where that type cannot hold one."""
    if pa.types.is_list(label_type):
        rows = _items(text)
        return pa.ListArray.from_arrays(
            rows.offsets, labels_like(rows.values, label_type.value_type), mask=rows.is_null()
        )
    if pa.types.is_integer(label_type):
        return as_integers(text)
    if pa.types.is_floating(label_type):
        fits = pc.match_substring_regex(text, r"^[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$")
        return pc.replace_substring(pc.if_else(fits, text, None), ",", ".").cast(pa.float64())
    if pa.types.is_boolean(label_type):
        return pa.array([False, True] * 2).take(
            pc.index_in(pc.utf8_lower(text), pa.array(["false", "true", "0", "1"]))
        )
    return text
