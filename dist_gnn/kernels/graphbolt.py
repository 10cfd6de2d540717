"""Letting `import dgl` succeed where GraphBolt, which it imports and we never use, cannot load.

GraphBolt has a library for each version of torch that it was built for, and needs an old `torchdata`.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

_NAME = "dgl.graphbolt"


class _Loader(SourceFileLoader):
    """Loads the real GraphBolt if it can, and otherwise leaves an empty module under its name."""

    def exec_module(self, module: ModuleType) -> None:
        import torch

        version = torch.__version__.partition("+")[0]
        # GraphBolt may notice that its library is missing only after slow imports, so we check first.
        if any(Path(self.path).parent.glob(f"*graphbolt_pytorch_{version}.*")):
            with suppress(Exception):  # whatever it lacks, the rest of DGL works without it
                super().exec_module(module)
                return
        sys.modules[_NAME] = ModuleType(_NAME)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != _NAME:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def stand_in_for_graphbolt() -> None:
    """From now on, a GraphBolt that cannot load is an empty module, also for a user's own `import dgl`."""
    sys.meta_path.insert(0, _Finder())
