"""Refusing a query that compares a column with a value that no row has. That is probably a typo."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import chain

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, shown
from dist_gnn.loader.examples.queries.query import (
    Aggregate,
    Arithmetic,
    Comparison,
    Expression,
    Logic,
    Query,
    QueryColumn,
)
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.history import revision_rows
from dist_gnn.store.indexes.numbers import as_numbers, is_among
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import decoded
from dist_gnn.tables.schema.definition import TimeKind

_MOST_CANDIDATES = 50_000


def _columns(stored: TargetedGraph, field: QueryColumn, relation: int) -> Iterator[pa.Array]:
    """A column's distinct values in each chunk, revisions included. `relation` is for a column of edges."""
    if field.node_type is None:
        edge_type = stored.manifest.metagraph.edge_types_of(relation)[0]
        chunks = stored.scan("edges", [field.name], type_index=edge_type)
    else:
        chunks = stored.scan("nodes", [field.name], type_index=field.node_type)
        if field.name.startswith("x_"):
            chunks = chain(chunks, revision_rows(stored, field.node_type, [field.name]))
    return (decoded(rows[field.name]).unique().drop_null() for rows in chunks)


def _missing_text(columns: Iterator[pa.Array], words: list[str]) -> tuple[str, str | None] | None:
    """A word that no row has, and the most similar value in the column. None if every word occurs."""
    seen = dict[str, str]()
    for values in columns:
        if not (words := [word for word in words if not is_among([word], values).any()]):
            return None
        some = values[: max(0, _MOST_CANDIDATES - len(seen))].cast(pa.string()).to_pylist()
        seen |= {value[:100].casefold(): value for value in some}
    nearest = get_close_matches(words[0][:100].casefold(), seen, n=1, cutoff=0)
    return shown(words[0]), shown(seen[nearest[0]]) if nearest else None


def _missing_number(columns: Iterator[pa.Array], numbers: list[float]) -> tuple[float, float | None] | None:
    """The first of `numbers`, and the column's nearest value. None if any of `numbers` occurs."""
    nearest = np.empty(0)
    for values in map(as_numbers, columns):
        if np.isin(values, numbers).any():
            return None
        values = np.append(nearest, values)
        nearest = values[np.abs(values - numbers[0]).argsort()[:1]]
    return numbers[0], nearest[0] if len(nearest) else None


def _missing_literal(
    stored: TargetedGraph, field: QueryColumn, literals: Sequence[float | str], relation: int
) -> tuple[str, str | None] | None:
    """A literal that the column lacks, and the column's nearest value, both as text."""
    columns = _columns(stored, field, relation)
    if not field.is_numeric:
        return _missing_text(columns, list(map(str, literals)))
    missing = _missing_number(columns, list(map(float, literals)))
    if missing is None:
        return None
    number, nearest = missing
    is_date = field.kind == "date" or (field.kind == "time" and stored.manifest.time == "date")
    kind: TimeKind | None = "date" if is_date else None
    return time_text(number, kind), None if nearest is None else time_text(nearest, kind)


def _refuse_missing(
    stored: TargetedGraph, field: QueryColumn, literals: Sequence[float | str], relation: int
) -> None:
    missing = _missing_literal(stored, field, literals, relation)
    if missing is None:
        return
    literal, nearest = missing
    manifest = stored.manifest
    table = manifest.relations[relation] if field.node_type is None else manifest.node_types[field.node_type]
    names = table.roles.names | {feature.stored_name: feature.name for feature in table.roles.features}
    advice = f"The nearest value is {nearest}." if nearest else "The column is empty."
    raise UserError(f"No row of {table.name} has {literal} as its {names[field.name]}. {advice}")


def _check(stored: TargetedGraph, expression: Expression | None, relation: int, is_negated: bool) -> None:
    """Check the literals in an expression and its subexpressions.

    Inside an aggregate, `relation` is the relation of that aggregate's events.
    """
    if isinstance(expression, Logic):
        for operand in expression.operands:
            _check(stored, operand, relation, is_negated != (expression.operator == "not"))
    elif isinstance(expression, Arithmetic):
        for value in expression.operands:
            _check(stored, value, relation, False)
    elif isinstance(expression, Aggregate):
        _check(stored, expression.where, expression.events.relation, False)
    elif isinstance(expression, Comparison):
        value = expression.value
        if not isinstance(value, QueryColumn):
            # The parser rewrites IS NULL for every aggregate but a count.
            if isinstance(value, Aggregate) and expression.operator == "null":
                raise UserError("A count is never empty, so IS NULL is never true of it. Compare it with 0.")
            _check(stored, value, relation, False)
        # `total != 0` makes sense even if no total is 0, so a negated number is not checked.
        elif expression.operator == "in" and not (value.is_numeric and is_negated):
            _refuse_missing(stored, value, expression.literals, relation)


def check_literals(stored: TargetedGraph, query: Query) -> None:
    """Refuse a query that tests a column for a value that no row has."""
    for expression in (query.target, query.where):
        _check(stored, expression, 0, False)
