"""Rows as JSON gives them: a list of objects, in which each value has a type of its own."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.tables.pieces import Piece
from dist_gnn.tables.schema import plain

_ABSENT = object()
_SHOWN_OTHERS = 12
_TYPES: dict[type, pa.DataType] = {
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
}  # inferring is slow


class JsonField(NamedTuple):
    """A column to take from the rows."""

    names: tuple[str, ...]  # a row may use any of them
    is_number: bool = False
    is_optional: bool = False  # otherwise, if one row has it, all must
    default: float | None = None


def _as_text(value: Any, is_number: bool) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if is_number and isinstance(value, float) and math.isfinite(value):
        sign, digits, exponent = Decimal(repr(value)).as_tuple()  # the same under either decimal mark
        return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"
    return json.dumps(int(value) if is_number and isinstance(value, bool) else value, default=str)


def _as_array(values: list[Any], is_number: bool) -> pa.Array:
    """Values of mixed types become text, which reads as each of them would alone."""
    kinds = {type(value) for value in values if value is not None}
    if len(kinds) <= 1 or (is_number and kinds == {int, float}):
        with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
            return pa.array(values, _TYPES.get(next(iter(kinds))) if len(kinds) == 1 else None)
    return pa.array([_as_text(value, is_number) for value in values], pa.string())


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (
        isinstance(value, list) and not {dict, list}.isdisjoint(map(type, value))
    )


@dataclass(frozen=True)
class JsonRows:
    name: str  # for messages
    rows: Sequence[Mapping[str, Any]]

    def _by_field(self, fields: Sequence[JsonField]) -> tuple[list[list[Any]], dict[str, None]]:
        """Each field's values, and the names that no field has."""
        places = {plain(name): place for place, field in enumerate(fields) for name in field.names}
        ranks = {plain(name): rank for field in fields for rank, name in enumerate(field.names)}
        names = {key: plain(key) for key in {key: None for row in self.rows for key in row}}
        found = [[_ABSENT] * len(self.rows) for _ in fields]
        for key in sorted((key for key in names if names[key] in places), key=lambda key: -ranks[names[key]]):
            twins = [other for other in names if other != key and names[other] == names[key]]
            values = found[places[names[key]]]
            for place, row in enumerate(self.rows):
                if key in row:
                    values[place] = row[key]
                    if twins and any(twin in row for twin in twins):
                        raise UserError(
                            f"{self.name}[{place}] has a field twice, in different letter case. Keep one."
                        )
        return found, {name: None for name in names.values() if name not in places}

    def piece(self, fields: Sequence[JsonField]) -> Piece:
        """The fields that some row has. Other names become columns of text, which a message may point to."""
        found, others = self._by_field(fields)
        columns = {}
        for field, values in zip(fields, found, strict=True):
            absent = [place for place, value in enumerate(values) if value is _ABSENT]
            if len(absent) == len(values):
                continue
            if absent and not field.is_optional:
                raise UserError(f"{self.name}[{absent[0]}] has no {field.names[0]!r}. Add it; null is a gap.")
            for place in absent:
                values[place] = field.default
            if (
                nested := next((place for place, value in enumerate(values) if _is_nested(value)), None)
            ) is not None:
                raise UserError(
                    f"{self.name}[{nested}]: {field.names[0]!r} is nested. Send a value or a list."
                )
            columns[field.names[0]] = _as_array(values, field.is_number)
        first = {plain(key): value for key, value in self.rows[0].items()} if others else {}
        for name in list(others)[:_SHOWN_OTHERS]:
            value = first.get(name)
            text = (
                str(value)[:100].encode(errors="replace").decode()
                if isinstance(value, str | int | float)
                else None
            )
            columns[name.encode(errors="replace").decode()] = pa.repeat(
                pa.scalar(text, pa.string()), len(self.rows)
            )
        arrays = list(columns.values())
        types = [each.type for each in arrays]
        return Piece(
            self.name,
            list(columns),
            types,
            lambda places: iter([[arrays[place] for place in places]]),
            len(self.rows),
        )
