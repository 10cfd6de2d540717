"""A query, with its names resolved against a graph's schema. `parser.py` makes one from text.

An *entity* is a node of the type that FOR EACH names, such as a user. Its *events* are the timed rows or
edges that belong to it, such as that user's orders. An aggregate reduces the events in a *window*, which is a
range of time relative to the example's time.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dist_gnn.errors import UserError, shown
from dist_gnn.tables.schema.definition import DAY, Feature, Schema, TimeKind

MONTH = 30.436875 * DAY  # on average. `shifted` counts multiples of it by the calendar
UNITS = {"minutes": DAY / 1440, "hours": DAY / 24, "days": DAY, "weeks": 7 * DAY, "months": MONTH}
DEFAULT_TOP = 10
MAX_TOP = 1000


def shifted(times: Any, length: float, kind: TimeKind | None) -> Any:
    """The times plus a length. Whole months keep the day of the month, or take its last, as in SQL."""
    if kind != "date" or not length or not math.isfinite(length) or length % MONTH:
        return times + length
    is_finite = np.isfinite(times)
    moments = np.where(is_finite, times, 0).astype("datetime64[us]")
    days, months = moments.astype("datetime64[D]"), moments.astype("datetime64[M]")
    new_months = months + int(length / MONTH)
    new_days = np.minimum(new_months + (days - months), (new_months + 1).astype("datetime64[D]") - 1)
    return (times + (new_days - days).astype(float) * DAY)[()]


@dataclass(frozen=True)
class QueryColumn:
    """A column of the current row, or of a row that it refers to."""

    name: str  # as stored
    kind: str  # a `Kind`, or "id" for text that is a key, or "integer id"
    node_type: int | None  # None for a column of an edge
    via: int | Literal["src", "dst"] | None = None  # the link, or the edge's end, that leads to its row
    known_at: str | None = None

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "boolean", "date", "time")


@dataclass(frozen=True)
class Events:
    """The rows that belong to an entity: a relation's edges, or the rows that a link leads from."""

    relation: int
    entity_end: Literal["src", "dst"]
    node_type: int | None  # the type of the linked rows; None if the events are edges
    through: int | None = None  # a second link, if the first leads only to a row that links to the entity


@dataclass(frozen=True)
class Arithmetic:
    operator: str  # +, -, *, /, or "differs", which is 0 for two columns with the same text
    operands: tuple["Value", "Value"]


@dataclass(frozen=True)
class Aggregate:
    function: str  # in lower case
    events: Events
    field: QueryColumn | Arithmetic | None  # None for *
    where: "Expression | None"
    start: float  # the window at t is (t + start, t + stop]
    stop: float


@dataclass(frozen=True)
class Comparison:
    value: "Value"
    operator: str  # <, <=, >, >=, "in" or "null"
    literals: tuple[float | str, ...]


@dataclass(frozen=True)
class Logic:
    operator: Literal["and", "or", "not"]
    operands: tuple["Expression", ...]


Value = QueryColumn | Aggregate | Arithmetic | float
Expression = Value | Comparison | Logic


def values_in(expression: Expression | None) -> Iterator[QueryColumn | Aggregate]:
    """The columns and aggregates that an expression compares or combines.

    The columns inside an aggregate are left out.
    """
    if isinstance(expression, Logic | Arithmetic):
        for operand in expression.operands:
            yield from values_in(operand)
    elif isinstance(expression, Comparison):
        yield from values_in(expression.value)
    elif isinstance(expression, QueryColumn | Aggregate):
        yield expression


