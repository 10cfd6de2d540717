"""What the package imports is what `pip install` brings. The tests' own environment holds much more."""

import ast
import json
import re
import subprocess
import sys
import tomllib
from functools import cache
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.manual import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDS_EXTRA = {"tables/cells/text_model.py": "text"}  # other files reach their extras through `optional`
SOURCES = {
    str(file.relative_to(ROOT / "dist_gnn")): file.read_text() for file in ROOT.glob("dist_gnn/**/*.py")
}

# A module that is None in `sys.modules` counts as not installed.
IMPORT_WITHOUT = """
import importlib, json, sys
hidden, modules = json.load(sys.stdin)
sys.modules.update({name: None for name in hidden if name not in sys.modules})
from dist_gnn.kernels.backend import import_dgl
import_dgl()
for module in modules:
    importlib.import_module(module)
"""


@cache
def providers():
    """The distributions that hold each top-level module."""
    return {
        name: set(map(canonicalize_name, held)) for name, held in metadata.packages_distributions().items()
    }


def declared(extra=None):
    lines = PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])
    return {canonicalize_name(Requirement(line).name) for line in lines}


def installed_by(lines):
    """The distributions that these requirements bring, directly or not."""
    seen, waiting = set(), list(map(Requirement, lines))
    while waiting:
        requirement = waiting.pop()
        for extra in {"", *requirement.extras}:
            if (key := (canonicalize_name(requirement.name), extra)) not in seen:
                seen.add(key)
                for need in map(Requirement, metadata.requires(requirement.name) or []):
                    if need.marker is None or need.marker.evaluate({"extra": extra}):
                        waiting.append(need)
    return {name for name, _ in seen}


@cache
def imports(file):
    """The other projects' modules that a file imports, also inside functions."""
    modules = set()
    for node in ast.walk(ast.parse(SOURCES[file])):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return {name for name in modules if name.split(".")[0] not in {*sys.stdlib_module_names, "dist_gnn"}}


def test_every_import_is_declared():
    undeclared = []
    for file, source in SOURCES.items():
        needs = [(module, NEEDS_EXTRA.get(file)) for module in imports(file)]
        for module, extra in needs + re.findall(r'optional\(\s*"([\w.]+)",\s*"(\w+)"', source):
            if not providers()[module.split(".")[0]] & declared(extra):
                undeclared.append((file, module))
    assert undeclared == []


@pytest.mark.slow
def test_every_import_works_without_extras():
    """A library may import what it does not require, as obstore does with boto3."""
    plain = installed_by(PROJECT["dependencies"]) | {"dist-gnn"}
    # Ray bundles some packages, and puts them on the path when it is imported.
    bundled = metadata.distribution("ray").locate_file("ray/thirdparty_files")
    plain |= {canonicalize_name(each.name) for each in metadata.distributions(path=[str(bundled)])}
    hidden = [name for name, held in providers().items() if not held & plain and name != "dist_gnn"]
    assert {"deltalake", "pytest", "torch_geometric"} <= set(hidden)
    modules = sorted({module for file in SOURCES if file not in NEEDS_EXTRA for module in imports(file)})
    done = subprocess.run(
        [sys.executable, "-c", IMPORT_WITHOUT],
        input=json.dumps([hidden, modules]),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
