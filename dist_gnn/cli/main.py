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
from dist_gnn.tables.databases.addresses import without_password

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _facts(result: Any, flags: dict[str, Any]) -> None:
    show(result, flags.get("as_json", False))


def _update_facts(result: dict[str, Any], flags: dict[str, Any]) -> None:
    """An update's version and sizes, and a row for each table that it changed."""
    if flags["as_json"]:
        return show(result, as_json=True)
    shown = ("version", "made_version", "nodes", "edges", "compacting")
    kinds = ("added", "changed", "removed")
    rows = [{"table": name} | {kind: result[kind][name] for kind in kinds} for name in result["added"]]
    facts = {name: result[name] for name in shown if name in result}
    return show(facts | {"types": [row for row in rows if any(row[kind] for kind in kinds)]})


def _drift_facts(result: dict[str, Any], flags: dict[str, Any]) -> None:
    """The indexes, with a row for each column. The highest comes first."""
    if flags["as_json"]:
        return show(result, as_json=True)
    columns = sorted(result["columns"].items(), key=lambda column: -column[1])
    rows = [{"column": name, "index": index} for name, index in columns]
    return show(result | {"columns": rows, "drifted": result["drifted"] or "nothing"})


def _predictions_line(count: int, flags: dict[str, Any]) -> None:
    out, table = flags["out"], flags["table"]
    print(
        without_secrets(
            f"Wrote {count:,} predictions to "
            f"{out if table is None else f'{table} in {without_password(out)}'}"
        )
    )


def _line(template: str) -> Printer:
    return lambda result, flags: print(without_secrets(template.format(result=result, **flags)))


_PRINTERS: dict[str, Printer] = {
    "generate": _line("Wrote the tables of {nodes:,} nodes to {out}"),
    "schema": _facts,
    "partition": _facts,
    "update": _update_facts,
    "inspect": _facts,
    "labels": _facts,
    "train": _facts,
    "tune": _facts,
    "evaluate": _facts,
    "predict": _predictions_line,
    "drift": _drift_facts,
    "explain": _facts,
    "serve": lambda *_: None,
    "report": _line("Wrote {out}"),
    "check": lambda result, flags: show_readiness(result, flags["as_json"]),
    "examples": lambda names, flags: print(f"{flags['out']} now has {', '.join(names)}"),
}
for name, printer in _PRINTERS.items():
    command = command_of(
        getattr(dist_gnn, name),
        printer,
        takes_json=printer in (_facts, _update_facts, _drift_facts) or name == "check",
    )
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
