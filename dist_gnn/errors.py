"""The errors that users see."""

import difflib
import re
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

_SECRETS = re.compile(
    r"(?<=://)[^/@:\s]*:[^@\s?]*@|(?<=[?&]sig=)[^&\s]*|(?<=password=)[^&\s]*|(?<=_secret=)[^&\s]*"
)
_LONGEST_VALUE = 80
# Text in quotes, as `repr` writes it. The closing quote is missing if `shown` or a length limit cut it off.
_QUOTED = re.compile(
    rf"""(?<!\w)(['"])(?:(?!\1)[^\\]|\\.)*?(?:\1|\\?$|\\?…(?<=['"].{{{_LONGEST_VALUE - 1}}}…))"""
)


def without_secrets(text: str) -> str:
    """Removes the `key:secret@` and the signature that a URI may hold."""
    return _SECRETS.sub("", text)


class UserError(Exception):
    """A problem that the user can mend. The message names its cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class Damaged(UserError):
    """Something that we stored is no longer what we wrote. The caller's input is not at fault."""


class Missing(UserError):
    """A table's path leads to nothing."""


class Conflict(UserError):
    """Another command wrote to the same place first."""


class Outage(Exception):
    """Storage or a worker keeps failing. Nobody made a mistake, so starting again may help."""


def shown(value: object) -> str:
    """A value for a message, cut short."""
    text = repr(value[: _LONGEST_VALUE + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def listed(values: Iterable[object], limit: int = 5) -> str:
    """The first few values, for a message."""
    items = list(values)
    return ", ".join(map(shown, items[:limit])) + (", …" if len(items) > limit else "")


def reworded(message: str, reword: Callable[[str], str]) -> str:
    """Applies `reword` to a message, but leaves the quoted values in the message as they are."""
    values = list[str]()

    def placeholder(value: re.Match[str]) -> str:
        values.append(value[0])
        return f"'\0{len(values) - 1}'"

    return re.sub(
        r"'\0(\d+)'", lambda place: values[int(place[1])], reword(_QUOTED.sub(placeholder, message))
    )


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists the choices if none is near."""
    options = list(choices)
    anagrams = [option for option in options if sorted(option) == sorted(word)]
    nearest = difflib.get_close_matches(word, anagrams or options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {listed(options, 20)}."


def optional(module: str, extra: str, what: str) -> Any:
    """Imports a module that only an optional `extra` installs. `what` names the feature, for the error."""
    try:
        return import_module(module)
    except ImportError:
        raise UserError(f"{what} needs another package. Run: pip install 'dist-gnn[{extra}]'") from None
