"""Letting Ray send a function that names both `torch` and `graph.classes`.

cloudpickle takes those two names for a use of the module `torch.classes`, which it cannot pickle.
"""

import copyreg
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_NAME = "torch._classes"


def _register(module: ModuleType) -> None:
    copyreg.pickle(type(module.classes), lambda _: (import_module, ("torch.classes",)))


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _NAME else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def pickle_torch_classes_by_name() -> None:
    """Takes effect now, or whenever torch is imported. This does not import torch."""
    if _NAME in sys.modules:
        _register(sys.modules[_NAME])
    else:
        sys.meta_path.insert(0, _Finder())
