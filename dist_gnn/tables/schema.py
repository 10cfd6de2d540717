"""What the columns of a graph's tables are: shared by the reader, the store and saved models."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Kind = Literal["number", "boolean", "date", "category", "list", "text"]

TimeKind = Literal["date", "number"]
NO_TIME = float("-inf")  # times are float64: microseconds since 1970 in UTC, or the user's numbers
DAY = 86_400e6

SPLITS = ("train", "val", "test")
TRAIN = 0
VAL = 1
TEST = 2
NO_SPLIT = -1
EDGE_SPLITS = (TRAIN,) * 8 + (VAL, TEST)  # of edges without a `split`, by their hash


@dataclass(frozen=True)
class Feature:
    """A feature column. `spelling` is how its text was written: a decimal mark, or the order of a date."""

    name: str
    kind: Kind
    width: int = 1
    spelling: str | None = None
    halved: bool = False  # lists in float16 and numbers in float32, instead of float32 and float64
    doubled: bool = False  # a list in float64, as float32 would round its large numbers together
    text_model: str | None = None  # it embeds a text; without one, words are hashed
    revision: str | None = None  # of that model

    @property
    def is_vector(self) -> bool:
        """Whether it is stored as a list of `width` numbers."""
        return self.kind == "list" or self.text_model is not None

    @property
    def as_is(self) -> bool:
        """A list called `features` is neither filled nor scaled."""
        return self.kind == "list" and plain(self.name) == "features"

    @property
    def is_fitted(self) -> bool:
        """Whether its encoding depends on the training rows."""
        return not self.as_is and self.kind != "text"

    @property
    def stored_name(self) -> str:
        """The prefix keeps users' names apart from the store's own."""
        return f"x_{plain(self.name)}"


@dataclass(frozen=True)
class Roles:
    """The user's column name for each role (`id`, `label`, `src`, …) that a table has, and its features."""

    names: dict[str, str] = field(default_factory=dict)
    features: tuple[Feature, ...] = ()
    # How it was read, so that new rows are read the same way.
    header: tuple[str, ...] = ()  # of files without one
    flagged: tuple[str, ...] = ()  # the kinds whose spelling the user gave
    decimal: str | None = None  # of labels and weights
    time_kind: TimeKind | None = None  # None if the times come from a link, or all are gaps
    time_spelling: str | None = None


class EdgeType(NamedTuple):
    """A relation's edges as they carry messages. One that goes both ways has a second, reversed type."""

    relation: int
    src: int  # the node types of its ends
    dst: int
    is_reversed: bool = False


@dataclass(frozen=True)
class Metagraph:
    """Which types of node there are, and which types of edge join them. Both are numbered from 0."""

    node_types: int = 1
    edge_types: tuple[EdgeType, ...] = (EdgeType(0, 0, 0),)

    @property
    def is_plain(self) -> bool:
        return self.node_types == len(self.edge_types) == 1

    @cached_property
    def incoming(self) -> list[list[int]]:
        """For each node type, the edge types that end at it."""
        numbered = list(enumerate(self.edge_types))
        return [[of for of, each in numbered if each.dst == dst] for dst in range(self.node_types)]

    def of_relation(self, relation: int) -> list[int]:
        """Its edge type as it was given, and then any reversed one."""
        return [of for of, each in enumerate(self.edge_types) if each.relation == relation]


def plain(name: str) -> str:
    """A column name without the differences that people do not mean: letter case and spacing."""
    return "_".join(name.casefold().split())
