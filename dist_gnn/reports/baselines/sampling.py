"""The examples that baselines are fitted to."""

import torch

from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.segments import owners
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.shard.local import shared
from dist_gnn.prediction.inference import Inference
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.tables.schema.definition import VAL

MAX_VALUES = 1 << 26  # limits the size of the features that a baseline is fitted to, and of the voting labels
_MOST_FITTED = 50_000  # nodes


def split_share(inference: Inference, split: int) -> Examples:
    """This worker's share of a split's stored examples."""
    stored = inference.hosted.shard_spec.stored
    return inference.network.task.examples(
        stored, inference.hosted.worker.share(stored.manifest.size), [split]
    )


def shared_sample(inference: Inference, share: Examples, nodes: int) -> Examples:
    """A sample of all workers' examples with about `nodes` nodes. Every worker gets the same sample.

    The hashes of the examples' keys decide which examples are chosen.
    """
    group = inference.hosted.worker.group
    hashes = shared(node_hashes(inference.hosted.shard_spec.stored))[share.nodes]
    sums = hashes.new_zeros(len(share)).index_add_(0, owners(share.indptr, len(hashes)), hashes)
    if share.times is not None:
        sums += share.times.view(torch.int64)
    is_chosen = scramble(sums) / 2**31 * group.total(len(share.nodes)) < nodes
    chosen, keys = zip(*group.gather((share[is_chosen], sums[is_chosen])), strict=True)
    return Examples.join(chosen)[torch.cat(keys).argsort(stable=True)]


def fitting_samples(inference: Inference, train: Examples, width: int) -> tuple[Examples, Examples]:
    """Samples of the training and validation examples that fit in memory, at `width` values a node."""
    nodes = min(_MOST_FITTED, MAX_VALUES // width)
    val = split_share(inference, VAL)
    return shared_sample(inference, train, nodes), shared_sample(inference, val, nodes)
