"""A model and a graph in this process, below the public functions."""

from contextlib import contextmanager

import pyarrow as pa
import torch

from dist_gnn.config import build_config
from dist_gnn.graph.spectrum import Spectrum
from dist_gnn.graph.worker import Worker, mount
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.scratch import Scratch
from dist_gnn.training.plan import make_plan


@contextmanager
def opened(tables, settings, device="cpu"):
    """The untrained model, the mounted graph, the config, and the node of each row of the node table."""
    config = build_config(
        {"graph": tables.path, "output": tables.path.parent / "unused", "model.hidden": 4}, settings
    )
    plan, worker = make_plan(config, False), Worker(Scratch(), torch.device(device))
    index = KeyIndex(plan.spec.stored, Scratch())
    nodes = torch.from_numpy(index.find(pa.array(list(tables.nodes.id), index.type))).int()
    with mount(plan.spec, worker) as mounted:
        model = plan.card.build().model
        for layer in model.stack:
            layer.calibrate(Spectrum(mounted.view(training=False), worker))
        yield model, mounted, plan.card.config, nodes
