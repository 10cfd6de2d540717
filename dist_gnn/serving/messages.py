"""Requests and answers, and the tables that they stand for."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from dist_gnn.errors import UserError

MAX_NODES, MAX_EDGES, MAX_COLUMNS = 1000, 100_000, 10_000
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


def _column(values: list[Any]) -> pa.Array:
    """Values of mixed types become text, as in a CSV file, and are judged as such."""
    kinds = {type(value) for value in values if value is not None}
    if len(kinds) <= 1 or kinds == {int, float}:
        with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
            return pa.array(values)
    return pa.array(
        [value if value is None or isinstance(value, str) else json.dumps(value) for value in values],
        pa.string(),
    )


def as_table(rows: Rows, field: str) -> pa.Table | None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    if len(names) * len(rows) > MAX_COLUMNS * MAX_NODES or len(names) > MAX_COLUMNS:
        raise UserError(f"{field} has {len(names):,} different columns. Send only those of the table.")
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names}) if rows else None
