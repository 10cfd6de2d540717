"""The schema that a user writes: a graph's tables, and what their columns mean."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, get_args

import numpy as np
import pyarrow as pa
import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dist_gnn.config import parse_yaml
from dist_gnn.errors import UserError, listed, shown, suggestion
from dist_gnn.files import Location
from dist_gnn.tables.schema.definition import Direction, plain

MAX_TYPES = 100
MAX_RELATIONS = 1000
MATRIX_COLUMN = "features"  # the column that a matrix beside a table becomes
_SCHEMA_KEYS = b"dist_gnn.schema"  # in an Arrow table's metadata
_OTHER_NAMES = {  # synonyms of keys, for suggestions that similar spelling would not find
    **dict.fromkeys(["file", "path", "files"], "table"),
    **dict.fromkeys(["key", "primary_key", "id_column"], "id"),
    **dict.fromkeys(["foreign_keys", "references"], "links"),
    **dict.fromkeys(["source", "from"], "src"),
    **dict.fromkeys(["destination", "target", "to"], "dst"),
    **dict.fromkeys(["tables", "types"], "nodes"),
    **dict.fromkeys(["timestamp", "date", "time_column"], "time"),
    **dict.fromkeys(["number", "numeric", "numerical"], "numbers"),
    "relations": "edges",
    "query": "sql",
}


def _names(given: Any) -> Any:
    """A list of names from the text `a,b`. Any other value stays as it is."""
    return [name.strip() for name in given.split(",") if name.strip()] if isinstance(given, str) else given


def joined_names(given: Any) -> Any:
    """The name of a key from a list of its columns. Any other value stays as it is."""
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else given


def _is_matrix_file(name: Any) -> bool:
    return isinstance(name, str | os.PathLike) and str(name).partition("?")[0].lower().endswith(".npy")


def _split_features(given: Any) -> tuple[Any, list[Any]]:
    """The names in `features`, with `MATRIX_COLUMN` in place of a matrix; and the matrices."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        return [MATRIX_COLUMN], [given]
    names = [given] if isinstance(given, os.PathLike) else _names(given)
    if not isinstance(names, list | tuple):
        return given, []
    matrices = [str(name) for name in names if _is_matrix_file(name)]
    return [MATRIX_COLUMN if _is_matrix_file(name) else name for name in names], matrices


def with_schema_keys(table: pa.Table, keys: Mapping[str, str]) -> pa.Table:
    """The table with some keys of its schema in its metadata. A user's keys and flags override them."""
    return table.replace_schema_metadata({_SCHEMA_KEYS: json.dumps(keys)})


