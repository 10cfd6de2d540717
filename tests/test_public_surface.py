"""The names that the manual shows keep working. Dropping one takes an upgrade step in CHANGELOG.md."""

import inspect
import re
from pathlib import Path

import typer

import dist_gnn
from dist_gnn.cli.main import app
from dist_gnn.config import KEYS
from dist_gnn.models import LAYERS
from dist_gnn.tasks import TASKS
from tests.support.manual import PAGES, ROOT
from tests.support.service import in_process

LISTED = Path(__file__).with_name("public_surface.txt")
MANUAL = "\n".join((ROOT / page).read_text() for page in PAGES if page != "CHANGELOG.md")


def arguments(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
        yield f"python {name}: {parameter.name} {position}"


def members(name, instance):
    for member in (member for member in dir(instance) if not member.startswith("_")):
        if inspect.isfunction(getattr(type(instance), member, None)):
            yield from arguments(f"{name}.{member}", getattr(instance, member))
        else:
            yield f"python {name}.{member}"


def surface(run, graph):
    for name in dist_gnn.__all__:
        value = getattr(dist_gnn, name)
        yield from arguments(name, value) if inspect.isfunction(value) else [f"python {name}"]
    yield from members("load()", dist_gnn.load(run))
    with dist_gnn.open_graph(graph) as opened:
        yield from members("open_graph()", opened)
        yield from members("loader()", opened.loader("train", [1]))
    yield from members("spectrum()", dist_gnn.spectrum(graph))
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            yield f"command {name} {flag.opts[0]}"
    yield from (f"setting {key}" for key in KEYS)
    yield from (f"model {name}" for name in LAYERS)
    yield from (f"task {name}" for name in TASKS)
    for route in in_process(run).app.routes:
        yield from (f"route {method} {route.path}" for method in sorted(route.methods))


def is_in_the_manual(line):
    """Whether the manual has the last name in a line of the list, as an argument or as a flag."""
    name = re.sub(r" (by name|at \d+)$", "", line).split()[-1].rpartition("().")[2]
    pattern = re.escape(name).replace("_", "[-_]")
    return re.search(rf"(?<!\w){pattern}(?![\w-])", MANUAL) is not None


def test_the_list_holds_the_names_that_the_manual_shows(trained, five):
    shown = set(filter(is_in_the_manual, surface(trained, five.path)))
    listed = set(LISTED.read_text().splitlines())
    assert listed - shown == set(), "These were promised."
    assert shown - listed == set(), f"The manual shows these, so add them to {LISTED.name}."
