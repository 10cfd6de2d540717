"""Runs the racing commands once, in the process that the racing writers are forked from.

A command's first call spends most of its time importing and loading compiled code. Training is only imported,
since a process cannot safely fork once OpenMP has started threads.
"""

import tempfile
from pathlib import Path

import dist_gnn.runtime.training  # noqa: F401
import tests.support.preloaded  # noqa: F401
from tests.support import graphs
from tests.support.writers import add_node, erase_node

with tempfile.TemporaryDirectory() as folder:
    graph = graphs.five().store(Path(folder) / "graph", parts=1).path
    add_node("f", graph)
    erase_node("c", graph)
