"""Requests and answers, and the tables that they stand for."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

import pyarrow as pa
from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dist_gnn.columns import plain
from dist_gnn.errors import UserError
from dist_gnn.tables.pieces import ROW_NUMBER, SAVED_INDEX
from dist_gnn.tasks.new_rows import RowReader
from dist_gnn.tasks.questions import Inputs, Unit

MAX_NODES = 1000
MAX_EDGES = 100_000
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


def _has_too_many_containers(body: bytes) -> bool:
    """Objects and lists are counted before any is built."""
    count = sum(map(body.count, b"{["))
    for text in _TEXT.finditer(body):
        if count <= MAX_CONTAINERS:
            break
        count -= sum(map(text[0].count, b"{["))
    return count > MAX_CONTAINERS


def _parsed(body: bytes) -> Asked:
    if _has_too_many_containers(body):
        raise HTTPException(413, f"The body has over {MAX_CONTAINERS:,} objects and lists. Send fewer rows.")
    try:
        return Asked.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        status = {"json_invalid": 400, "too_long": 413}.get(problem["type"], 422)
        place = ".".join(map(str, problem["loc"]))[:100] or "body"
        raise HTTPException(status, f"{place}: {problem['msg']}") from None


@dataclass(frozen=True)
class _Column:
    names: tuple[str, ...]  # a row may use any of them
    is_number: bool = False
    default: float | None = None  # if it may be left out


def _columns(rows: RowReader, unit: Unit) -> dict[str, list[_Column]]:
    """The columns that are read from each field of a request. The ids come first."""
    stored_names = rows.manifest.node_roles.names | rows.manifest.edge_roles.names

    def names(role: str) -> tuple[str, ...]:
        own = stored_names.get(role, role)
        return (role,) if own in (ROW_NUMBER, SAVED_INDEX) else (own, role)

    nodes = [_Column(names(role)) for role in unit.node_roles]
    nodes += [_Column((each.name,), each.kind == "number") for each in rows.encoder.features]
    pairs = [_Column(names("src")), _Column(names("dst"))]
    edges = [*pairs, _Column(names("weight"), is_number=True, default=1)]
    if rows.spec.edge_width:
        edges.append(_Column(("features",)))
    if rows.pair_width:
        pairs.append(_Column(("features",)))
    return {"nodes": nodes, "edges": edges, "pairs": pairs}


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


def _values_of(rows: Rows, field: str, columns: Sequence[_Column]) -> list[list[Any]]:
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


def _as_table(values: list[list[Any]], columns: Sequence[_Column]) -> pa.Table | None:
    if not values[0]:
        return None
    return pa.table({c.names[0]: _as_array(own, c.is_number) for c, own in zip(columns, values, strict=True)})


@dataclass(frozen=True)
class ParsedRequest:
    inputs: Inputs
    keys: dict[str, list[Any]]  # the ids that the answer repeats, as they were sent

    def reply(self, predictions: pa.Table, classes: list[Any]) -> str:
        rows = predictions.to_pylist()
        for name, sent in self.keys.items():
            for row, value in zip(rows, sent, strict=False):
                if row.get(name) == str(value):  # 7 stays a number beside "a"
                    row[name] = value
        return Answer(classes=classes, predictions=rows).model_dump_json()


class RequestParser:
    def __init__(self, rows: RowReader, unit: Unit) -> None:
        self._columns = _columns(rows, unit)

    def parse(self, body: bytes) -> ParsedRequest:
        asked = _parsed(body)
        if not asked.nodes and not asked.pairs:
            raise UserError("nodes is empty. Send at least one row.")
        values = {
            field: _values_of(getattr(asked, field), field, own) for field, own in self._columns.items()
        }
        tables: dict[str, Any] = {
            field: _as_table(values[field], own) for field, own in self._columns.items()
        }
        if asked.pairs:
            sources, destinations, *_ = values["pairs"]
            return ParsedRequest(Inputs(**tables), {"src": sources, "dst": destinations})
        ids, *_ = values["nodes"]
        return ParsedRequest(Inputs(**tables), {"id": ids})
