"""The `dist-gnn` command."""

import atexit
import gc
import os
import sys
from typing import Annotated, Any

import typer

import dist_gnn
from dist_gnn.cli.commands import Printer, command_of
from dist_gnn.cli.console import show, show_readiness
from dist_gnn.errors import Outage, without_secrets

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _facts(result: Any, flags: dict[str, Any]) -> None:
    show(result, flags.get("as_json", False))


def _line(template: str) -> Printer:
    return lambda result, flags: print(without_secrets(template.format(result=result, **flags)))


_PRINTERS: dict[str, Printer] = {
    "generate": _line("Wrote the tables of {nodes:,} nodes to {out}"),
    "schema": _facts,
    "partition": _facts,
    "update": _facts,
    "inspect": _facts,
    "labels": _facts,
    "train": _facts,
    "tune": _facts,
    "evaluate": _facts,
    "predict": _line("Wrote {result:,} predictions to {out}"),
    "explain": _facts,
    "serve": lambda *_: None,
    "report": _line("Wrote {out}"),
    "check": lambda result, flags: show_readiness(result, flags["as_json"]),
    "examples": lambda names, flags: print(f"{flags['out']} now has {', '.join(names)}"),
}
for name, printer in _PRINTERS.items():
    command = command_of(getattr(dist_gnn, name), printer, takes_json=printer is _facts or name == "check")
    app.command(no_args_is_help=name not in ("check", "examples"))(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"dist-gnn {dist_gnn.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Train graph neural networks on graphs too large for one device."""


def main() -> None:
    sys.path.append(os.getcwd())  # as under `python -m`, for a model named module:Class
    # Imports make many objects and little garbage. Full collections would walk all of them again and again.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="dist-gnn")
    except dist_gnn.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except Outage as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
