"""What users rely on keeps working, with its defaults. Never remove a line of `public_surface.txt`."""

import inspect
from pathlib import Path

import typer

import dist_gnn
from dist_gnn.cli.main import app
from dist_gnn.config import Config, flatten
from dist_gnn.models import LAYERS
from dist_gnn.tasks import TASKS
from tests.support.service import in_process

LISTED = Path(__file__).with_name("public_surface.txt")


def arguments(name, function):
    yield f"python {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"python {name}: {each.name} {position}{default}"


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
    yield from members("spectrum()", dist_gnn.spectrum(graph))
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            yield f"command {name} {each.opts[0]}" + ("" if each.required else f" = {each.default!r}")
    for key, default in flatten(Config(graph="-", output="-").model_dump()).items():
        yield f"setting {key} = {default!r}"
    yield from (f"model {name}" for name in LAYERS)
    yield from (f"task {name}" for name in TASKS)
    for route in in_process(run).app.routes:
        yield from (f"route {method} {route.path}" for method in sorted(route.methods))


def test_nothing_public_is_dropped_and_everything_public_is_listed(trained, five):
    offered, listed = set(surface(trained, five.path)), set(LISTED.read_text().splitlines())
    optional = {line.partition(" = ")[0] for line in offered}  # what was required may have gained a default
    assert listed - offered - optional == set(), "These were promised."
    assert offered - listed == set(), f"If these are meant to be public, add them to {LISTED.name}."
