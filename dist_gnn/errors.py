"""The error that users see."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A problem that the user can mend. The message names its cause and the remedy."""


def listed(values: Iterable[object], limit: int = 5) -> str:
    """The first few values, for a message."""
    items = list(values)
    return ", ".join(map(repr, items[:limit])) + (", …" if len(items) > limit else "")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them."""
    options = list(choices)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {listed(options, 20)}."
