"""Writes the pages of docs/reference/ that come from the code: python docs/write_reference.py"""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from typer.main import get_command

import dist_gnn
from dist_gnn.api import choices_of
from dist_gnn.cli.main import app
from dist_gnn.config import AUTO_KEYS, LIMITS, Config, Section
from dist_gnn.own_loop.graph import OpenGraph
from dist_gnn.prediction.loaded import LoadedModel
from dist_gnn.reports.fourier import GraphSpectrum

FOLDER = Path(__file__).parent / "reference"
COMMANDS = get_command(app).commands
RETURNED_CLASSES = {"load": LoadedModel, "open_graph": OpenGraph, "spectrum": GraphSpectrum}

CONFIGURATION_OPENING = """# Configuration

<!-- Written by docs/write_reference.py, from dist_gnn/config.py. -->

`dist-gnn train CONFIG a.b=value …` reads a YAML file and then the overrides. The file may be left out.
`dist-gnn examples` writes a config for each core model and each task. A default of `auto` is
[chosen from the graph](defaults.md).

Resuming a run may change `cluster.*`, `sampling.cache`, `train.epochs` and `train.patience`. Any other
change, or a graph whose content has changed, is an error. `--overwrite` starts again.

A setting that does not apply to the run's model, task or graph gets a notice, so one config can serve
several. Four settings are refused instead, since the model would lack what you asked for:
`train.class_weights`, `train.every`, `model.label_inputs` and `model.edge_inputs`.

A model has at most 200M parameters."""

COMMANDS_OPENING = """# Commands

<!-- Written by docs/write_reference.py, from the docstrings in dist_gnn/api/. -->

`dist-gnn COMMAND --help` prints the same text. `python -m dist_gnn` is the same program, and
`dist-gnn --install-completion` sets up tab completion in your shell.

The exit status is 2 for a mistake in the input, and 1 for an outage."""

PYTHON_OPENING = """# Python API

<!-- Written by docs/write_reference.py, from the docstrings in dist_gnn/api/. -->

Only the names on this page are public. Each [command](commands.md) is a function of `dist_gnn`, with the
command's flags as its arguments. A function returns what `--json` prints, unless its entry says otherwise.
A table may be a path, a glob, a URI, a pandas DataFrame, an Arrow table or a list of rows."""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def one_of(choices: tuple[str, ...]) -> str:
    return "One of " + ", ".join(f"`{choice}`" for choice in choices) + "."


def settings_table(section: type[Section], prefix: str) -> str:
    """The settings of one section, without those of its subsections."""
    rows = []
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        default = "`auto`" if prefix + name in AUTO_KEYS else default
        meaning = (field.description or "").split()
        if get_origin(field.annotation) is Literal:
            meaning.append(one_of(get_args(field.annotation)))
        if limit := LIMITS.get(prefix + name):
            meaning.append(f"At most {limit:,}.")
        rows.append([f"`{prefix}{name}`", default, " ".join(meaning)])
    return table(["key", "default", "meaning"], rows)


def configuration_page() -> Iterator[str]:
    yield CONFIGURATION_OPENING
    yield "## Top level"
    yield settings_table(Config, "")
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            yield f"## `{name}`"
            yield settings_table(type(field.default), f"{name}.")


def flag_row(flag: Any) -> list[str]:
    name = flag.opts[0]
    if not name.startswith("--"):
        name = name.upper()
    if flag.required:
        default = "required"
    elif flag.default is None or flag.default is False:
        default = ""
    else:
        default = f"`{flag.default}`"
    meaning = flag.help
    if choices := choices_of(flag.type_descriptor.annotation):
        meaning += " " + one_of(choices)
    return [f"`{name}`", default, meaning]


def commands_page() -> Iterator[str]:
    yield COMMANDS_OPENING
    for name, command in COMMANDS.items():
        summary, _, example = command.help.partition("Example: ")
        yield f"## `{name}`"
        yield summary.strip()
        yield "    " + " ".join(example.split())
        yield table(["argument", "default", "meaning"], [flag_row(flag) for flag in command.params])


def signature(name: str, function: Callable[..., Any]) -> str:
    """A function's call with its defaults and without its types, wrapped to fit a page."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    lines = [f"    {name}"]
    for part in re.split(r"(?<=,) ", str(inspect.Signature(parameters))):
        if len(lines[-1]) + len(part) > 88:
            lines.append(f"        {part}")
        else:
            lines[-1] += part if part.startswith("(") else f" {part}"
    return "\n".join(lines)


def description(documented: Any) -> Iterator[str]:
    """A docstring's paragraphs, without the command's example and the list of arguments."""
    text = (inspect.getdoc(documented) or "").partition("Args:")[0]
    for paragraph in text.strip().split("\n\n"):
        if paragraph and not paragraph.startswith("Example: "):
            yield paragraph


def class_entry(kind: type) -> Iterator[str]:
    yield f"### `{kind.__name__}`"
    yield from description(kind)
    for name, member in vars(kind).items():
        if name.startswith("_"):
            continue
        yield f"#### `{kind.__name__}.{name}`"
        if inspect.isfunction(member):
            yield signature(name, member)
        yield from description(member)


def python_page() -> Iterator[str]:
    yield PYTHON_OPENING
    for name in sorted(dist_gnn.__all__, key=str.lower):
        value = getattr(dist_gnn, name)
        yield f"## `{name}`"
        if inspect.isfunction(value):
            yield signature(f"dist_gnn.{name}", value)
        yield from description(value)
        if name in COMMANDS:
            yield f"[`dist-gnn {name}`](commands.md#{name}) describes the arguments."
        elif arguments := re.findall(r"(?m)^ +(\w+): (.*)$", inspect.getdoc(value).partition("Args:")[2]):
            yield table(["argument", "meaning"], [[f"`{argument}`", text] for argument, text in arguments])
        if name in RETURNED_CLASSES:
            yield from class_entry(RETURNED_CLASSES[name])


def pages() -> dict[Path, str]:
    """The text of each generated page."""
    writers = {"commands.md": commands_page, "configuration.md": configuration_page, "python.md": python_page}
    return {FOLDER / name: "\n\n".join(paragraphs()) + "\n" for name, paragraphs in writers.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
