"""Building the parts that training needs, each once."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from dist_gnn.config import fanouts_for
from dist_gnn.kernels.hardware import keep_freed_memory
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.gpu.placement import Placement
from dist_gnn.loader.hosting import HostedShard, host_shard
from dist_gnn.loader.inputs.clock import moment
from dist_gnn.loader.remote.cache import SamplingLoad, cached_counts, open_cache, own_visit_rates
from dist_gnn.loader.remote.client import RemoteRows, are_remote
from dist_gnn.loader.schedule import Schedule
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.sources import FEATURES, NodeTable
from dist_gnn.loader.worker import Worker
from dist_gnn.run.extra_inputs import with_inputs
from dist_gnn.run.spec import ModelSpec, Network
from dist_gnn.tasks.task import Task
from dist_gnn.training.evaluation import Evaluator
from dist_gnn.training.feed import Feed
from dist_gnn.training.learner import Learner
from dist_gnn.training.outer import precomputable_hops, sampled_hops, training_fanouts
from dist_gnn.training.planning.plan import Plan
from dist_gnn.training.recording.checkpoints import Checkpoint
from dist_gnn.training.spectrum import SharedSpectrum

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class TrainingParts:
    hosted: HostedShard
    network: Network
    learner: Learner
    feed: Feed
    evaluator: Evaluator


SetUp = Callable[[Checkpoint | None], AbstractContextManager[TrainingParts]]


@dataclass(frozen=True)
class _Loaded:
    """All that training needs of the stored graph."""

    model_spec: ModelSpec
    hosted: HostedShard
    network: Network
    train: dict[range, Examples]  # by each range of nodes that this machine owns


def _initialise(network: Network, hosted: HostedShard, plan: Plan) -> None:
    """Start a run that has no checkpoint: load inherited weights, and calibrate the spectral layers."""
    network.load_state_dict(plan.first_weights, strict=False)
    until = plan.model_spec.fitted_until
    graph = replace(hosted.graph(network.task.training_view), at=None if until is None else moment(until))
    spectrum = SharedSpectrum(graph, hosted)
    for layer in network.model.stack:
        layer.fit_spectrum(spectrum)


def _for_sampling(
    hosted: HostedShard, task: Task, table: NodeTable, load: SamplingLoad, stack: ExitStack
) -> HostedShard:
    """Add a cache of `table`'s hottest rows to the shard, and place it on the worker's device."""
    worker = hosted.worker
    config = task.config
    cached = torch.empty(0, dtype=torch.int32)
    with worker.group.together():
        if any(counts := cached_counts(hosted, table, config.sampling.cache)):
            caches = stack.enter_context(open_cache(hosted, table, *counts, load))
            hosted = replace(hosted, rows=RemoteRows(hosted.local, hosted.machines, caches))
            cached = torch.cat([cache.nodes for cache in caches.values()])
    share = None if config.cluster.gpu_features == "auto" else config.cluster.gpu_features
    if worker.device.type == "cpu" and share is None:
        return hosted
    remote = cached[are_remote(hosted.shard, cached)]
    heat = partial(own_visit_rates, hosted, load)
    hash_tables = task.mutes_edges + bool(hosted.extras and hosted.extras.hashes is not None)
    hash_bytes = hash_tables * 8 * hosted.shard.graph_size
    placement = Placement.choose(worker, hosted.local, hosted.rows, table, remote, share, heat, hash_bytes)
    log.info(
        "Of the machine's %s rows, %s are on each GPU and %s are pooled. The edges are on the %s.",
        *(
            f"{count:,}"
            for count in (len(hosted.shard.nodes) + len(remote), placement.replicated, placement.pooled)
        ),
        "GPU" if placement.edges else "host",
    )
    return replace(hosted, placement=placement)


def _feed(
    network: Network,
    hosted: HostedShard,
    model_spec: ModelSpec,
    train: dict[range, Examples],
    stack: ExitStack,
) -> Feed:
    task = network.task
    config = task.config
    if not task.objective.labels.has_times:  # pin the time, so that a resumed run sees the same rows
        train = {run: examples.at(model_spec.fitted_until) for run, examples in train.items()}
    fanouts = training_fanouts(network)
    training = sampled_hops(network, hosted, task.training_view, fanouts, stack)
    if (given := config.sampling.eval_fanouts) is not None:
        fanouts = fanouts_for(network.model.hops, given, "sampling.eval_fanouts")
    scoring = sampled_hops(network, hosted, task.scoring_view, fanouts, stack)
    if config.sampling.exact_outer and not precomputable_hops(network):
        log.log(
            logging.INFO if network.model.has_sparse_inputs else logging.WARNING,
            "sampling.exact_outer does not apply, as this run's first layer cannot be precomputed. "
            "All hops are sampled, with the fanouts %s.",
            fanouts_for(network.model.hops, config.sampling.fanouts, "sampling.fanouts"),
        )
    if training.table != FEATURES:
        log.info("The first layer is exact and precomputed. Steps sample fanouts %s.", training.fanouts)
    schedule = Schedule.agree(train, hosted.worker, config.train.batch_size, config.seed)
    seeds = torch.cat([examples.nodes for examples in train.values()])
    load = SamplingLoad(seeds, 1 / (schedule.steps * schedule.local_workers), training.fanouts)
    hosted = _for_sampling(hosted, task, training.table, load, stack)
    if hosted.extras and hosted.placement and hosted.placement.edges:
        hosted = replace(hosted, extras=hosted.extras.to(hosted.placement.device))
    return Feed(task, hosted, train, training, scoring)


@contextmanager
def _loaded(
    model_spec: ModelSpec, shard_spec: ShardSpec, worker: Worker, is_restart: bool
) -> Iterator[_Loaded]:
    """After a restart, each machine keeps the nodes that it already has.

    A new run divides the nodes without regard to the shards of earlier runs, so that the same seed gives the
    same result.
    """
    if not model_spec.labels.scores_pairs:  # sources' pasts vary so much in size that a kept heap only grows
        keep_freed_memory()
    with host_shard(shard_spec, worker, model_spec.config.cluster.replicate_edges, is_restart) as hosted:
        hosted = with_inputs(hosted, model_spec, training=True)
        stored = hosted.shard_spec.stored
        network = model_spec.build().for_graph(stored, model_spec.format)
        task = network.task
        with worker.group.together():
            train = {run: task.examples(stored, run, task.training_splits) for run in hosted.shard.nodes}
            task.completer(stored, 0)  # a task reads on first use what its steps need
        yield _Loaded(model_spec, hosted, network, train)


@contextmanager
def _parts(plan: Plan, loaded: _Loaded, checkpoint: Checkpoint | None) -> Iterator[TrainingParts]:
    hosted, worker = loaded.hosted, loaded.hosted.worker
    with ExitStack() as stack, torch.random.fork_rng([]):
        network = loaded.network.to(worker.device)
        learner = Learner(network, worker)
        if checkpoint:
            learner.restore(checkpoint.tensors)
        else:
            _initialise(network, hosted, plan)
        feed = _feed(network, hosted, loaded.model_spec, loaded.train, stack)
        with worker.group.together():
            evaluator = Evaluator(network, hosted, feed, scores=not loaded.model_spec.config.train.refit)
        yield TrainingParts(hosted, network, learner, feed, evaluator)


@contextmanager
def set_up(
    plan: Plan, worker: Worker, checkpoint: Checkpoint | None = None, is_restart: bool = False
) -> Iterator[TrainingParts]:
    """Build the parts of training. Every worker calls this."""
    with (
        _loaded(plan.model_spec.before_refit(), plan.shard_spec, worker, is_restart) as loaded,
        _parts(plan, loaded, checkpoint) as parts,
    ):
        yield parts


@contextmanager
def prepared_refit(plan: Plan, worker: Worker, is_restart: bool) -> Iterator[SetUp | None]:
    """The `set_up` of `train.refit`, if the run has one. Every worker calls this.

    It reads the stored graph now, as --compact may have erased that by the time that the refit begins.
    """
    model_spec = plan.model_spec
    if not model_spec.config.train.refit:
        yield None
        return
    shard_spec = model_spec.shard_spec(plan.shard_spec.stored, model_spec.task().training_view)
    with _loaded(model_spec, shard_spec, worker, is_restart) as loaded:

        def set_up_refit(checkpoint: Checkpoint | None) -> AbstractContextManager[TrainingParts]:
            if worker.machines > 1 and worker.serve:  # its server has had the first training's shard since
                worker.serve(loaded.hosted.shard, worker.scratch)
                worker.group.barrier()
            return _parts(plan, loaded, checkpoint)

        yield set_up_refit
