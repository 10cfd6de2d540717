"""The keys, links, times and features of drafted tables: declared, or guessed from names and values."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from dist_gnn.tables.cells.keys import key_parts
from dist_gnn.tables.databases.sql import Key
from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.schema.definition import MAX_CATEGORIES, plain
from dist_gnn.tables.schema.profile import ID_LIKE_NAME, Column, Profile, ends_edge, stem

_BIRTH = re.compile(r"(?i)birth|born|^dob$")
_LATEST = re.compile(r"(?i)(^|_)(updat|modif|last|latest|final|delet|death)")
_OVERWRITTEN = re.compile(_LATEST.pattern + r"|clos|cancel|expir|churn|(^|_)(end|due|until)")
_FIRST = re.compile(r"(?i)creat|^(date|time|timestamp|datetime|day|ts)$|timestamp|sched|order|start")
# Names of columns that give a time as a number, the finest first.
_CLOCKS = ("timestamp", "time", "ts", "day", "week", "month", "year", "season")
_LEAST_SHARED = 0.8  # of a text column's values, for a link that no name suggests
_MOST_CATEGORIES = 200  # of an id that no table lists. With more, each id becomes a node


@dataclass
class TableDraft:
    """One table's keys in the schema, and the reason for each guess."""

    profile: Profile
    source: str  # its path, or its name in the database
    id: str = ROW_NUMBER
    links: dict[str, str] = field(default_factory=dict)  # column: table
    time: str | None = None
    guesses: dict[str, str] = field(default_factory=dict)  # key of the schema: reason
    add_unknown: bool = False
    categorical: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)

    def free_columns(self) -> dict[str, Column]:
        """The columns that have no role yet."""
        used = {part for name in (self.id, *self.links, self.time or "") for part in key_parts(name)}
        return {name: column for name, column in self.profile.columns.items() if name not in used}

    def key_columns(self, key: str) -> list[Column]:
        """The columns of an id or a link, which may have several."""
        return [self.profile.columns[part] for part in key_parts(key)]


Drafts = Mapping[str, TableDraft]


def linked_tables(drafts: Drafts) -> set[str]:
    """The names that some link leads to."""
    return {name for draft in drafts.values() for name in draft.links.values()}


def _add_declared(drafts: Drafts, keys: Sequence[Key]) -> None:
    """Takes ids from a database's primary keys, and then links from its foreign keys."""
    by_plain = {plain(name): draft for name, draft in drafts.items()}
    for key in sorted(keys, key=lambda key: key.parent is not None):
        draft = by_plain.get(plain(key.table))
        if draft is None:
            continue
        columns = list(map(draft.profile.table.require, key.columns))
        if key.parent is None:
            draft.id = ",".join(columns)
        elif parent := by_plain.get(plain(key.parent)):
            referenced = list(map(parent.profile.table.require, key.parent_columns)) or key_parts(parent.id)
            if sorted(referenced) != sorted(key_parts(parent.id)):
                if parent.profile.name in linked_tables(drafts):
                    continue  # a type has one id, and other links already use it
                parent.id = ",".join(referenced)
            in_order_of_id = [columns[referenced.index(part)] for part in key_parts(parent.id)]
            draft.links[",".join(in_order_of_id)] = parent.profile.name


def _guess_id(draft: TableDraft) -> None:
    if key := draft.profile.guessed_key():
        draft.id = key
        draft.guesses["id"] = "each row has its own"
    else:
        draft.guesses["id"] = "no column is a key, so rows are numbered"


def _link_strength(draft: TableDraft, name: str, parent: TableDraft) -> float:
    """How strongly a column suggests a link to `parent`. 0 means no link, and a name outweighs any values."""
    parent_id = parent.profile.columns.get(parent.id)
    if parent_id is None:
        return 0
    share = draft.profile.columns[name].keys.share_in(parent_id.keys)
    if not share:
        return 0
    column_stem = stem(name)
    names_parent = column_stem == stem(parent.profile.name)
    if name == draft.id:  # one row for each of the parent's
        return share if names_parent and column_stem != stem(draft.profile.name) else 0
    stems = {stem(parent.id), stem(parent.profile.name)} - {""}
    if column_stem in stems or (ID_LIKE_NAME.search(name) and column_stem.endswith(tuple(stems))):
        return 2 + share if names_parent else 1 + share
    holds_words = parent_id.kind == "category" and draft is not parent
    return share if share >= _LEAST_SHARED and (holds_words or ends_edge(name)) else 0


def _guess_links(draft: TableDraft, drafts: Drafts) -> None:
    names = list(draft.free_columns())
    if draft.id in draft.profile.columns and draft.id not in draft.links:
        names.append(draft.id)
    for name in names:
        strength, parent = max((_link_strength(draft, name, other), table) for table, other in drafts.items())
        if strength:
            draft.links[name] = parent
            draft.guesses[f"links.{name}"] = f"its name or its values match the ids of {parent!r}"


