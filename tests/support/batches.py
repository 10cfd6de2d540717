"""A model and a graph in this process, below the public functions."""

from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.worker import Worker
from dist_gnn.store.indexes.keys import key_index
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.spectrum import SharedSpectrum
from tests.support.runs import PLAIN
from tests.support.shop import TYPES, Shop


@contextmanager
def opened(tables, settings, device="cpu"):
    """The untrained model, the hosted graph, the config, and the node of each row of the node table."""
    config = build_config(
        PLAIN, {"graph": tables.path, "output": tables.path.parent / "unused", "model.hidden": 4}, settings
    )
    plan, worker = make_plan(config, False), Worker(Scratch(), torch.device(device))
    ids = [tables.ids(name) for name in TYPES] if isinstance(tables, Shop) else [list(tables.nodes.id)]
    indices = [key_index(plan.shard_spec.stored, of) for of in range(len(ids))]
    found = [index.find(pa.array(own, index.type)) for index, own in zip(indices, ids, strict=True)]
    nodes = torch.from_numpy(np.concatenate(found)).int()
    with host_shard(plan.shard_spec, worker) as hosted:
        model = plan.model_spec.build().model
        for layer in model.stack:
            layer.fit_spectrum(SharedSpectrum(hosted.graph(View()), hosted))
        yield model, hosted, plan.model_spec.config, nodes
