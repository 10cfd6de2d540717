"""Cells of text that hold a list, as JSON, Python, NumPy and PostgreSQL write one."""

import json
import re

import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.tables.cells.parsing import with_null_words_removed

_CHARACTER = r"(?i:d[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(?!d[89a-f])[\da-f]{4})"  # not half a surrogate pair
_ESCAPE = re.compile(rf'(\\["\\/bfnrt]|\\u{_CHARACTER})|\\')
_QUOTED_ITEM = r"""("(?:[^"\\]|\\.)*")|'([^']*)'"""

# An item of a list is quoted or bare. Only what ends a bare item depends on the column.
KEY_ITEM = re.compile(rf"\s*(?:{_QUOTED_ITEM}|([^,]*[^,\s]))")  # a comma, since an id may hold a space
LABEL_ITEM = re.compile(rf"{_QUOTED_ITEM}|([^\s,\[\]]+)")  # a space too, since NumPy prints no commas

_NUMBER = r"([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-?inf|nan|null|none)"
_BETWEEN_NUMBERS = r"[,;|\s]+"
BRACKETED_NUMBERS = rf"(?i)^[\[{{(]\s*{_NUMBER}({_BETWEEN_NUMBERS}{_NUMBER})*[,\s]*[\]}})]$"
BARE_NUMBERS = rf"(?i)^{_NUMBER}({_BETWEEN_NUMBERS}{_NUMBER})+$"


def _unquoted(item: str) -> str:
    """An item in double quotes, without them. A backslash that starts no escape of JSON stands for itself."""
    return json.loads(_ESCAPE.sub(lambda escape: escape[1] or r"\\", item), strict=False)


def list_items(text: str, item: re.Pattern[str]) -> list[str]:
    """The items of one list, without their quotes. `item` is `KEY_ITEM` or `LABEL_ITEM`."""
    return [_unquoted(double) if double else single or bare for double, single, bare in item.findall(text)]


def split_numbers(text: pa.Array) -> pa.Array:
    """Cells such as `[1, 2]`, `{1,2}` or `1 2` as lists of text.

    Numbers need no quotes, so Arrow can split a whole column of features at once.
    """
    return pc.split_pattern_regex(pc.utf8_trim(with_null_words_removed(text), "[]{}(), \n"), _BETWEEN_NUMBERS)
