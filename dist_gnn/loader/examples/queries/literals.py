"""Refusing a query that compares a column with a value that no row has, as it is probably a typo."""

from collections.abc import Iterator
from difflib import get_close_matches
from itertools import chain

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, shown
from dist_gnn.loader.examples.queries.query import (
    Aggregate,
    Comparison,
    Expression,
    Logic,
    Query,
    QueryColumn,
)
from dist_gnn.loader.examples.queries.values import as_numbers, is_among
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.history import later_rows
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import decoded

_MOST_CANDIDATES = 50_000


def _columns(stored: TargetedGraph, field: QueryColumn, relation: int) -> Iterator[pa.Array]:
    """The column's values in all versions. `relation` is for a column of edges."""
    if (of := field.node_type) is None:
        batches = stored.scan(
            "edges", [field.name], type_index=stored.manifest.metagraph.edge_types_of(relation)[0]
        )
    else:
        later = later_rows(stored, of, [field.name]) if field.name.startswith("x_") else ()
        batches = chain(stored.scan("nodes", [field.name], type_index=of), later)
    return (decoded(rows[field.name]).unique().drop_null() for rows in batches)


def _missing_text(columns: Iterator[pa.Array], words: list[str]) -> tuple[str, str | None] | None:
    """A word that no row has, and the nearest that one has."""
    seen = dict[str, str]()
    for values in columns:
        if not (words := [word for word in words if not is_among([word], values).any()]):
            return None
        some = values[: max(0, _MOST_CANDIDATES - len(seen))].cast(pa.string()).to_pylist()
        seen |= {value[:100].casefold(): value for value in some}
    nearest = get_close_matches(words[0][:100].casefold(), seen, n=1, cutoff=0)
    return shown(words[0]), shown(seen[nearest[0]]) if nearest else None


def _missing_number(columns: Iterator[pa.Array], numbers: list[float]) -> tuple[float, float | None] | None:
    """If no row has any of the numbers: the first, and the nearest that a row has."""
    nearest = np.empty(0)
    for values in map(as_numbers, columns):
        if np.isin(values, numbers).any():
            return None
        values = np.append(nearest, values)
        nearest = values[np.abs(values - numbers[0]).argsort()[:1]]
    return numbers[0], nearest[0] if len(nearest) else None


def _check(stored: TargetedGraph, expression: Expression | None, relation: int, is_negated: bool) -> None:
    if isinstance(expression, Logic):
        for each in expression.operands:
            _check(stored, each, relation, is_negated != (expression.operator == "not"))
    elif isinstance(expression, Aggregate):
        _check(stored, expression.where, expression.events.relation, False)
    elif isinstance(expression, Comparison) and isinstance(expression.value, Aggregate):
        if expression.operator == "null":  # only a count is left so by the parser
            raise UserError("A count is never empty, so IS NULL is never true of it. Compare it with 0.")
        _check(stored, expression.value, relation, False)
    elif isinstance(expression, Comparison) and expression.operator == "in":
        field = expression.value
        assert isinstance(field, QueryColumn)
        columns, missing = _columns(stored, field, relation), None
        if not field.is_numeric:
            missing = _missing_text(columns, list(map(str, expression.literals)))
        # `total != 0` is a sound guard, even if no total is 0.
        elif not is_negated and (found := _missing_number(columns, list(map(float, expression.literals)))):
            kind = {"date": "date", "time": stored.manifest.time}.get(field.kind)
            texts = [
                each if each is None else time_text(each, "date" if kind == "date" else None)
                for each in found
            ]
            missing = str(texts[0]), texts[1]
        if missing:
            manifest = stored.manifest
            own = (
                manifest.relations[relation]
                if field.node_type is None
                else manifest.node_types[field.node_type]
            )
            names = own.roles.names | {each.stored_name: each.name for each in own.roles.features}
            advice = f"The nearest value is {missing[1]}." if missing[1] else "The column is empty."
            raise UserError(f"No row of {own.name} has {missing[0]} as its {names[field.name]}. {advice}")


def check_literals(stored: TargetedGraph, query: Query) -> None:
    for expression in (query.target, query.where):
        _check(stored, expression, 0, False)
