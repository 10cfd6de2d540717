"""The public functions. Each is also a command, whose flags and help come from its signature and docstring.

A function imports what it needs when it is called, so that `--help` is quick.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin, get_type_hints

from dist_gnn.errors import UserError, suggestion

if TYPE_CHECKING:
    from dist_gnn.config import ClusterConfig

PathLike = str | os.PathLike[str]
TableLike = Any
"""A path, glob or URI; a pandas DataFrame; an Arrow table; or a list of rows."""
Tables = Annotated[Any, "repeatable"]
"""A table, or a mapping from the names of types or relations to tables."""
Fanouts = Sequence[int] | int | None


def as_flag(argument: str) -> str:
    """The flag for a function's argument: `dry_run` gives `--dry-run`."""
    return "--" + argument.replace("_", "-")


def choices_of(hint: Any) -> tuple[str, ...]:
    """The values of a `Literal`, which may be optional. Other types have none."""
    return next((get_args(member) for member in (hint, *get_args(hint)) if get_origin(member) is Literal), ())


def check_choices(function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Refuses an argument of `function` that is none of its `Literal` values. Python does not check that."""
    for name, hint in get_type_hints(function).items():
        if (choices := choices_of(hint)) and arguments[name] not in (None, *choices):
            raise UserError(
                f"{as_flag(name)} cannot be {arguments[name]!r}. {suggestion(arguments[name], choices)}"
            )


def within(flag: str, value: float | None, least: float, most: float = float("inf")) -> None:
    """Refuses a flag's value unless it is None or lies from `least` to `most`."""
    if value is not None and not least <= value <= most:
        bounds = f"at least {least:,}" if most == float("inf") else f"from {least:,} to {most:,}"
        raise UserError(f"{flag} is {value}, but must be {bounds}.")


def cluster_of(workers: int, wait: float | None, restarts: int = 0) -> "ClusterConfig":
    """The cluster that --workers and --wait ask for. By default, a failed job is not started again."""
    from dist_gnn.config import ClusterConfig

    if workers < 0:
        raise UserError(f"--workers is {workers}. Give 0 to run in this process, or a number of Ray workers.")
    if wait is not None and not 0 <= wait < float("inf"):
        raise UserError(f"--wait is {wait}. Give a number of seconds, 0 or more.")
    return ClusterConfig(workers=workers, max_failures=restarts, wait_seconds=wait)
