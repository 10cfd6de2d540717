"""Scored examples by their keys, so that neither the partitioning nor the workers matter."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.segments import owners
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.shard.local import shared
from dist_gnn.prediction.inference import Inference
from dist_gnn.store.indexes.node_arrays import node_hashes

_CHUNK_NODES = 16_384
_ROUNDING = 1e-6  # of labels that were standardised as float32


def _key_hashes(inference: Inference, nodes: Tensor) -> Tensor:
    """The hash of each node's key, be the node stored or new."""
    stored, numbers = inference.hosted.shard_spec.stored, nodes.numpy()
    hashes = np.empty(len(numbers), np.int64)
    are_stored = numbers < stored.manifest.size
    if are_stored.any():
        hashes[are_stored] = node_hashes(stored)[numbers[are_stored]]
    if inference.additions:
        hashes[~are_stored] = inference.additions.hashes[numbers[~are_stored] - stored.manifest.size]
    return shared(hashes)


def _summed_hashes(inference: Inference, examples: Examples) -> Tensor:
    """For each example: the sum of its nodes' hashes."""
    hashes = _key_hashes(inference, examples.nodes)
    return hashes.new_zeros(len(examples)).index_add_(0, owners(examples.indptr, len(hashes)), hashes)


def entity_hashes(inference: Inference, examples: Examples) -> Tensor:
    """A hash of each example's entity: its node, its source, or its graph."""
    if inference.network.task.trains_on == "graphs":
        return _summed_hashes(inference, examples)
    return _key_hashes(inference, examples.nodes[examples.indptr[:-1]])


@dataclass(frozen=True)
class Digest:
    """Sums that tell whether two runs were scored on the same examples, with the same labels."""

    examples: int  # the sum of the examples' hashes
    labels: float  # the sum of the labels, each times a random number that follows from its example
    rounding: float  # the most that rounding may have moved that sum

    def has_labels_of(self, other: "Digest") -> bool:
        return abs(self.labels - other.labels) <= self.rounding + other.rounding


def digest(inference: Inference, examples: Examples) -> Digest:
    """The digest of all workers' examples. Every worker calls this."""
    labels, group = inference.network.task.objective.labels, inference.hosted.worker.group
    total, sums = 0, torch.zeros(2, dtype=torch.float64)
    for rows in examples.slices(_CHUNK_NODES):
        chunk = examples[rows]
        hashes = scramble(entity_hashes(inference, chunk)) + _summed_hashes(inference, chunk)
        if labels.has_times and chunk.times is not None:
            hashes += chunk.times.view(torch.int64)
        total += int(scramble(hashes).sum())
        centred = (
            labels.spread * (chunk.targets[:, None] if chunk.targets.ndim == 1 else chunk.targets).double()
        )
        factors = scramble(hashes[:, None] + torch.arange(centred.shape[1])).double() / 2**30 - 1
        sums += torch.stack([(factors * (labels.mean + centred)).sum(), centred.square().sum()])
    weighted, squares = group.sum(sums).tolist()
    return Digest(group.total(total), weighted, _ROUNDING * (squares**0.5 + _ROUNDING * abs(weighted)))
