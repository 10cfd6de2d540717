"""The `dist-gnn` command."""

import os
import sys
from typing import Annotated

import typer

import dist_gnn
from dist_gnn.cli import clusters, graphs, runs
from dist_gnn.errors import Outage

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    graphs.generate,
    graphs.partition,
    graphs.update,
    graphs.inspect,
    runs.train,
    runs.evaluate,
    runs.predict,
    runs.explain,
    runs.serve,
    runs.report,
):
    app.command(no_args_is_help=True)(command)
app.command()(clusters.check)
app.command()(runs.examples)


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
    try:
        app(prog_name="dist-gnn")
    except dist_gnn.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except Outage as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
