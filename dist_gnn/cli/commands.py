"""Making a command of a function in `api`. Its arguments become flags, and its docstring their help."""

import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, Literal, get_args, get_type_hints

import typer

from dist_gnn.api import Fanouts, Tables, as_flag, choices_of
from dist_gnn.cli.console import showing_progress
from dist_gnn.errors import UserError

_POSITIONAL = ("run", "runs", "path", "config", "overrides", "source")
_SHARED_HELP = {  # unless a function's docstring has its own
    "run": "The output folder of `train`.",
    "nodes": "A table of new nodes; TYPE=TABLE for each of several types.",
    "edges": "Their edges, to stored nodes and to each other; or RELATION=TABLE.",
    "at": "In a graph with time: predict as of this date or number.",
    "graph": "Another stored graph with the same columns, or `none`.",
    "fanouts": "Sample this many neighbours a hop, such as 15,10, instead of all.",
    "scratch": "A local folder for what does not fit in memory.",
    "workers": "The number of Ray workers; 0 runs in this process.",
    "wait": "Seconds to wait for room on the cluster; 900 by default.",
    "overwrite": "Replace what is already there.",
}
_AS_JSON = Parameter(
    "as_json",
    Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print JSON.")],
)

Printer = Callable[[Any, dict[str, Any]], None]
"""Prints a function's result. It also gets the command's arguments."""


def _typed_as(parameter: Parameter, hint: Any) -> Any:
    """What a shell can give for this type. Paths, tables and lists of columns are all text."""
    if parameter.kind is Parameter.VAR_POSITIONAL or hint is Tables:
        return list[str]
    if choices := choices_of(hint):
        return Literal[choices]
    kinds = set(get_args(hint) or [hint]) - {type(None)}
    return kinds.pop() if kinds in ({bool}, {int}, {float}) else str


def _flag(parameter: Parameter, hint: Any, text: str, is_first: bool) -> Parameter:
    name = parameter.name
    is_required = parameter.default is Parameter.empty
    if name in _POSITIONAL or (name == "graph" and is_required):
        info = typer.Argument(help=text)
    else:
        info = typer.Option(as_flag(name), help=text)
    default = parameter.default
    if default == () or (parameter.kind is Parameter.VAR_POSITIONAL and not is_first):
        default = None
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[_typed_as(parameter, hint), info]
    )


def _fanouts(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--fanouts {text} is not a list of numbers. Write it as 15,10.") from None


def command_of(function: Callable[..., Any], printer: Printer, takes_json: bool) -> Callable[..., None]:
    """An argument without help, such as a callback, is for Python alone."""
    description, _, described = (inspect.getdoc(function) or "").partition("Args:")
    texts = _SHARED_HELP | dict(re.findall(r"(?m)^ +(\w+): (.*)$", described))
    hints = get_type_hints(function, include_extras=True)
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name in texts]

    def command(**flags: Any) -> None:
        given = {name: value for name, value in flags.items() if value is not None and name != "as_json"}
        given |= {name: _fanouts(value) for name, value in given.items() if hints[name] == Fanouts}
        positional = list[Any]()
        for each in parameters:
            if each.name in _POSITIONAL:
                value = given.pop(each.name, ())
                positional += value if each.kind is Parameter.VAR_POSITIONAL else [value]
        with showing_progress():
            result = function(*positional, **given)
        printer(result, flags)

    flags = [_flag(each, hints[each.name], texts[each.name], each is parameters[0]) for each in parameters]
    command.__signature__ = inspect.Signature([*flags, *[_AS_JSON] * takes_json])  # type: ignore[attr-defined]
    command.__name__ = function.__name__
    command.__doc__ = "\n\n".join(description.split("\n\n")[:2])
    return command
