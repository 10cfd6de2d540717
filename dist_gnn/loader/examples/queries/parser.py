"""From the text of a query to a `Query`. Each error points at a word.

`query.py` defines the words "entity" and "events".
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import lark

from dist_gnn.errors import UserError, suggestion
from dist_gnn.loader.examples.queries.query import (
    DEFAULT_TOP,
    MAX_TOP,
    UNITS,
    Aggregate,
    Arithmetic,
    Comparison,
    Events,
    Expression,
    Logic,
    Query,
    QueryColumn,
    Value,
    values_in,
)
from dist_gnn.tables.cells.times import one_time
from dist_gnn.tables.schema.definition import DAY, LinkPath, NodeType, Relation, Schema, plain

_GRAMMAR = r"""
start: "PREDICT"i any [RANK "TOP"i NUMBER] "FOR"i "EACH"i name ["." name] ["WHERE"i any]
?any: all ("OR"i all)*
?all: one ("AND"i one)*
?one: "NOT"i one -> negation
    | sum
    | sum OPERATOR sum -> comparison
    | sum [NOT] "IN"i "(" literal ("," literal)* ")" -> membership
    | sum "IS"i [NOT] "NULL"i -> nullness
?sum: product | sum (PLUS | MINUS) product -> arithmetic
?product: factor | product (STAR | SLASH) factor -> arithmetic
?factor: column | aggregate | constant | "(" any ")" | MINUS factor -> negative
constant: NUMBER | STRING
column: name ["." (name | STAR)]
aggregate: name "(" sum ["WHERE"i any] "," NUMBER "," NUMBER ["," name] ")"
?name: NAME | QUOTED
?literal: NUMBER | STRING | QUOTED | NAME
RANK: "RANK"i
NOT: "NOT"i
STAR: "*"
SLASH: "/"
PLUS: "+"
MINUS: "-"
OPERATOR: /<=|>=|<>|!=|==?|<|>/
NUMBER.2: /[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-inf\b/i
NAME: /[^\W\d]\w*/
QUOTED: /"([^"]|"")*"|`[^`]*`/
STRING: /'([^']|'')*'/
%ignore /\s+/
"""
FUNCTIONS = ("COUNT", "COUNT_DISTINCT", "SUM", "AVG", "MIN", "MAX", "LIST_DISTINCT")
_LONGEST = 10_000
_MOST_DEPTH = 50
_VALUES = ("column", "aggregate", "constant", "arithmetic", "negative")  # the trees that are no conditions
_WORDS = {
    "NAME": "a name",
    "QUOTED": "a name",
    "NUMBER": "a number",
    "STRING": "'text'",
    "OPERATOR": "a comparison",
}
_WORDS |= {"$END": "the end", "COMMA": "a comma", "DOT": "a dot", "LPAR": "(", "RPAR": ")", "STAR": "*"}
_WORDS |= {"SLASH": "/", "PLUS": "+", "MINUS": "-"}


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


def _text(word: Any) -> str:
    quote = word[0]
    return word[1:-1].replace(2 * quote, quote) if word.type in ("QUOTED", "STRING") else str(word)


def _first_word(tree: Any) -> Any:
    while isinstance(tree, lark.Tree):
        tree = tree.children[0]
    return tree


def _pointing(text: str, start: int, length: int, problem: str) -> UserError:
    """An error that shows the query, with carets under `length` characters from `start` on."""
    first = max(0, start - 70)
    return UserError(
        f"{problem}\n  {text[first : start + length + 30]}\n  {' ' * (start - first)}{'^' * max(1, length)}"
    )


class _Scope(NamedTuple):
    """The row that a condition is about, and the rows that it refers to."""

    table: NodeType | Relation
    node_type: int | None
    # By column: the node type that it refers to, and a `QueryColumn.via` (a link's relation number, or "src"
    # or "dst").
    refers_to: dict[str, tuple[int, Any]]
    alias: str | None = None  # what an aggregate calls the table, which may be a link or a path


class _Resolver:
    """Turns a parse tree into a `Query`, by looking its names up in the graph's schema.

    Several methods take `window_rule`, which says what windows the expression may have:
    - "future": in the predicted expression, a window must not start before the example's time;
    - "past": in the query's WHERE, a window must not end after the example's time;
    - "forbidden": in an aggregate's own WHERE, there can be no further aggregate, and so no window.
    """

    def __init__(self, text: str, schema: Schema, label_kind: Callable[[int], str]) -> None:
        self._text = text
        self._schema = schema
        self._label_kind = label_kind
        self._entity = 0

    def _error(self, word: Any, problem: str) -> UserError:
        return _pointing(self._text, word.start_pos, len(word), problem)

    def _choice(self, word: Any, choices: Collection[str], what: str, advice: str = "") -> str:
        """The choice that a word names, whatever its case. If it names none, the error begins with `what`."""
        given = _text(word)
        matches = (
            [given] if given in choices else [choice for choice in choices if plain(choice) == plain(given)]
        )
        if not matches:
            nearest = get_close_matches(plain(given), list(map(plain, choices)), n=1)
            given = next((choice for choice in choices if [plain(choice)] == nearest), given)
            raise self._error(word, f"{what} {_text(word)!r}. {advice or suggestion(given, choices)}")
        return matches[0]

    def _type_scope(self, node_type: int) -> _Scope:
        links = {
            name: (self._schema.ends(number)[1], number)
            for number, name in self._schema.links(node_type).items()
        }
        return _Scope(self._schema.node_types[node_type], node_type, links)

    def _id(self, node_type: int, via: Any) -> QueryColumn:
        return QueryColumn(
            "id",
            "integer id" if self._schema.node_types[node_type].key_type == "integer" else "id",
            node_type,
            via,
        )

    def _fields(self, scope: _Scope) -> dict[str, QueryColumn]:
        """The columns that a condition may name in this scope, by the user's names for them."""
        roles, node_type = scope.table.roles, scope.node_type
        fields = {}
        if node_type is not None:
            fields = dict.fromkeys(["id", roles.names["id"]], self._id(node_type, None))
        if node_type is not None and "label" in roles.names:
            fields[roles.names["label"]] = QueryColumn("label", self._label_kind(node_type), node_type)
        if node_type is None and "weight" in roles.names:
            fields[roles.names["weight"]] = QueryColumn("weight", "number", node_type)
        if roles.time_kind:
            fields[roles.names["time"]] = QueryColumn("time", "time", node_type)
        for feature in roles.features:
            fields[feature.name] = QueryColumn(
                feature.stored_name,
                "list" if feature.is_vector else feature.kind,
                node_type,
                None,
                feature.known_at,
            )
        return fields | {name: self._id(*target) for name, target in scope.refers_to.items()}

    def _field(self, word: Any, scope: _Scope, via: Any = None) -> QueryColumn:
        fields = {
            name: column for name, column in self._fields(scope).items() if via is None or column.via is None
        }
        advice = ""
        if plain(_text(word)) in map(plain, scope.table.roles.unused):
            advice = "The graph does not store it. Make it a feature in the schema, and partition again."
        field = fields[self._choice(word, fields, f"{scope.table.name} has no column", advice)]
        if field.kind == "list":
            raise self._error(word, "This column holds vectors. A query needs single values.")
        return field if via is None else replace(field, via=via)

    def _column(self, tree: Any, scope: _Scope) -> QueryColumn:
        table, word = tree.children
        if word is None or _text(table) == scope.alias:
            return self._field(word or table, scope)
        types = [node_type for node_type, _ in scope.refers_to.values()]
        others = {
            self._schema.type_names[node_type]: (node_type, via)
            for node_type, via in scope.refers_to.values()
            if types.count(node_type) == 1
        }
        name = self._choice(
            table, [scope.table.name, *others], f"A row of {scope.table.name} has no single link to the table"
        )
        if name == scope.table.name:
            return self._field(word, scope)
        return self._field(word, self._type_scope(others[name][0]), others[name][1])

    def _events(self, word: Any) -> tuple[Events, _Scope]:
        """The `Events` in the table that `word` names, and the scope of one event.

        They are that table's rows or edges that belong to an entity, which is a node of the FOR EACH type.
        """
        schema = self._schema
        paths = {schema.path_name(path): path for path in schema.link_paths(self._entity)}
        name = self._choice(
            word, [*schema.type_names, *schema.relation_names, *paths], "The graph has no table"
        )
        entity = schema.type_names[self._entity]
        links, edge_tables = [], []
        for number, relation in enumerate(schema.relations):
            if relation.is_link and name in (relation.name, relation.src) and relation.dst == entity:
                links.append(number)
            elif not relation.is_link and name == relation.name and entity in (relation.src, relation.dst):
                edge_tables.append(number)
        matches = links or edge_tables
        if not matches:
            return self._events_on_path(word, name, paths)
        if len(matches) > 1:
            names = " or ".join(f'"{schema.relation_names[number]}"' for number in matches)
            raise self._error(
                word, f"{name} has several links to {entity}. Write {names} instead, with the quotes."
            )
        relation = schema.relations[matches[0]]
        src, dst = schema.ends(matches[0])
        if not (schema.timed_types[src] if relation.is_link else schema.is_timed(matches[0])):
            raise self._error(
                word, f"{name} has no times. Give it a `time` in the schema, and partition again."
            )
        if relation.is_link:
            return Events(matches[0], "dst", src), self._type_scope(src)
        ends = {relation.roles.names["src"]: (src, "src"), relation.roles.names["dst"]: (dst, "dst")}
        return Events(matches[0], "src" if src == self._entity else "dst", None), _Scope(relation, None, ends)

    def _events_on_path(self, word: Any, name: str, paths: dict[str, LinkPath]) -> tuple[Events, _Scope]:
        """`_events` for a table that reaches the entity only through another. `paths` are by their names."""
        schema = self._schema
        entity = schema.type_names[self._entity]
        starts = {path_name: schema.relations[path.first] for path_name, path in paths.items()}
        matches = [
            path_name for path_name, link in starts.items() if name in (path_name, link.name, link.src)
        ]
        if not matches:
            raise self._error(
                word,
                f"{name} has no link to {entity}. Aggregate a table that links to {entity}, "
                "directly or through one other table.",
            )
        if len(matches) > 1:
            names = " or ".join(f'"{path_name}"' for path_name in matches)
            raise self._error(
                word, f"{name} has several paths to {entity}. Write {names} instead, with the quotes."
            )
        path, link = paths[matches[0]], starts[matches[0]]
        node_type, _ = schema.ends(path.first)
        if not schema.timed_types[node_type]:
            raise self._error(
                word,
                f"{link.src} has no times. Give it a `time` in the schema, such as its link "
                f"{link.roles.names['dst']}, and partition again.",
            )
        return Events(path.first, "dst", node_type, path.second), self._type_scope(node_type)

    def _counted_table(self, tree: Any) -> Any:
        """The word that names an aggregate's table: the first table in its value."""
        columns = (column.children for column in tree.iter_subtrees_topdown() if column.data == "column")
        return next((table for table, name in columns if name), _first_word(tree))

    def _aggregate(self, tree: Any, window_rule: str) -> Aggregate:
        word, column, where, start, stop, unit = tree.children
        function = self._choice(word, FUNCTIONS, "There is no aggregate")
        if window_rule == "forbidden":
            raise self._error(word, "An aggregate cannot stand inside another.")
        table = self._counted_table(column)
        events, scope = self._events(table)
        scope = scope._replace(alias=_text(table))
        field: QueryColumn | Arithmetic | None
        if column.data == "column":
            name = column.children[1]
            if name is None or (name.type == "STAR" and function != "COUNT"):
                problem = f"{function} needs a table and a column, such as {_text(table)}.amount."
                if function == "COUNT":
                    problem += " Or write .* for all rows."
                raise self._error(name or table, problem)
            field = None if name.type == "STAR" else self._field(name, scope)
            if field and function in ("SUM", "AVG", "MIN", "MAX") and field.kind not in ("number", "boolean"):
                raise self._error(name, f"{function} needs numbers, and this column's kind is {field.kind}.")
        else:
            name, formula = table, self._value(column, scope, "forbidden")
            assert isinstance(formula, Arithmetic)
            field = formula
        to_entity = events.entity_end if events.node_type is None else events.relation
        others = [column for column, (_, via) in scope.refers_to.items() if via != to_entity]
        if function == "LIST_DISTINCT" and not (
            isinstance(field, QueryColumn) and field.via not in (None, to_entity)
        ):
            advice = f"such as {_text(table)}.{others[0]}" if others else "and this table has none"
            raise self._error(name, f"LIST_DISTINCT needs a link to what is recommended, {advice}.")
        window = self._window(start, stop, unit, window_rule)
        condition = self._condition(where, scope, "forbidden") if where else None
        return Aggregate(function.lower(), events, field, condition, *window)

    def _window(self, start: Any, stop: Any, unit: Any, window_rule: str) -> tuple[float, float]:
        """A window's start and stop in the graph's unit of time, from their words."""
        if unit and self._schema.time != "date":
            raise self._error(
                unit, "The graph's times are numbers, so a window has no unit. Leave the unit out."
            )
        units = UNITS | {name[:-1]: size for name, size in UNITS.items()}
        size = DAY if self._schema.time == "date" else 1
        if unit:
            size = units[self._choice(unit, units, "There is no unit")]
        if float(start) >= float(stop):
            raise self._error(stop, "A window must end after it starts.")
        if math.isinf(float(stop) * size):
            raise self._error(stop, "This is too far off. Shorten the window.")
        if self._schema.time == "date" and (float(stop) - float(start)) * size < 1:
            raise self._error(stop, "This window is shorter than one microsecond. Lengthen it.")
        if window_rule == "future" and float(start) < 0:
            raise self._error(start, "What is predicted must lie ahead. Start its window at 0 or later.")
        if window_rule == "past" and float(stop) > 0:
            raise self._error(stop, "WHERE may look only at the past. End its window at 0 or earlier.")
        return float(start) * size, float(stop) * size

    def _value(self, tree: Any, scope: _Scope, window_rule: str, depth: int = 0) -> Value:
        word = _first_word(tree)
        if tree.data == "column":
            return self._column(tree, scope)
        if tree.data == "aggregate":
            return self._aggregate(tree, window_rule)
        if tree.data not in _VALUES or (tree.data == "constant" and word.type != "NUMBER"):
            raise self._error(word, "A number is needed here.")
        if tree.data == "constant":
            return float(word)
        if depth > _MOST_DEPTH:
            raise self._error(word, f"A formula has at most {_MOST_DEPTH} steps.")
        if tree.data == "negative":
            return Arithmetic("-", (0.0, self._number(tree.children[1], scope, window_rule, depth + 1)))
        left, operator, right = tree.children
        first, second = (self._number(side, scope, window_rule, depth + 1) for side in (left, right))
        return Arithmetic(str(operator), (first, second))

    def _number(self, tree: Any, scope: _Scope, window_rule: str, depth: int) -> Value:
        value = self._value(tree, scope, window_rule, depth)
        if (kind := self._kind(value)) != "number":
            raise self._error(_first_word(tree), f"A formula needs numbers, and this is {kind}.")
        return value

    def _kind(self, value: Value) -> str:
        """What the value can be compared with: "number", "a date", "text" or "a list"."""
        if isinstance(value, Aggregate) and value.function == "list_distinct":
            return "a list"
        if not isinstance(value, QueryColumn):
            return "number"
        if value.kind == "date" or (value.kind == "time" and self._schema.time == "date"):
            return "a date"
        return "number" if value.is_numeric else "text"

    def _literal_word(self, tree: Any, scope: _Scope, other: Value) -> Any:
        """The word, if this side of a comparison is a literal. `other` is the other side."""
        word = _first_word(tree)
        if tree.data == "constant":
            return word
        if tree.data != "column" or tree.children[1] is not None:
            return None
        is_column = plain(_text(word)) in map(plain, self._fields(scope))
        is_text = word.type == "QUOTED" and self._kind(other) == "text"  # as in = "Germany"
        return word if is_text or not is_column or word.lower() in ("true", "false") else None

    def _difference(self, left: Value, right: Value, operator: str, word: Any) -> Comparison:
        """A comparison of two values, as one of their difference with 0."""
        kinds = self._kind(left), self._kind(right)
        if kinds[0] != kinds[1] or (kinds[0] == "text" and operator != "in"):
            raise self._error(word, f"This cannot compare {kinds[0]} with {kinds[1]}.")
        return Comparison(
            Arithmetic("differs" if kinds[0] == "text" else "-", (left, right)), operator, (0.0,)
        )

    def _literal(self, word: Any, value: Value, operator: str) -> float | str:
        kind = value.kind if isinstance(value, QueryColumn) else "number"
        text = _text(word)
        if word.type == "NAME" and text.lower() not in ("true", "false"):
            advice = (
                "Write IS NULL" if text.lower() == "null" else f"Write text in single quotes, as '{text}'"
            )
            raise self._error(word, f"A comparison needs a number, true, false or text. {advice}.")
        if kind == "date" or (kind == "time" and self._schema.time == "date"):
            try:
                return one_time(text, self._schema.model_copy(update={"time": "date"}), "This")
            except UserError as error:
                raise self._error(word, str(error)) from None
        if kind in ("number", "boolean", "time") or operator != "in":
            if word.type in ("STRING", "QUOTED"):
                raise self._error(word, "This comparison needs a number.")
            return float(text.lower() == "true" if word.type == "NAME" else text)
        return text

    def _condition(self, tree: Any, scope: _Scope, window_rule: str) -> Expression:
        while tree.data == "negation" and tree.children[0].data == "negation":  # they cancel out
            tree = tree.children[0].children[0]
        if tree.data in ("any", "all", "negation"):
            operator: Any = {"any": "or", "all": "and", "negation": "not"}[tree.data]
            return Logic(
                operator, tuple(self._condition(child, scope, window_rule) for child in tree.children)
            )
        if tree.data in _VALUES:
            value = self._value(tree, scope, window_rule)
            if not (isinstance(value, QueryColumn) and value.kind == "boolean"):
                raise self._error(
                    _first_word(tree), "This is neither true nor false. Compare it, such as with > 0."
                )
            return value
        subject, operator_word, *words = tree.children
        value = self._value(subject, scope, window_rule)
        if isinstance(value, Aggregate) and value.function == "list_distinct":
            raise self._error(_first_word(subject), "A list cannot be compared. Use COUNT_DISTINCT.")
        if tree.data == "nullness":
            operator = "null"
        elif operator_word in ("<", "<=", ">", ">="):
            operator = str(operator_word)
        else:
            operator = "in"
        if tree.data != "comparison":
            comparison = Comparison(
                value, operator, tuple(self._literal(word, value, operator) for word in words)
            )
        elif word := self._literal_word(words[0], scope, value):
            comparison = Comparison(value, operator, (self._literal(word, value, operator),))
        else:
            comparison = self._difference(
                value, self._value(words[0], scope, window_rule), operator, operator_word
            )
        if operator == "null" and isinstance(value, Aggregate) and not value.function.startswith("count"):
            # As in SQL, an aggregate IS NULL if it has no values. Here a sum of no values is 0 and not null,
            # so test the count instead.
            comparison = Comparison(replace(value, function="count"), "in", (0.0,))
        return (
            Logic("not", (comparison,)) if str(operator_word).lower() in ("not", "!=", "<>") else comparison
        )

    def query(self, tree: Any) -> Query:
        target, rank, top, entity, key, where = tree.children
        self._entity = self._schema.type_names.index(
            self._choice(entity, self._schema.type_names, "The graph has no type")
        )
        scope = self._type_scope(self._entity)
        if key:
            self._choice(key, [scope.table.roles.names["id"], "id"], f"The id of {scope.table.name} is not")
        is_value = target.data in _VALUES
        label = (self._value if is_value else self._condition)(target, scope, "future")
        condition = self._condition(where, scope, "past") if where else None
        query = Query(self._text, self._entity, label, condition)
        word = _first_word(target)
        if not any(values_in(label)):
            raise self._error(word, "This is the same for every example. Predict a column or an aggregate.")
        if query.aggregates and query.fields:
            raise self._error(word, "Predict either aggregates or columns. Put the columns after WHERE.")
        if any(field.via is not None or field.name in ("id", "time") for field in query.fields):
            raise self._error(
                word, f"Only a feature or the label of {scope.table.name} itself can be predicted."
            )
        if isinstance(label, QueryColumn) and label.kind in ("date", "text"):
            raise self._error(
                word, "Only numbers and categories can be predicted. Compare this column with a value."
            )
        if not (isinstance(label, Aggregate) and label.function == "list_distinct"):
            if rank:
                raise self._error(rank, "Only a list can be ranked. Write LIST_DISTINCT(table.link, …).")
            return query
        if top and not (top.isdecimal() and 1 <= int(top[:100]) <= MAX_TOP):
            raise self._error(top, f"TOP needs a whole number from 1 to {MAX_TOP}.")
        return replace(query, top=int(top or DEFAULT_TOP))


