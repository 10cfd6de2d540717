"""A graph's schema: its types, its relations, and the role and format of each of their columns.

`partition` finds the schema, and the graph stores it. Every later table is read by it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import pyarrow as pa
from pydantic import BaseModel, Field

Kind = Literal["number", "boolean", "date", "category", "list", "text"]

Direction = Literal["undirected", "forward", "both"]

TimeKind = Literal["date", "number"]
NO_TIME = float("-inf")  # times are float64: microseconds since 1970 in UTC, or the user's numbers
FOREVER = float("inf")  # the `until` of a link that has not ended
MAX_CATEGORIES = 1000  # that a column is encoded with
DAY = 86_400e6  # in microseconds

SPLITS = ("train", "val", "test")
TRAIN = 0
VAL = 1
TEST = 2
NO_SPLIT = -1
EDGE_SPLITS = (TRAIN,) * 8 + (VAL, TEST)  # of edges without a `split`, by their hash


@dataclass(frozen=True)
class Feature:
    """A feature column. `spelling` is the format of its text: a decimal mark, or the order of a date."""

    name: str
    kind: Kind
    width: int = 1
    spelling: str | None = None
    halved: bool = False  # lists in float16 and numbers in float32, instead of float32 and float64
    doubled: bool = False  # a list in float64, as float32 would round its large numbers together
    text_model: str | None = None  # the model that embeds the text; without a model, words are hashed
    revision: str | None = None  # of that model
    rewrite: tuple[str, str] | None = None  # a pattern and its replacement, for text before it is read
    known_at: str | None = None  # the stored name of the column that says when its values became known
    is_guard: bool = False  # a `known_at` column: other features are null until its time. It is no input

    @property
    def is_vector(self) -> bool:
        """Whether the feature is stored as a list of `width` numbers."""
        return self.kind == "list" or self.text_model is not None

    @property
    def as_is(self) -> bool:
        """Whether the feature is a list called `features`, which is neither filled nor scaled."""
        return self.kind == "list" and plain(self.name) == "features"

    @property
    def is_fitted(self) -> bool:
        """Whether the feature's encoding depends on the training rows."""
        return not self.as_is and self.kind != "text"

    @property
    def stored_name(self) -> str:
        """The column's name in the store. The prefix keeps users' names apart from the store's own."""
        return f"x_{plain(self.name)}"


@dataclass(frozen=True)
class Roles:
    """The user's column name for each role (`id`, `label`, `src`, …) that a table has, and its features."""

    names: dict[str, str] = field(default_factory=dict)
    features: tuple[Feature, ...] = ()
    # How the table was read, so that new rows are read the same way.
    header: tuple[str, ...] = ()  # the column names of files that have no header
    flagged: tuple[str, ...] = ()  # the kinds whose format the user gave
    decimal: str | None = None  # of labels and weights
    time_kind: TimeKind | None = None  # None if the times come from a link, or all are null
    time_spelling: str | None = None  # the format of its times
    unused: tuple[str, ...] = ()  # the table's other columns
    has_history: bool = False  # of a link: whether it has changed in some row, as `store/links.py` describes

    @property
    def inputs(self) -> list[Feature]:
        """The features that a model reads: all but the `known_at` columns."""
        return [feature for feature in self.features if not feature.is_guard]

    @property
    def known_at_columns(self) -> list[Feature]:
        return [feature for feature in self.features if feature.is_guard]


class EdgeType(NamedTuple):
    """One direction of a relation's edges. A relation that goes both ways has a second, reversed type."""

    relation: int
    src: int  # the node types of its ends
    dst: int
    is_reversed: bool = False


class LinkPath(NamedTuple):
    """Two links, one after the other, such as from an order's line to the order and on to its customer."""

    first: int  # a relation
    second: int


@dataclass(frozen=True)
class Metagraph:
    """Which types of node there are, and which types of edge join them. Both are numbered from 0."""

    node_types: int = 1
    edge_types: tuple[EdgeType, ...] = (EdgeType(0, 0, 0),)

    @property
    def is_plain(self) -> bool:
        """Whether there is one type of node and one type of edge."""
        return self.node_types == len(self.edge_types) == 1

    @cached_property
    def incoming(self) -> list[list[int]]:
        """For each node type, the edge types that end at it."""
        incoming: list[list[int]] = [[] for _ in range(self.node_types)]
        for number, edge_type in enumerate(self.edge_types):
            incoming[edge_type.dst].append(number)
        return incoming

    def edge_types_of(self, relation: int) -> list[int]:
        """A relation's edge types: the given direction, and then the reverse if there is one."""
        return [number for number, edge_type in enumerate(self.edge_types) if edge_type.relation == relation]


@lru_cache(1024)
def plain(name: str) -> str:
    """A column name without the differences that people do not mean: letter case and spacing."""
    return "_".join(name.casefold().split())


