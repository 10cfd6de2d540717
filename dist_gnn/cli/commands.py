"""Making a command of a function in `api`. Its arguments become flags, with help from its docstring."""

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
_AS_JSON = Parameter(
    "as_json",
    Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print JSON.")],
)

Printer = Callable[[Any, dict[str, Any]], None]
"""Prints a function's result. It also gets the command's arguments."""


def _shell_type(parameter: Parameter, hint: Any) -> Any:
    """The type that a shell can give for this argument. Paths, tables and lists of columns are all text."""
    if parameter.kind is Parameter.VAR_POSITIONAL or hint is Tables:
        return list[str]
    if choices := choices_of(hint):
        return Literal[choices]
    kinds = set(get_args(hint) or [hint]) - {type(None)}
    return kinds.pop() if kinds in ({bool}, {int}, {float}) else str


def _flag(parameter: Parameter, hint: Any, text: str, is_first: bool) -> Parameter:
    """A function's parameter as Typer's argument or option, with `text` as its help."""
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
        name,
        Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[_shell_type(parameter, hint), info],
    )


def _fanouts(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--fanouts {text} is not a list of numbers. Write it as 15,10.") from None


def command_of(function: Callable[..., Any], printer: Printer, takes_json: bool) -> Callable[..., None]:
    """The command that calls `function` and prints its result.

    Each argument in the docstring's `Args:` becomes a flag. Other arguments can be given only from Python.
    """
    description, _, args_section = (inspect.getdoc(function) or "").partition("Args:")
    help_texts = dict(re.findall(r"(?m)^ +(\w+): (.*)$", args_section))
    hints = get_type_hints(function, include_extras=True)
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name in help_texts
    ]

    def command(**flags: Any) -> None:
        given = {name: value for name, value in flags.items() if value is not None and name != "as_json"}
        given |= {name: _fanouts(value) for name, value in given.items() if hints[name] == Fanouts}
        positional = list[Any]()
        for parameter in parameters:
            if parameter.name in _POSITIONAL:
                value = given.pop(parameter.name, ())
                positional += value if parameter.kind is Parameter.VAR_POSITIONAL else [value]
        with showing_progress():
            result = function(*positional, **given)
        printer(result, flags)

    flags = [
        _flag(parameter, hints[parameter.name], help_texts[parameter.name], parameter is parameters[0])
        for parameter in parameters
    ]
    if takes_json:
        flags.append(_AS_JSON)
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__name__ = function.__name__
    command.__doc__ = "\n\n".join(description.split("\n\n")[:2])
    return command
