"""Requests and answers, and the tables that they stand for."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from fastapi import HTTPException
from msgspec import Meta
from pydantic import BaseModel, Field

from dist_gnn.errors import UserError, shown, suggestion
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tables.named import by_name
from dist_gnn.tables.pieces import ROW_NUMBER, SAVED_INDEX
from dist_gnn.tables.schema import Roles, plain
from dist_gnn.tasks.new_rows import RowReader
from dist_gnn.tasks.questions import Inputs, Output, Unit

MAX_NODES = 1000
MAX_EDGES = 100_000
MAX_CONTAINERS = 4 * MAX_EDGES
_MOST_NANS = 200_000
_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)', re.DOTALL)
_TEXT_OR_NAN = re.compile(_TEXT.pattern + b"|NaN", re.DOTALL)
Rows = list[dict[str, Any]]


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    """A request. It is checked as it is decoded, so a bad one is refused at its first bad value."""

    nodes: Annotated[
        Rows | dict[str, Rows],
        Meta(
            description="New nodes: raw rows, keyed by column name. Or a list of them for each type's name.",
            examples=[[{"id": "new", "features": [0.5, 1.5]}]],
        ),
    ] = []
    edges: Annotated[
        Rows | dict[str, Rows],
        Meta(
            description="Their edges, to stored nodes and to each other. Or a list for each relation's name.",
            examples=[[{"src": "new", "dst": "stored"}]],
        ),
    ] = []
    ids: Annotated[
        list[int | str | dict[str, Any]],
        Meta(description="Stored nodes to predict, after the new ones. With time, also rows of id and time."),
    ] = []
    pairs: Annotated[Rows, Meta(description="For tasks on edges: the src and dst to score.")] = []
    top: Annotated[
        int | None, Meta(description="For link prediction: so many destinations for each node.")
    ] = None
    at: Annotated[int | float | str | None, Meta(description="In a graph with time: predict as of then.")] = (
        None
    )
    embeddings: Annotated[bool, Meta(description="Add each node's `embedding`.")] = False


REQUEST_SCHEMA = msgspec.json.schema(Asked)["$defs"]["Asked"]
_DECODER = msgspec.json.Decoder(Asked)


class Answer(BaseModel):
    classes: list[Any] = Field(description="In the order of `scores`.")
    predictions: Rows = Field(description="In the order of the request: `id`, `label` and `scores`.")
    warnings: list[str] = Field(default=[], description="Only if there are any.")


def _has_too_many_containers(body: bytes) -> bool:
    """Objects and lists are counted before any is built."""
    count = sum(map(body.count, b"{["))
    for text in _TEXT.finditer(body):
        if count <= MAX_CONTAINERS:
            break
        count -= sum(map(text[0].count, b"{["))
    return count > MAX_CONTAINERS


def _decoded(body: bytes) -> Asked:
    """NaN is not JSON, but Python's json writes a gap so."""
    try:
        return _DECODER.decode(body)
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError) or not 0 < body.count(b"NaN") <= _MOST_NANS:
            raise
    mended = bytearray()
    done = 0
    for found in _TEXT_OR_NAN.finditer(body):
        if found[0] == b"NaN":
            mended += body[done : found.start()] + b"null"
            done = found.end()
    return _DECODER.decode(mended + body[done:])


def _with_place_first(message: str) -> str:
    """From msgspec's "Expected `object`, got `int` - at `$.nodes[0]`"."""
    problem, _, place = message.partition(" - at `$.")
    return f"{place.strip('`')[:100] or 'body'}: {problem[:200]}"


def _parsed(body: bytes) -> Asked:
    if _has_too_many_containers(body):
        raise HTTPException(413, f"The body has over {MAX_CONTAINERS:,} objects and lists. Send fewer rows.")
    try:
        asked = _decoded(body)
    except msgspec.ValidationError as error:
        raise HTTPException(422, _with_place_first(str(error))) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"body: Invalid JSON: {str(error)[:200]}") from None
    for field in ("ids", "pairs"):
        if len(getattr(asked, field)) > MAX_NODES:
            raise HTTPException(413, f"{field}: there may be at most {MAX_NODES}. Send fewer at a time.")
    return asked


@dataclass(frozen=True)
class _Column:
    names: tuple[str, ...]  # a row may use any of them
    is_number: bool = False
    is_optional: bool = False
    default: float | None = None


def _role(role: str, roles: Roles) -> tuple[str, ...]:
    own = roles.names.get(role, role)
    return (role,) if own in (ROW_NUMBER, SAVED_INDEX) else (own, role)


def _features(encoder: Encoder | None) -> list[_Column]:
    return [_Column((each.name,), each.kind == "number") for each in (encoder.features if encoder else ())]


def _time(roles: Roles, kind: str | None, others: Sequence[_Column]) -> list[_Column]:
    column = _Column(_role("time", roles), kind == "number", is_optional=True)
    return (
        [*others, column] if kind and column.names[0] not in [each.names[0] for each in others] else [*others]
    )


