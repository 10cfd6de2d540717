"""The keys, links and features of drafted tables: declared, or guessed from names and values."""

import re
from collections.abc import Collection, Sequence

from dist_gnn.tables.databases.sql import Key
from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.schema.definition import MAX_CATEGORIES, plain
from dist_gnn.tables.schema.event_times import BIRTH, LATEST, LOADER, guess_times, inherit_times, mark_dates
from dist_gnn.tables.schema.leaks import find_leaks
from dist_gnn.tables.schema.profile import ID_LIKE_NAME, Column, ends_edge, stem
from dist_gnn.tables.schema.table_draft import Drafts, TableDraft

_SECRET = re.compile(r"(?i)passw|(^|_)(pwd|pin|secret|salt|token|api_?key|ssn|cvv)(_|$)")
_LEAST_SHARED = (
    0.8  # of a column's values, for a link that no name suggests, or that a database left undeclared
)
_MOST_CATEGORIES = 200  # of an id that no table lists. With more, each id becomes a node


def linked_tables(drafts: Drafts) -> set[str]:
    """The names that some link leads to."""
    return {name for draft in drafts.values() for name in draft.links.values()}


def _own_names(draft: TableDraft | None, key: Sequence[str]) -> list[str]:
    """A key's columns as the table spells them. Empty if it lacks one, or if commas would blur several."""
    names = [draft and draft.profile.table.find(name) for name in key]
    is_usable = all(names) and (len(key) == 1 or not any("," in name for name in key))
    return list(map(str, names)) if is_usable else []


def _add_declared(drafts: Drafts, keys: Sequence[Key]) -> None:
    """Takes ids from a database's primary keys, and then links from its foreign keys."""
    by_plain = {plain(name): draft for name, draft in drafts.items()}
    for key in sorted(keys, key=lambda key: key.parent is not None):
        draft = by_plain.get(plain(key.table))
        if draft is None:
            continue
        parent = by_plain.get(plain(key.parent or ""))
        columns, referenced = _own_names(draft, key.columns), _own_names(parent, key.parent_columns)
        if key.parent is None and columns:
            draft.id = ",".join(columns)
            continue
        referenced = referenced or (parent.parts(parent.id) if parent and not key.parent_columns else [])
        if not (parent and columns and len(columns) == len(referenced) and ROW_NUMBER not in referenced):
            role = f"refers to {key.parent!r}" if key.parent else "is the primary key"
            draft.notes.append(f"{', '.join(key.columns)!r} {role}, but cannot be used as that here")
            continue
        if sorted(referenced) != sorted(parent.parts(parent.id)):
            parent.id = ",".join(referenced)  # all foreign keys to a table use the same columns by now
        in_order_of_id = [columns[referenced.index(part)] for part in parent.parts(parent.id)]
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


def _guess_links(draft: TableDraft, drafts: Drafts, beside_declared: bool) -> None:
    """With `beside_declared`, the database declares keys, and a guess needs both name and values."""
    linked = {part for link in draft.links for part in draft.parts(link)}
    for name in (name for name in draft.profile.columns if name not in linked):
        strength, parent = max((_link_strength(draft, name, other), table) for table, other in drafts.items())
        is_sure = strength > 1 and (strength % 1 or 1) >= _LEAST_SHARED and ID_LIKE_NAME.search(name)
        if is_sure if beside_declared else strength:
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


def _reason_to_exclude(draft: TableDraft, name: str, column: Column, has_times: bool) -> str | None:
    has_many_values = not column.has_all_keys or column.keys.count > MAX_CATEGORIES
    is_text = column.kind == "category" or column.is_mixed
    if _SECRET.search(name):
        return "it looks like a secret"
    if LOADER.search(name):
        return "a loader wrote it"
    if column.kind is None:
        return "it is empty, or no feature can hold its values"
    if has_times and not BIRTH.search(name) and (column.kind == "date" or LATEST.search(name)):
        return "it may be filled in later. `known_at` can say when"
    is_code = ID_LIKE_NAME.search(name) and column.keys.count < column.filled
    if is_text and not is_code and (has_many_values or column.is_nearly_unique):
        return "most of its values differ. If they are language, list it under `text`"
    return "it is another id of the row" if ID_LIKE_NAME.search(name) and not is_code else None


def _guess_features(draft: TableDraft, has_times: bool, table_names: Collection[str]) -> None:
    """Sorts the columns without a role into links to unlisted types, exclusions, categories and the rest."""
    is_event = bool(draft.links)
    for name, column in draft.free_columns().items():
        distinct = column.keys.count
        is_repeated_id = bool(ID_LIKE_NAME.search(name)) and 0 < distinct < column.filled
        if name in draft.exclude:
            continue
        if (
            is_repeated_id
            and stem(name)
            and not LOADER.search(name)
            and (distinct > _MOST_CATEGORIES or not is_event)
        ):
            draft.links[name] = f"{stem(name)}_id" if stem(name) in table_names else stem(name)
            draft.guesses[f"links.{name}"] = "an id that no table lists"
        elif reason := _reason_to_exclude(draft, name, column, has_times):
            draft.exclude[name] = reason
        elif is_repeated_id or column.is_mixed:
            draft.categorical.append(name)
    draft.dates = [name for name in draft.dates if name not in draft.exclude]
    draft.guesses["categorical"] = "codes, not amounts"


def _has_times(drafts: Drafts, draft: TableDraft) -> bool:
    return (
        _has_times(drafts, drafts[draft.links[draft.time]]) if draft.time in draft.links else bool(draft.time)
    )


def fill_drafts(drafts: Drafts, keys: Sequence[Key]) -> None:
    """Fills in every table's draft. What a database declares comes before any guess."""
    _add_declared(drafts, keys)
    for draft in drafts.values():
        mark_dates(draft)
        if draft.id == ROW_NUMBER:
            _guess_id(draft)
    for draft in drafts.values():
        _guess_links(draft, drafts, beside_declared=any(key.parent for key in keys))
    for draft in drafts.values():
        _allow_unknown(draft, drafts)
    guess_times(drafts)
    inherit_times(drafts)
    find_leaks(drafts)
    for draft in drafts.values():  # the time that it would inherit may have been taken back
        if not _has_times(drafts, draft):
            draft.time = None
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