def _syntax_error(text: str, error: lark.UnexpectedInput) -> UserError:
    word = getattr(error, "token", None)
    expected = getattr(error, "accepts", None) or getattr(error, "allowed", ())
    choices = " or ".join(sorted({_WORDS.get(terminal, terminal) for terminal in expected}))
    if word is not None and word.type == "$END":
        start, problem = len(text), "ends too early"
    else:
        start = error.pos_in_stream or 0
        problem = f"cannot have {str(word or text[start])!r} here"
    return _pointing(text, start, len(word or " "), f"The query {problem}. It needs {choices}.")


def parse_query(text: str, schema: Schema, label_kind: Callable[[int], str]) -> Query:
    """The query that a text states. `label_kind` gives the kind of a node type's stored labels."""
    text = re.sub(r"[\n\r\t]", " ", text).strip().removesuffix(";")
    depths = accumulate({"(": 1, ")": -1}.get(letter, 0) for letter in text)
    if len(text) > _LONGEST or max(depths, default=0) > _MOST_DEPTH:
        raise UserError(f"A query has at most {_LONGEST:,} characters, and {_MOST_DEPTH} levels of brackets.")
    try:
        return _Resolver(text, schema, label_kind).query(_parser().parse(text))
    except lark.UnexpectedInput as error:
        raise _syntax_error(text, error) from None
    except RecursionError:
        raise UserError("The query is nested too deeply. Simplify it.") from None