def _node_columns(rows: RowReader, unit: Unit, node_type: int) -> list[_Column]:
    """Those that are read from a row. The id comes first."""
    roles = rows.manifest.node_types[node_type].roles
    columns = [_Column(_role(role, roles)) for role in unit.node_roles]
    columns += [_Column((name,)) for name in rows.manifest.links(node_type).values()]
    return _time(roles, roles.time_kind, columns + _features(rows.encoders[node_type]))


def _pair_columns(roles: Roles, encoder: Encoder | None) -> list[_Column]:
    return [_Column(_role("src", roles)), _Column(_role("dst", roles)), *_features(encoder)]


def _edge_columns(roles: Roles, encoder: Encoder | None) -> list[_Column]:
    columns = _time(roles, roles.time_kind, _pair_columns(roles, encoder))
    weight = _Column(_role("weight", roles), is_number=True, is_optional=True, default=1)
    return columns if weight.names[0] in [each.names[0] for each in columns] else [*columns, weight]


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
            if sent is None and not column.is_optional:
                raise UserError(f"{field}[{place}] has no {column.names[0]!r}. Add it; null is a gap.")
            values.append(column.default if sent is None else given[sent])
            if _is_nested(values[-1]):
                raise UserError(f"{field}[{place}]: {column.names[0]!r} is nested. Send a value or a list.")
    return found


def _by_name(
    given: Rows | dict[str, Rows],
    field: str,
    limit: int,
    names: Sequence[str],
    default: int | None,
    columns: Sequence[Sequence[_Column]],
) -> dict[int, list[list[Any]]]:
    """The values of each type or relation that has rows."""
    if sum(map(len, given.values() if isinstance(given, dict) else [given])) > limit:
        raise HTTPException(413, f"{field}: there may be at most {limit} rows. Send fewer at a time.")
    if isinstance(given, dict) and (unknown := [name for name in given if name not in names]):
        raise UserError(
            f"{field} has the unknown name {shown(unknown[0])}. {suggestion(unknown[0][:100], names)}"
        )
    return {
        number: _values_of(rows, field + f".{names[number]}" * isinstance(given, dict), columns[number])
        for number, rows in by_name(given, field, names, default)
        if rows
    }


def _as_table(values: list[list[Any]], columns: Sequence[_Column]) -> pa.Table:
    """An optional column that no row has is left out."""
    return pa.table(
        {
            column.names[0]: _as_array(own, column.is_number)
            for column, own in zip(columns, values, strict=True)
            if not column.is_optional or column.default or any(value is not None for value in own)
        }
    )


@dataclass(frozen=True)
class ParsedRequest:
    inputs: Inputs
    keys: dict[str, list[Any]]  # the ids that the answer repeats, as they were sent

    def reply(self, predictions: pa.Table, classes: list[Any], warnings: Sequence[str]) -> str:
        rows = predictions.to_pylist()
        for name, sent in self.keys.items():
            for row, value in zip(rows, sent, strict=False):
                if row.get(name) == str(value):  # 7 stays a number beside "a"
                    row[name] = value
        return Answer(classes=classes, predictions=rows, warnings=list(warnings)).model_dump_json(
            exclude_defaults=True
        )


class RequestParser:
    def __init__(self, rows: RowReader, unit: Unit) -> None:
        self._stored = stored = rows.spec.stored
        self._bare_relation = unit.bare_relation(stored)
        self._nodes = [_node_columns(rows, unit, node_type) for node_type in range(len(rows.encoders))]
        relations = zip(stored.manifest.relations, rows.edge_encoders, strict=True)
        self._edges = [_edge_columns(relation.roles, encoder) for relation, encoder in relations]
        roles = stored.target_relation.roles
        self._pairs = _time(roles, stored.manifest.time, _pair_columns(roles, rows.pair_encoder))
        self._ids = _time(
            Roles(), stored.manifest.time, [_Column(_role("id", stored.target_type.roles)[::-1])]
        )

    def parse(self, body: bytes) -> ParsedRequest:
        asked = _parsed(body)
        manifest = self._stored.manifest
        target = self._stored.target.node_type
        nodes = _by_name(asked.nodes, "nodes", MAX_NODES, manifest.type_names, target, self._nodes)
        edges = _by_name(
            asked.edges, "edges", MAX_EDGES, manifest.relation_names, self._bare_relation, self._edges
        )
        if not (nodes or asked.pairs or asked.ids or (edges and not self._stored.target_type.has_table)):
            raise UserError("nodes is empty. Send at least one row.")
        pairs = _values_of(asked.pairs, "pairs", self._pairs)
        ids = _values_of(
            [each if isinstance(each, dict) else {"id": each} for each in asked.ids], "ids", self._ids
        )
        inputs = Inputs(
            [(number, _as_table(values, self._nodes[number])) for number, values in nodes.items()],
            [(number, _as_table(values, self._edges[number])) for number, values in edges.items()],
            _as_table(ids, self._ids) if asked.ids else None,
            _as_table(pairs, self._pairs) if asked.pairs else None,
            Output.of(self._stored, asked.embeddings, asked.top, asked.at),
        )
        if asked.pairs:
            return ParsedRequest(inputs, {"src": pairs[0], "dst": pairs[1]})
        return ParsedRequest(inputs, {"id": [*nodes.get(target, [[]])[0], *ids[0]]})