class NodeType(BaseModel):
    """A type of node, and how its table was read."""

    name: str = "node"
    key_type: Literal["integer", "text"]
    roles: Roles
    has_table: bool = True
    adds_unknown: bool = False  # an id that only an edge names is a node too
    next_row: int = 0  # with `id: "@row"`: no id below this is given out again

    @property
    def arrow_key_type(self) -> pa.DataType:
        return pa.int64() if self.key_type == "integer" else pa.string()


class RelationShape(BaseModel):
    """All that a model knows of a relation."""

    name: str = "edge"
    src: str = "node"  # the types of its ends
    dst: str = "node"
    direction: Direction

    def __str__(self) -> str:
        return f"{self.name} ({self.src} to {self.dst}, {self.direction})"


class Relation(RelationShape):
    """A relation, and how its table was read."""

    merge: Literal["max", "sum"]
    roles: Roles
    is_link: bool = False  # a foreign key in the table of `src`
    shared_table: tuple[str, str, str] | None = None  # its table's name, and the column and value of its rows


def metagraph_of(type_names: Sequence[str], relations: Sequence[RelationShape]) -> Metagraph:
    edge_types = []
    for number, relation in enumerate(relations):
        src = type_names.index(relation.src)
        dst = type_names.index(relation.dst)
        edge_types.append(EdgeType(number, src, dst))
        if relation.direction == "both":
            edge_types.append(EdgeType(number, dst, src, is_reversed=True))
    return Metagraph(len(type_names), tuple(edge_types))


class Schema(BaseModel):
    """A graph's node types and relations. Each is numbered by its place in its list."""

    node_types: list[NodeType] = Field(min_length=1)
    relations: list[Relation] = Field(min_length=1)
    time: TimeKind | None = None  # what the `time` columns hold
    drops_unknown: bool = False  # as --drop-unknown

    @property
    def type_names(self) -> list[str]:
        return [node_type.name for node_type in self.node_types]

    @property
    def relation_names(self) -> list[str]:
        return [relation.name for relation in self.relations]

    @cached_property
    def metagraph(self) -> Metagraph:
        return metagraph_of(self.type_names, self.relations)

    @property
    def edge_types(self) -> tuple[EdgeType, ...]:
        return self.metagraph.edge_types

    @property
    def is_plain(self) -> bool:
        return self.metagraph.is_plain

    @property
    def tables(self) -> list[NodeType | Relation]:
        return [*self.node_types, *self.relations]

    @property
    def only_relation(self) -> int | None:
        """The graph's only relation, or None. Links are ignored, unless a link is the only relation."""
        numbers = [
            number
            for number, relation in enumerate(self.relations)
            if not relation.is_link or len(self.relations) == 1
        ]
        return numbers[0] if len(numbers) == 1 else None

    def ends(self, relation: int) -> tuple[int, int]:
        """The node types of a relation's sources and destinations."""
        definition = self.relations[relation]
        return self.type_names.index(definition.src), self.type_names.index(definition.dst)

    def links(self, node_type: int) -> dict[int, str]:
        """The relations that are foreign keys of this type, and their columns."""
        name = self.node_types[node_type].name
        relations = enumerate(self.relations)
        return {
            number: relation.roles.names["dst"]
            for number, relation in relations
            if relation.is_link and relation.src == name
        }

    def link_paths(self, node_type: int) -> list[LinkPath]:
        """The paths of two links that end at this type."""
        links = [number for number, relation in enumerate(self.relations) if relation.is_link]
        return [
            LinkPath(first, second)
            for second in links
            if self.ends(second)[1] == node_type
            for first in links
            if self.ends(first)[1] == self.ends(second)[0]
        ]

    def path_name(self, path: LinkPath) -> str:
        """A name such as `lines.order_id.customer_id`: the first table, and each link's column."""
        return f"{self.relations[path.first].name}.{self.relations[path.second].roles.names['dst']}"

    @property
    def has_link_history(self) -> bool:
        return any(relation.roles.has_history for relation in self.relations)

    @property
    def timed_types(self) -> list[bool]:
        """For each node type, whether its nodes have times."""
        return ["time" in node_type.roles.names for node_type in self.node_types]

    @property
    def time_roles(self) -> Roles:
        """The roles of a table that shows the graph's format of times. Empty roles if the tables disagree."""
        with_format = [table.roles for table in self.tables if table.roles.time_spelling]
        return with_format[0] if len({roles.time_spelling for roles in with_format}) == 1 else Roles()

    def is_timed(self, relation: int) -> bool:
        """Whether a relation's edges have times, from a column of the edges or from their ends."""
        has_time_column = "time" in self.relations[relation].roles.names
        return has_time_column or any(self.timed_types[end] for end in self.ends(relation))

    def gives_time(self, relation: int) -> bool:
        """Whether the relation is a link through which its source nodes get their time."""
        definition = self.relations[relation]
        roles = self.node_types[self.type_names.index(definition.src)].roles
        return definition.is_link and roles.names.get("time") == definition.roles.names["dst"]