Names = Annotated[list[str], BeforeValidator(_names)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class TableSchema(_Section):
    """The keys that a table of nodes and a table of edges have in common."""

    table: Any = None
    sql: str | None = None
    header: Names | None = None
    label: str | None = None  # a role that is not named takes the column of its own name, if there is one
    split: str | None = None
    time: str | None = None  # never found by its name alone. In a node type, it may name a link
    features: Names | None = None
    exclude: Annotated[Names, BeforeValidator(lambda given: [] if given is None else given)] = []
    categorical: Names = []
    text: Names = []
    numbers: Names = []
    dates: Names = []
    matrix: Any = None  # the `.npy` file or the array that `features` gave. It is no key of the file

    @model_validator(mode="before")
    @classmethod
    def _take_matrix(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        if "matrix" in given:
            raise UserError("Unknown key `matrix`. Give a matrix under `features`, as in features: x.npy.")
        names, matrices = _split_features(given.get("features"))
        if len(matrices) > 1:
            raise UserError(f"A table takes one matrix of features, not {listed(matrices)}. Join them first.")
        return {**given, "features": names, "matrix": matrices[0]} if matrices else given

    @model_validator(mode="before")
    @classmethod
    def _add_keys_of_table(cls, given: Any) -> Any:
        table = given.get("table") if isinstance(given, Mapping) else None
        if not isinstance(table, pa.Table):
            return given
        keys = json.loads((table.schema.metadata or {}).get(_SCHEMA_KEYS, "{}"))
        columns = set(table.column_names) - set(_names(given.get("exclude")) or ())
        return dict(given) | {
            key: value
            for key, value in keys.items()
            if key in cls.model_fields and given.get(key) is None and (key == "direction" or value in columns)
        }

    @property
    def has_rows(self) -> bool:
        return self.table is not None or self.sql is not None


class NodeSchema(TableSchema):
    id: Annotated[str, BeforeValidator(joined_names)] = "id"
    graph: str | None = None
    links: dict[str, str] = {}  # column: type
    known_at: dict[str, Names] = {}  # column of times: the columns that are null until then
    add_unknown: bool = False  # as the flag, for this type alone

    @property
    def time_from(self) -> str | None:
        """The linked type from which this type's rows take their time, if `time` names a link."""
        linked_types = {plain(column): type_name for column, type_name in self.links.items()}
        return linked_types.get(plain(self.time or ""))


class EdgeSchema(TableSchema):
    src: dict[str, str] | str | None = None  # column: type; or the type alone, for the column `src`
    dst: dict[str, str] | str | None = None
    weight: str | None = None
    direction: Direction | None = None
    relation: str | None = None  # each value of this column is a relation of its own


class SchemaFile(_Section):
    """A schema as the user wrote it, before any table is read."""

    nodes: dict[str, Annotated[NodeSchema, BeforeValidator(lambda given: {} if given is None else given)]]
    edges: dict[str, EdgeSchema] = {}
    database: str | None = Field(default=None, repr=False)
    _folder: str = ""

    @property
    def folder(self) -> Location:
        """The folder that the schema's paths are relative to."""
        return Location(self._folder or ".")

    def is_in_database(self, table: Any) -> bool:
        """Whether `table` names a table of the schema's database. A name with a slash is a file's."""
        return self.database is not None and isinstance(table, str) and "/" not in table

    def end(self, name: str, role: str) -> tuple[str, str]:
        """The column and the type of a relation's `src` or `dst`."""
        given = getattr(self.edges[name], role)
        if given is None and len(self.nodes) == 1:
            given = next(iter(self.nodes))
        given = {role: given} if isinstance(given, str) else given
        if len(given or ()) != 1:
            raise UserError(
                f"edges.{name}.{role} needs one column and its type, such as "
                f"{role}: {{user_id: {next(iter(self.nodes))}}}."
            )
        return next(iter(given.items()))


def is_schema_section(given: Any) -> bool:
    """Whether `partition` got a schema's `nodes` or `edges` instead of a table."""
    is_mapping = isinstance(given, Mapping) and len(given) > 0
    return is_mapping and all(entry is None or isinstance(entry, Mapping) for entry in given.values())


def _explain(problem: Mapping[str, Any]) -> str:
    """One of pydantic's errors as a message that names the key and the remedy."""
    path = [str(step) for step in problem["loc"]]
    key = ".".join(path[:3])
    if problem["type"] == "missing":
        return f"The key {key} is missing. Add it."
    if problem["type"] == "extra_forbidden" and path[::2] == ["edges", "known_at"]:
        return f"{key}: known_at is for types. List this table under `nodes`, with its two ends as `links`."
    if problem["type"] == "extra_forbidden":
        section: type[_Section] = SchemaFile
        if len(path) > 1:
            section = NodeSchema if path[0] == "nodes" else EdgeSchema
        word = path[-1].lower()
        nearest = _OTHER_NAMES[word] if _OTHER_NAMES.get(word) in section.model_fields else word
        keys = [name for name in section.model_fields if name != "matrix"]
        return f"Unknown key {key}. {suggestion(nearest, keys)}"
    reason = problem["msg"]
    if problem["type"] in ("model_type", "dict_type"):
        examples = {"links": "{buyer: user}", "src": "{buyer: user}", "dst": "{item: product}"}
        examples["known_at"] = "{landed: [delay]}"
        example = "{user: {table: users.csv}}" if len(path) == 1 else "{table: users.csv}"
        reason = f"Write it as a mapping, such as {examples.get(key.split('.')[-1], example)}"
    if problem["type"] == "literal_error":
        reason = suggestion(str(problem["input"]), get_args(Direction)).rstrip(".")
    if not reason.endswith("?"):
        reason += "."
    return f"Bad value {shown(problem['input'])} for {key}. {reason}"


def _check_names(schema: SchemaFile) -> None:
    """Refuses a schema whose types and relations are missing, unknown, unused or too many."""
    if not 1 <= len(schema.nodes) <= MAX_TYPES:
        raise UserError(f"nodes has {len(schema.nodes)} types. Give from 1 to {MAX_TYPES} types.")
    types = dict[str, str]()  # by the key that names each
    links = []
    for name, nodes in schema.nodes.items():
        if not nodes.has_rows and (given := sorted(nodes.model_fields_set - {"table", "sql"})):
            raise UserError(
                f"nodes.{name}.{given[0]} needs nodes.{name}.table. Add the table, or write {name}: {{}}."
            )
        types |= {f"nodes.{name}.links.{column}": type_name for column, type_name in nodes.links.items()}
        links += [f"{name}.{column}" for column in nodes.links]
    for name, relation in schema.edges.items():
        if not relation.has_rows:
            raise UserError(f"The key edges.{name}.table is missing. Add it.")
        if name in links:
            raise UserError(f"edges.{name} has the name of a link. Rename edges.{name}.")
        types |= {f"edges.{name}.{role}": schema.end(name, role)[1] for role in ("src", "dst")}
    for key, type_name in types.items():
        if type_name not in schema.nodes:
            hint = suggestion(type_name, schema.nodes)
            raise UserError(
                f"{key} names the unknown type {type_name!r}. {hint} A type without a table is written "
                f"{type_name}: {{}} under nodes."
            )
    for name, nodes in schema.nodes.items():
        if not nodes.has_rows and name not in types.values():
            raise UserError(
                f"nodes.{name} has no table, and no link or edge names it. "
                f"Add nodes.{name}.table, or drop the node type."
            )
    if not 1 <= len(links) + len(schema.edges) <= MAX_RELATIONS:
        raise UserError(
            f"There are {len(links) + len(schema.edges)} relations. "
            f"Give from 1 to {MAX_RELATIONS}, as `edges` or as a type's `links`."
        )
    if unfit := [name for name in (*schema.nodes, *schema.edges, *links) if "=" in name or not name]:
        raise UserError(f"The name {unfit[0]!r} is empty or has a '='. Rename it.")


def _check_inherited_times(schema: SchemaFile) -> None:
    for name in schema.nodes:
        chain = [name]
        while source := schema.nodes[chain[-1]].time_from:
            if source in chain or not schema.nodes[source].time:
                fault = "leads in a circle" if source in chain else f"links to {source}, which has no `time`"
                raise UserError(f"nodes.{chain[-1]}.time {fault}. Name a column of times there.")
            chain.append(source)


def _refuse_repeated_keys(node: yaml.Node | None, depth: int = 4) -> None:
    """Refuses a key that comes twice. YAML would keep the last, and silently lose a table or a link."""
    if isinstance(node, yaml.MappingNode) and depth:
        keys = [key.value for key, _ in node.value]
        for place, (key, value) in enumerate(node.value):
            if key.value in keys[:place]:
                raise UserError(
                    f"The key {key.value!r} comes twice, on line {key.start_mark.line + 1}. Keep one."
                )
            _refuse_repeated_keys(value, depth - 1)


def _resolve_path(file: Location, table: Any) -> Any:
    """Resolves a table's path, which is relative to the schema file."""
    if not isinstance(table, str):
        raise UserError(f"The table {shown(table)} is not a path. Give a file, a folder, a glob or a URI.")
    is_relative = "://" not in table and not os.path.isabs(os.path.expanduser(table))
    return (file.parent / table).uri if is_relative else table


def read_schema(source: Any, is_whole: bool = True) -> SchemaFile:
    """Reads a schema from a YAML file or a mapping. A mapping's tables may also be in memory.

    An update's schema need not be whole, as only its tables are used.
    """
    file = None if isinstance(source, Mapping) else Location(source)
    if file and not file.info().is_file:
        raise UserError(f"The schema {source} is not a file. Check the path.")
    text = file.read() if file else b""
    content = parse_yaml(text, str(file)) if file else source
    try:
        _refuse_repeated_keys(yaml.compose(text, yaml.SafeLoader))
        if not isinstance(content, Mapping):
            raise UserError("It holds no schema. It needs a key `nodes`, with a type on each line below it.")
        try:
            schema = SchemaFile.model_validate(content if is_whole else {"nodes": {}, **content})
        except ValidationError as error:
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise UserError(_explain(problems[0])) from None
        if is_whole:
            _check_names(schema)
            _check_inherited_times(schema)
        for section in (schema.nodes, schema.edges):
            for name, entry in section.items():
                if entry.table is not None and entry.sql is not None:
                    raise UserError(f"{name} has both `table` and `sql`. Keep one.")
                if file and entry.table is not None and not schema.is_in_database(entry.table):
                    entry = entry.model_copy(update={"table": _resolve_path(file, entry.table)})
                if file and entry.matrix is not None:
                    entry = entry.model_copy(update={"matrix": _resolve_path(file, entry.matrix)})
                section[name] = entry  # type: ignore[assignment]
        if file:
            if schema.database:
                schema = schema.model_copy(update={"database": _resolve_path(file, schema.database)})
            schema._folder = file.parent.uri
    except UserError as error:
        raise UserError(f"{file or 'The schema'}: {error}") from None
    return schema
