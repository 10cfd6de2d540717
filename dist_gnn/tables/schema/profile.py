"""What one table's names and values suggest about its key, its times and its columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.tables.cells.keys import as_key_lists, key_part
from dist_gnn.tables.cells.parsing import BadValue, with_null_words_removed
from dist_gnn.tables.cells.values import are_null_keys, decoded, is_text, link_keys
from dist_gnn.tables.schema.definition import Kind, plain
from dist_gnn.tables.schema.distinct import DistinctValues
from dist_gnn.tables.schema.evidence import Evidence, gather_evidence
from dist_gnn.tables.schema.kinds import kind_of_column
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
    """What one column holds, as a feature and as a possible key."""

    kind: Kind | None  # None if it cannot be a feature
    is_mixed: bool  # some values are not of that kind
    filled: int = 0  # rows that have a value
    keys: DistinctValues = field(default_factory=lambda: DistinctValues(max_hashes=None))
    has_all_keys: bool = True  # False if gathering them was given up
    has_lists: bool = False
    is_nearly_unique: bool = False

    def add_keys(self, values: pa.Array) -> None:
        """Gathers these cells as the ids that they would be in a key or a link."""
        try:
            lists = as_key_lists(values)
            self.has_lists |= lists is not None
            keys = link_keys(values if lists is None else lists.flatten()).unique()
            self.keys.add(key_part(keys.filter(~are_null_keys(keys))))
        except (BadValue, pa.ArrowException):
            self.has_all_keys = False


def _described(table: Table, name: str, evidence: Evidence) -> Column:
    try:
        kind = kind_of_column(table, name, evidence, is_named=False) if evidence.values else None
    except UserError:
        kind = None
    is_binary = any(pa.types.is_binary(data_type) for data_type in table.types(name))
    is_ragged = kind == "list" and len(evidence.widths) > 1
    return Column(
        None if is_binary or is_ragged else kind,
        is_mixed=kind in ("number", "date") and kind in evidence.misfits,
        is_nearly_unique=evidence.is_nearly_unique,
    )


class Profile:
    """A table's number of rows, and what each of its columns holds."""

    def __init__(self, name: str, table: Table, declared_keys: Collection[str]) -> None:
        self.name = name
        self.table = table
        self.rows = 0
        names = list(filter(table.is_in_every_file, table.columns))
        self.columns = {
            name: _described(table, name, evidence)
            for name, evidence in gather_evidence(table, names).items()
        }
        likely_keys = {
            *filter(ID_LIKE_NAME.search, names),
            *names[:1],
            *map(table.find, declared_keys),
            *filter(ends_edge, names),
        }
        for chunk in table.chunks(names):
            self.rows += len(chunk)
            for name, column in self.columns.items():
                values = decoded(chunk.columns[name])
                present = with_null_words_removed(values) if is_text(values) else values
                column.filled += len(present.drop_null())
                may_be_key = column.kind in ("category", None) or column.is_mixed
                if name in likely_keys:
                    column.add_keys(values)
                elif may_be_key and column.has_all_keys:
                    column.add_keys(values)
                    column.has_all_keys &= column.keys.count <= _MOST_VALUES

    def guessed_key(self) -> str | None:
        """A column whose value differs in every row, and whose name or first place suggests a key."""
        unique = [
            name
            for name, column in self.columns.items()
            if column.has_all_keys
            and not column.has_lists
            and column.filled == column.keys.count == self.rows
        ]
        for name in unique:
            if stem(name) in ("", stem(self.name)):
                return name
        first = next(iter(self.columns), None)
        if first in unique and (ID_LIKE_NAME.search(first) or self.columns[first].kind == "category"):
            return first
        return None


def ends_edge(name: str) -> bool:
    """Whether a column's name suggests one end of an edge."""
    return plain(name) in ("src", "dst", "source", "target", "from", "to")