@dataclass(frozen=True)
class Query:
    text: str
    entity: int  # a node type
    target: Expression
    where: Expression | None
    top: int | None = None  # the K of RANK TOP K; None unless the query is a ranking

    @property
    def ranking(self) -> Aggregate | None:
        """The LIST_DISTINCT that is predicted."""
        return self.target if self.top and isinstance(self.target, Aggregate) else None

    @property
    def listed(self) -> QueryColumn | None:
        """The link whose ids a ranking lists."""
        field = self.ranking and self.ranking.field
        return field if isinstance(field, QueryColumn) else None

    @property
    def relation(self) -> int:
        """The link or relation that leads to a ranking's destinations, or 0 for any other query."""
        if not (self.ranking and self.listed):
            return 0
        via = self.listed.via
        return via if isinstance(via, int) else self.ranking.events.relation

    @property
    def aggregates(self) -> list[Aggregate]:
        return [value for value in values_in(self.target) if isinstance(value, Aggregate)]

    @property
    def events(self) -> dict[Events, float]:
        """Each `Events` that the label or WHERE aggregates, with the length of its shortest window."""
        windows = dict[Events, float]()
        for value in (*values_in(self.target), *values_in(self.where)):
            if isinstance(value, Aggregate):
                windows[value.events] = min(value.stop - value.start, windows.get(value.events, math.inf))
        return windows

    @property
    def fields(self) -> list[QueryColumn]:
        """The entity's columns that the label is made from."""
        return [value for value in values_in(self.target) if isinstance(value, QueryColumn)]

    @property
    def horizon(self) -> float:
        """How far ahead a label looks. It is 0 for a column of the entity."""
        return max((aggregate.stop for aggregate in self.aggregates), default=0.0)

    def closes(self, times: Any, kind: TimeKind | None) -> Any:
        """When the windows of examples at these times have all closed."""
        return np.max(
            [times, *(shifted(times, aggregate.stop, kind) for aggregate in self.aggregates)], axis=0
        )

    def last_start(self, end: float, kind: TimeKind | None) -> float:
        """The latest time whose windows close by `end`."""
        return float(min(shifted(end, -aggregate.stop, kind) for aggregate in self.aggregates))

    @property
    def is_condition(self) -> bool:
        target = self.target
        return isinstance(target, Comparison | Logic) or (
            isinstance(target, QueryColumn) and target.kind == "boolean"
        )

    @property
    def task(self) -> str:
        if self.ranking:
            return "ranking"
        has_classes = self.is_condition or (
            isinstance(self.target, QueryColumn) and not self.target.is_numeric
        )
        return "node_classification" if has_classes else "node_regression"


def model_inputs(schema: Schema, node_type: int, query: Query | None) -> list[Feature]:
    """A type's features, without the columns that the query predicts.

    A predicted column stays if it has a `known_at` column, which hides it from an example until later.
    """
    features = schema.node_types[node_type].roles.inputs
    if query is None or query.entity != node_type:
        return features
    hidden = {field.name for field in query.fields if not (field.known_at and schema.timed_types[node_type])}
    return [feature for feature in features if feature.stored_name not in hidden]


def duration(text: str | float, kind: TimeKind | None, what: str) -> float:
    """Parse a length such as `7 days`, `12h` or `2 weeks`.

    A bare number means days. If the graph's times are numbers, it is in their unit instead.
    """
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", str(text).lower())
    if match and 0 < float(match[1]) < 2**53:
        number, unit = float(match[1]), match[2]
        if kind == "date":
            if len(sizes := [size for name, size in UNITS.items() if name.startswith(unit or "days")]) == 1:
                return number * sizes[0]
        elif not unit:
            return number
    example = (
        "7 days. The units are minutes, hours, days, weeks and months"
        if kind == "date"
        else "7, as the times are numbers"
    )
    raise UserError(f"{what} is {shown(text)}. Write a length such as {example}.")


def duration_text(length: float, kind: TimeKind | None) -> str:
    """A length of time for a message, in the largest unit that it fills."""
    if kind != "date":
        return f"{length:g}"
    units = {"month": MONTH} if length % MONTH == 0 else {}
    units |= {"day": DAY, "hour": DAY / 24, "minute": DAY / 1440, "second": DAY / 86_400}
    unit = next((name for name, size in units.items() if length >= size), "second")
    count = length / units[unit]
    return f"1 {unit}" if count == 1 else f"{count:g} {unit}s"
