"""The `model.name` and `model.args` by which another process can build a user's model again."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from dist_gnn.errors import UserError

_SCRIPTS = ("__main__", "__mp_main__")  # the second is a script's name in a process that it has spawned
_REMEDY = "Define the class at the top level of a module that `predict` can import."


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _module_of_script(script: ModuleType, class_name: str) -> str:
    """The name under which the running script can be imported, without being run again."""
    path = Path(getattr(script, "__file__", None) or "")
    if path.suffix != ".py":
        raise UserError(f"{class_name} is defined in an interactive session, which has no file. {_REMEDY}")
    if script.__spec__ and script.__spec__.name not in _SCRIPTS:  # it was run with `python -m`
        name = script.__spec__.name
    else:
        name = path.stem
        spec = PathFinder.find_spec(name)
        if name in sys.stdlib_module_names or not (spec and spec.origin and Path(spec.origin).samefile(path)):
            raise UserError(f"{class_name} is defined in {path}, which cannot be imported. {_REMEDY}")
    statements = ast.parse(path.read_bytes()).body
    if not any(isinstance(line, ast.ClassDef) and line.name == class_name for line in statements):
        raise UserError(f"{class_name} is not defined at the top level of {path}. {_REMEDY}")
    if not any(map(_is_main_guard, statements)):
        raise UserError(
            f"{class_name} is defined in {path}, and importing that would run the whole script again. "
            'Put its work under `if __name__ == "__main__":`, or move the class to a module of its own.'
        )
    return name


@contextmanager
def importable(model_class: type) -> Iterator[str]:
    """The class's `module:Class`. Inside the block, importing that does not run a script a second time."""
    class_name, home = model_class.__name__, model_class.__module__

    def has_class(module: str) -> bool:
        return vars(sys.modules[module]).get(class_name) is model_class if module in sys.modules else False

    if not has_class(home):
        raise UserError(
            f"The model's class {model_class.__qualname__} cannot be imported from {home}. {_REMEDY} "
            "For a model from to_hetero, write a class that calls to_hetero in its __init__."
        )
    if home not in _SCRIPTS:
        words = home.split(".")
        packages = (".".join(words[: count + 1]) for count in range(len(words)))
        yield f"{next(filter(has_class, packages))}:{class_name}"  # the shortest name is the public one
        return
    name = _module_of_script(sys.modules[home], class_name)
    was_imported = name in sys.modules
    sys.modules.setdefault(name, sys.modules[home])
    try:
        yield f"{name}:{class_name}"
    finally:
        if not was_imported:
            del sys.modules[name]
