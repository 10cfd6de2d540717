"""Bringing the rows that sampling reads most close to the worker: into a cache, and onto its GPU."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.gpu.placement import Placement
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.remote.cache import SamplingLoad, cached_counts, local_visit_rates, open_cache
from dist_gnn.loader.remote.client import RemoteRows, are_remote
from dist_gnn.loader.sampler import Sampling
from dist_gnn.loader.schedule import Schedule
from dist_gnn.loader.sources import NodeTable

log = logging.getLogger("dist_gnn")

_HASH_BYTES = 8


def _placed(
    hosted: HostedShard,
    table: NodeTable,
    load: SamplingLoad,
    cached_nodes: Tensor,
    share: float | None,
    hash_tables: int,
) -> HostedShard:
    """The shard with its hottest rows on the worker's device, and its edges too if they fit."""
    remote_nodes = cached_nodes[are_remote(hosted.shard, cached_nodes)]
    visit_rates = partial(local_visit_rates, hosted, load)
    hash_bytes = hash_tables * _HASH_BYTES * hosted.shard.graph_size
    placement = Placement.choose(
        hosted.worker, hosted.local, hosted.rows, table, remote_nodes, share, visit_rates, hash_bytes
    )
    log.info(
        "Of the machine's %s rows, %s are on each GPU and %s are pooled. The edges are on the %s.",
        f"{len(hosted.shard.nodes) + len(remote_nodes):,}",
        f"{placement.replicated:,}",
        f"{placement.pooled:,}",
        "GPU" if placement.edges else "host",
    )
    extras = hosted.extras
    if placement.edges:
        extras = [extra.on_device(placement.device) for extra in extras]
    return replace(hosted, placement=placement, extras=extras)


@contextmanager
def tiered(
    hosted: HostedShard,
    examples: Mapping[range, Examples],
    sampling: Sampling,
    config: Config,
    hash_tables: int = 0,
) -> Iterator[HostedShard]:
    """The shard, with a cache and a GPU placement that suit sampling these examples. Every worker calls this.

    `config` gives the batch size, `sampling.cache` and `cluster.gpu_features`.
    A GPU keeps room for `hash_tables` copies of the nodes' hashes.
    """
    worker, table = hosted.worker, sampling.table
    schedule = Schedule.agree(examples, worker, config.train.batch_size, config.seed)
    seeds = torch.cat([some.nodes for some in examples.values()])
    load = SamplingLoad(seeds, 1 / (schedule.steps * schedule.local_workers), sampling.fanouts)
    cached_nodes = torch.empty(0, dtype=torch.int32)
    with ExitStack() as stack:
        with worker.group.together():
            if any(counts := cached_counts(hosted, table, config.sampling.cache)):
                caches = stack.enter_context(open_cache(hosted, table, *counts, load))
                hosted = replace(hosted, rows=RemoteRows(hosted.local, hosted.machines, caches))
                cached_nodes = torch.cat([cache.nodes for cache in caches.values()])
        share = None if config.cluster.gpu_features == "auto" else config.cluster.gpu_features
        if worker.device.type != "cpu" or share is not None:
            hosted = _placed(hosted, table, load, cached_nodes, share, hash_tables)
        yield hosted
