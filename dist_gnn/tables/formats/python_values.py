"""Python values as an Arrow column, for the rows of JSON Lines, requests and databases."""

import json
import math
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa

# Arrow is slow to infer a type.
_TYPES: dict[type, pa.DataType] = {int: pa.int64(), float: pa.float64(), str: pa.string()}
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def _as_text(value: Any, is_number: bool) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if is_number and isinstance(value, float) and math.isfinite(value):
        # Written as 15e-1, a number reads the same under either decimal mark.
        is_negative, digits, exponent = Decimal(repr(value)).as_tuple()
        sign = "-" if is_negative else ""
        return f"{sign}{''.join(map(str, digits))}e{exponent}"
    if is_number and isinstance(value, bool):
        return str(int(value))
    return json.dumps(value, default=str)


def _converted(value: Any, data_type: pa.DataType, is_number: bool) -> Any:
    """The value in a form that Arrow accepts for this type."""
    if value is None:
        return None
    if pa.types.is_list(data_type):
        return [_converted(item, data_type.value_type, is_number) for item in value]
    if data_type == pa.float64():  # Arrow refuses to round a large integer
        return float(value)
    return _as_text(value, is_number) if data_type == pa.string() else value


def array_of_type(values: list[Any], data_type: pa.DataType) -> pa.Array:
    """The values as a column of this type. Any value fits text."""
    try:
        return pa.array(values, data_type)
    except _MISFITS:
        return pa.array([_converted(value, data_type, is_number=False) for value in values], data_type)


def as_array(values: list[Any], is_number: bool) -> pa.Array:
    """The values as a column. Mixed types become text, in which each value keeps its meaning."""
    types = {type(value) for value in values if value is not None}
    with suppress(*_MISFITS):
        if len(types) <= 1:
            return pa.array(values, _TYPES.get(types.pop()) if types else None)
        if is_number and types == {int, float}:
            return array_of_type(values, pa.float64())
    return pa.array([_converted(value, pa.string(), is_number) for value in values], pa.string())