def _allow_unknown(draft: TableDraft, drafts: Drafts) -> None:
    """Sets `add_unknown` on each table that lacks ids which this table's links name.

    SQLite does not enforce foreign keys, and neither does a folder.
    """
    for link, parent_name in draft.links.items():
        parent = drafts[parent_name]
        for column, parent_id in zip(draft.key_columns(link), parent.key_columns(parent.id), strict=True):
            if column.keys.count and (column.keys.share_in(parent_id.keys) < 1 or not column.has_all_keys):
                parent.add_unknown = True
                parent.guesses["add_unknown"] = f"{draft.profile.name!r} names ids that this table lacks"


def _time_columns(draft: TableDraft, kind: str) -> list[str]:
    """The columns of this kind that may say when a row came, the likeliest first."""
    columns = {}
    for name, column in draft.profile.columns.items():
        has_role = name == draft.id or name in draft.links
        is_mostly_filled = 2 * column.filled > draft.profile.rows
        is_other_time = _BIRTH.search(name) or _OVERWRITTEN.search(name)
        if column.kind == kind and is_mostly_filled and not (column.is_mixed or has_role or is_other_time):
            columns[name] = column
    if kind == "number":
        return [name for clock in _CLOCKS for name in columns if stem(name) == stem(clock)]
    return sorted(columns, key=lambda name: (-columns[name].filled, not _FIRST.search(name)))


def _guess_times(drafts: Drafts) -> None:
    """Gives each table a column of times. All are dates, unless the events have only numbers."""
    events = [draft for draft in drafts.values() if draft.links] or list(drafts.values())
    has_numbers = any(_time_columns(event, "number") for event in events)
    has_dates = any(_time_columns(event, "date") for event in events)
    kind = "number" if has_numbers and not has_dates else "date"
    for draft in drafts.values():
        names = _time_columns(draft, kind)
        if names and (kind == "date" or any(names[0] in event.profile.columns for event in events)):
            draft.time = names[0]
            draft.guesses["time"] = "this column says when the row came"


def _inherit_times(drafts: Drafts) -> None:
    """Gives a table without times, such as an order's lines, the time of the event that it links to."""
    for _ in drafts:  # each round reaches one link further
        for draft in drafts.values():
            for link, parent in draft.links.items():
                if draft.time is None and drafts[parent].time and drafts[parent].links:
                    draft.time = link
                    draft.guesses["time"] = f"a row came with the row of {parent!r} that it links to"


def _guess_features(draft: TableDraft, has_times: bool, table_names: Collection[str]) -> None:
    """Sorts the columns without a role into links to unlisted types, exclusions, categories and the rest."""
    is_event = bool(draft.links)
    for name, column in draft.free_columns().items():
        distinct = column.keys.count
        has_many_values = not column.has_all_keys or distinct > MAX_CATEGORIES
        is_repeated_id = bool(ID_LIKE_NAME.search(name)) and 0 < distinct < column.filled
        may_come_later = not _BIRTH.search(name) and (column.kind == "date" or _LATEST.search(name))
        if is_repeated_id and stem(name) and (distinct > _MOST_CATEGORIES or not is_event):
            draft.links[name] = f"{stem(name)}_id" if stem(name) in table_names else stem(name)
            draft.guesses[f"links.{name}"] = "an id that no table lists"
        elif column.kind is None or (has_many_values and (column.kind == "category" or column.is_mixed)):
            draft.exclude.append(name)
        elif has_times and may_come_later:
            draft.exclude.append(name)
            draft.guesses["exclude"] = "no use as features, or may be filled in later. See known_at"
        elif is_repeated_id or column.is_mixed:
            draft.categorical.append(name)
        elif ID_LIKE_NAME.search(name):
            draft.exclude.append(name)
    draft.guesses.setdefault("exclude", "no use as features. Put language under `text` instead")
    draft.guesses["categorical"] = "codes, not amounts"


def fill_drafts(drafts: Drafts, keys: Sequence[Key]) -> None:
    """Fills in every table's draft. Links are guessed only if the database declares no foreign key."""
    _add_declared(drafts, keys)
    for draft in drafts.values():
        if draft.id == ROW_NUMBER:
            _guess_id(draft)
    if not any(key.parent for key in keys):
        for draft in drafts.values():
            _guess_links(draft, drafts)
    for draft in drafts.values():
        _allow_unknown(draft, drafts)
    _guess_times(drafts)
    _inherit_times(drafts)
    has_times = any(draft.time for draft in drafts.values())
    for draft in drafts.values():
        _guess_features(draft, has_times, drafts.keys())


def is_edge_table(draft: TableDraft, linked: Collection[str]) -> bool:
    """Whether each row only joins two others, so that it can be an edge instead of a node.

    `linked` names the tables that some link leads to. Their rows must stay nodes.
    """
    if len(draft.links) != 2 or draft.profile.name in linked or draft.time in draft.links:
        return False
    if any(plain(name) != "weight" for name in draft.free_columns()):
        return False
    ends = [column for link in draft.links for column in draft.key_columns(link)]
    return all(column.filled == draft.profile.rows and not column.has_lists for column in ends)
