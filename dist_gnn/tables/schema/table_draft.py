"""One table's part of a drafted schema."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.schema.catalog import Listed
from dist_gnn.tables.schema.profile import Column, Profile


@dataclass
class TableDraft:
    """One table's keys in the schema, and the reason for each guess."""

    profile: Profile
    source: Listed
    id: str = ROW_NUMBER
    links: dict[str, str] = field(default_factory=dict)  # column: table
    time: str | None = None
    guesses: dict[str, str] = field(default_factory=dict)  # key of the schema: reason
    add_unknown: bool = False
    dates: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    exclude: dict[str, str] = field(default_factory=dict)  # column: reason
    notes: list[str] = field(default_factory=list)

    def parts(self, key: str) -> list[str]:
        """The names of the columns of an id or a link, which may have several."""
        return self.profile.table.parts(key) or [key]

    def free_columns(self) -> dict[str, Column]:
        """The columns that have no role yet."""
        used = {part for name in (self.id, *self.links, self.time or "") for part in self.parts(name)}
        return {name: column for name, column in self.profile.columns.items() if name not in used}

    def key_columns(self, key: str) -> list[Column]:
        return [self.profile.columns[part] for part in self.parts(key)]


Drafts = Mapping[str, TableDraft]
