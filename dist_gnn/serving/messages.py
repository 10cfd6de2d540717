"""Requests and answers, and the tables that they stand for."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from dist_gnn.columns import plain
from dist_gnn.errors import UserError
from dist_gnn.inference.questions import Column

MAX_NODES, MAX_EDGES = 1000, 100_000
MAX_CONTAINERS = 4 * MAX_EDGES
_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)', re.DOTALL)
Rows = list[dict[str, Any]]


class Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", title="Request")

    nodes: Rows = Field(
        default=[],
        max_length=MAX_NODES,
        description="New nodes: raw rows of the node table, keyed by column name.",
        examples=[[{"id": "new", "features": [0.5, 1.5]}]],
    )
    edges: Rows = Field(
        default=[],
        max_length=MAX_EDGES,
        description="Their edges, to stored nodes and to each other.",
        examples=[[{"src": "new", "dst": "stored"}]],
    )
    pairs: Rows = Field(
        default=[],
        max_length=MAX_NODES,
        description="For tasks on edges: the src and dst to score.",
        examples=[[]],
    )


class Answer(BaseModel):
    classes: list[Any] = Field(description="In the order of `scores`.")
    predictions: Rows = Field(description="In the order of the request: `id`, `label` and `scores`.")


def has_too_many_containers(body: bytes) -> bool:
    """Objects and lists are counted before any is built."""
    count = sum(map(body.count, b"{["))
    for text in _TEXT.finditer(body):
        if count <= MAX_CONTAINERS:
            break
        count -= sum(map(text[0].count, b"{["))
    return count > MAX_CONTAINERS


def _as_text(value: Any, is_number: bool) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if is_number and isinstance(value, float) and math.isfinite(value):
        sign, digits, exponent = Decimal(repr(value)).as_tuple()  # the same under either decimal mark
        return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
    return json.dumps(int(value) if is_number and isinstance(value, bool) else value)


def _as_array(values: list[Any], is_number: bool) -> pa.Array:
    """Values of mixed types become text, which reads as each of them would alone."""
    kinds = {type(value) for value in values if value is not None}
    if len(kinds) <= 1 or (is_number and kinds == {int, float}):
        with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
            return pa.array(values)
    return pa.array([_as_text(value, is_number) for value in values], pa.string())


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (
        isinstance(value, list) and not {dict, list}.isdisjoint(map(type, value))
    )


def values_of(rows: Rows, field: str, columns: Sequence[Column]) -> list[list[Any]]:
    """Each column's values. Each row is judged alone, and fields that the model does not read are ignored."""
    known = {plain(name) for column in columns for name in column.names}
    name_of = cache(plain)
    found: list[list[Any]] = [[] for _ in columns]
    for place, row in enumerate(rows):
        pairs = [(name, value) for key, value in row.items() if (name := name_of(key)) in known]
        if len(given := dict(pairs)) < len(pairs):
            raise UserError(f"{field}[{place}] has a field twice, in different letter case. Keep one.")
        for column, values in zip(columns, found, strict=True):
            sent = next((each for each in map(name_of, column.names) if each in given), None)
            if sent is None and column.default is None:
                raise UserError(f"{field}[{place}] has no {column.names[0]!r}. Add it; null is a gap.")
            values.append(column.default if sent is None else given[sent])
            if _is_nested(values[-1]):
                raise UserError(f"{field}[{place}]: {column.names[0]!r} is nested. Send a value or a list.")
    return found


def as_table(values: list[list[Any]], columns: Sequence[Column]) -> pa.Table | None:
    if not values[0]:
        return None
    return pa.table({c.names[0]: _as_array(own, c.is_number) for c, own in zip(columns, values, strict=True)})
