"""What the columns of a graph's tables are: shared by the reader, the store and saved models."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["number", "boolean", "date", "category", "list"]

SPLITS = ("train", "val", "test")
TRAIN = 0
VAL = 1
TEST = 2
NO_SPLIT = -1


@dataclass(frozen=True)
class Feature:
    """A feature column. `spelling` is how its text was written: a decimal mark, or the order of a date."""

    name: str
    kind: Kind
    width: int = 1
    spelling: str | None = None
    halved: bool = False  # lists in float16 and numbers in float32, instead of float32 and float64
    doubled: bool = False  # a list in float64, as float32 would round its large numbers together

    @property
    def as_is(self) -> bool:
        """A list called `features` is neither filled nor scaled."""
        return self.kind == "list" and plain(self.name) == "features"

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


def plain(name: str) -> str:
    """A column name without the differences that people do not mean: letter case and spacing."""
    return "_".join(name.casefold().split())
