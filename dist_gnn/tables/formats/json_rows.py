"""Rows as JSON gives them: a list of objects, in which each value has a type of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.tables.formats.pieces import Piece
from dist_gnn.tables.formats.python_values import as_array
from dist_gnn.tables.schema.definition import plain

_ABSENT = object()
_MAX_UNKNOWN_NAMES = 12  # the most unknown JSON keys that are kept for error messages


class JsonField(NamedTuple):
    """A column to take from the rows."""

    names: tuple[str, ...]  # a row may use any of these names
    is_number: bool = False
    is_optional: bool = False  # otherwise all rows must have the field if any row does
    default: float | None = None


def _is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return not {dict, list}.isdisjoint(map(type, value))
    return isinstance(value, dict)


def _valid_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class JsonRows:
    """A list of rows whose columns are picked later, once the reader knows which fields it wants."""

    name: str  # for messages
    rows: Sequence[Mapping[str, Any]]

    def _by_field(self, fields: Sequence[JsonField]) -> tuple[list[list[Any]], list[str]]:
        """Each field's values, and the JSON keys that match no field.

        Names are compared by `plain`, which ignores letter case and spacing.
        """
        places = {plain(name): place for place, field in enumerate(fields) for name in field.names}
        preferences = {
            plain(name): preference for field in fields for preference, name in enumerate(field.names)
        }
        keys = dict.fromkeys(key for row in self.rows for key in row)
        names = {key: plain(key) for key in keys}
        known_keys = [key for key in keys if names[key] in places]
        known_keys.sort(
            key=lambda key: -preferences[names[key]]
        )  # a field's first name is read last, so it wins
        by_field = [[_ABSENT] * len(self.rows) for _ in fields]
        for key in known_keys:
            twins = [other for other in keys if other != key and names[other] == names[key]]
            values = by_field[places[names[key]]]
            for place, row in enumerate(self.rows):
                if key in row:
                    values[place] = row[key]
                    if twins and any(twin in row for twin in twins):
                        raise UserError(
                            f"{self.name}[{place}] has a field twice, in different letter case. "
                            "Keep one spelling."
                        )
        return by_field, [name for name in dict.fromkeys(names.values()) if name not in places]

    def piece(self, fields: Sequence[JsonField]) -> Piece:
        """A column for each field that some row has. Unknown JSON keys get one too, for error messages."""
        by_field, unknown_names = self._by_field(fields)
        columns = {}
        for field, values in zip(fields, by_field, strict=True):
            absent = [place for place, value in enumerate(values) if value is _ABSENT]
            if len(absent) == len(values):
                continue
            if absent and not field.is_optional:
                raise UserError(
                    f"{self.name}[{absent[0]}] has no {field.names[0]!r}. "
                    "Add the field, and write null if you have no value."
                )
            for place in absent:
                values[place] = field.default
            if nested := [place for place, value in enumerate(values) if _is_nested(value)]:
                raise UserError(
                    f"{self.name}[{nested[0]}]: {field.names[0]!r} is nested. Send a value or a list."
                )
            columns[field.names[0]] = as_array(values, field.is_number)
        first_row = {plain(key): value for key, value in self.rows[0].items()} if unknown_names else {}
        for name in unknown_names[:_MAX_UNKNOWN_NAMES]:
            value = first_row.get(name)
            text = _valid_utf8(str(value)[:100]) if isinstance(value, str | int | float) else None
            columns[_valid_utf8(name)] = pa.repeat(pa.scalar(text, pa.string()), len(self.rows))
        arrays = list(columns.values())

        def read(places: list[int]) -> Iterator[list[pa.Array]]:
            yield [arrays[place] for place in places]

        return Piece(self.name, list(columns), [array.type for array in arrays], read, len(self.rows))
