"""What one table's names and values suggest about its key, its times and its columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pandas.util import hash_array

from dist_gnn.errors import UserError
from dist_gnn.tables.cells.features import kind_of_column
from dist_gnn.tables.cells.keys import as_key_lists, key_part
from dist_gnn.tables.cells.parsing import BadValue, with_null_words_removed
from dist_gnn.tables.cells.values import are_null_keys, decoded, is_text, link_keys
from dist_gnn.tables.schema.definition import Kind, plain
from dist_gnn.tables.schema.evidence import Evidence, gather_evidence
from dist_gnn.tables.source import Table

ID_LIKE_NAME = re.compile(r"(^|[\W_])(?i:id|key|uuid|sku)$|[a-z](Id|ID|Key)$")
_MOST_VALUES = 100_000  # that are kept of a column whose name does not suggest a key


def stem(name: str) -> str:
    """What a table or a key is named after: `categories` and `categoryId` both give `category`."""
    word = re.sub(r"[\W_]", "", name.rpartition(".")[2].lower())
    word = re.sub(r"(id|key)$", "", word) if ID_LIKE_NAME.search(name) or word.endswith("id") else word
    return re.sub(r"(?<=ss|us|.x)es$|(?<![su])s$", "", re.sub(r"ies$", "y", word))


@dataclass
class Column:
    kind: Kind | None  # None if it cannot be a feature
    is_mixed: bool  # some values are not of that kind
    filled: int = 0  # rows that have a value
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # of its distinct keys
    is_whole: bool = True  # whether those are all of them
    has_lists: bool = False

    def share_in(self, other: "Column") -> float:
        return float(np.isin(self.hashes, other.hashes).mean()) if len(self.hashes) else 0.0


def _described(table: Table, name: str, seen: Evidence) -> Column:
    try:
        kind = kind_of_column(table, name, seen, is_named=False) if seen.values else None
    except UserError:
        kind = None
    is_binary = any(pa.types.is_binary(each) for each in table.types(name))
    is_ragged = kind == "list" and len(seen.widths) > 1
    return Column(
        None if is_binary or is_ragged else kind, kind in ("number", "date") and kind in seen.misfits
    )


class Profile:
    def __init__(self, name: str, table: Table, keys: Collection[str]) -> None:
        """`keys` names the columns of its declared keys."""
        self.name = name
        self.table = table
        names = list(filter(table.is_in_every_file, table.columns))
        self.columns = {
            name: _described(table, name, seen) for name, seen in gather_evidence(table, names).items()
        }
        self.rows = 0
        keys = {
            *filter(ID_LIKE_NAME.search, names),
            *names[:1],
            *map(table.require, keys),
            *filter(ends_edge, names),
        }
        for chunk in table.chunks(names):
            self.rows += len(chunk)
            for name, own in self.columns.items():
                values = decoded(chunk.columns[name])
                own.filled += len(
                    (with_null_words_removed(values) if is_text(values) else values).drop_null()
                )
                if name in keys or ((own.kind in ("category", None) or own.is_mixed) and own.is_whole):
                    self._add_keys(own, values)
                    own.is_whole &= name in keys or len(own.hashes) <= _MOST_VALUES

    @staticmethod
    def _add_keys(own: Column, values: pa.Array) -> None:
        try:
            lists = as_key_lists(values)
            own.has_lists |= lists is not None
            keys = link_keys(values if lists is None else lists.flatten()).unique()
            text = key_part(keys.filter(~are_null_keys(keys))).to_numpy(zero_copy_only=False)
            own.hashes = np.union1d(own.hashes, hash_array(text, categorize=False))
        except (BadValue, pa.ArrowException):
            own.is_whole = False

    def guessed_key(self) -> str | None:
        """A column that has a value of its own in every row, and a name or a place that suggests a key."""
        unique = [
            name
            for name, own in self.columns.items()
            if own.is_whole and not own.has_lists and own.filled == len(own.hashes) == self.rows
        ]
        named = [name for name in unique if stem(name) in ("", stem(self.name))]
        first = [name for name in unique if name == next(iter(self.columns))]
        first = [name for name in first if ID_LIKE_NAME.search(name) or self.columns[name].kind == "category"]
        return next(iter(named + first), None)


def ends_edge(name: str) -> bool:
    return plain(name) in ("src", "dst", "source", "target", "from", "to")
