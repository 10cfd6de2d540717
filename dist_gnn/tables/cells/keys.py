"""Keys of several columns, and cells that hold a list of keys."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.tables.cells.lists import KEY_ITEM, list_items
from dist_gnn.tables.cells.values import (
    as_integers,
    as_keys,
    decoded,
    is_list,
    is_text,
    without_nulls,
)

_LIST = (
    r"""^(\[( *\d+(\s+\d+)*|'.*'|".*"|[^\]]*,.*)?\]|\{.*\})$"""  # as JSON, Python and PostgreSQL write them
)
_GUID_OR_OBJECT = r'^\{([0-9a-fA-F-]{36}|\s*"[^"]*"\s*:.*)\}$'
_NUMPY_NUMBERS = re.compile(r"[\d\s]+")


def key_parts(name: str) -> list[str]:
    """The columns in a key's name. A key of several columns is named by them all: `tenant,account`."""
    return [part.strip() for part in name.split(",")]


def key_part(column: pa.Array) -> pa.Array:
    """One column of a key, as JSON. 7 is the same whether it came as a number or as text."""
    text = without_nulls(as_keys(column, allow_empty=True).cast(pa.string()))
    escaped = pc.replace_substring_regex(text, r'(["\\])', r"\\\1")
    return pc.coalesce(
        as_integers(text).cast(pa.string()), pc.binary_join_element_wise('"', escaped, '"', "")
    )


def joined_key(parts: Sequence[pa.Array]) -> pa.Array:
    """The parts of a key as one text, such as `["acme",7]`. A key with a null part is null."""
    return pc.binary_join_element_wise("[", pc.binary_join_element_wise(*parts, ","), "]", "")


def _listed_keys(text: str) -> list[str]:
    """The keys between a list's brackets. NumPy puts only spaces between them."""
    return text.split() if _NUMPY_NUMBERS.fullmatch(text) else list_items(text, KEY_ITEM)


def as_key_lists(column: pa.Array) -> pa.Array | None:
    """The column as lists of keys. None if no cell is a list."""
    column = decoded(column)
    if not is_text(column):
        return column if is_list(column) else None
    are_lists = pc.and_not(
        pc.match_substring_regex(column, _LIST), pc.match_substring_regex(column, _GUID_OR_OBJECT)
    )
    if not are_lists.true_count:
        return None
    cells = zip(column.to_pylist(), are_lists.to_pylist(), strict=True)
    lists = [_listed_keys(cell[1:-1]) if is_many else [cell] for cell, is_many in cells]
    return pa.array(lists, pa.list_(pa.string()))
