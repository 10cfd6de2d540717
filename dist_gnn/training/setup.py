"""Building the objects that training needs, each once: the network, optimiser, loader and evaluator."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from dist_gnn.config import fanouts_for
from dist_gnn.kernels.hardware import keep_freed_memory
from dist_gnn.loader.clock import moment
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.hosting import HostedShard, host_shard
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.sources import FEATURES
from dist_gnn.loader.tiers import tiered
from dist_gnn.loader.worker import Worker
from dist_gnn.run.hosting import hosted_for_run
from dist_gnn.run.spec import ModelSpec, Network
from dist_gnn.training.evaluation import Evaluator
from dist_gnn.training.feed import Feed
from dist_gnn.training.learner import Learner
from dist_gnn.training.outer import precomputable_hops, sampling_for, training_fanouts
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


@dataclass(frozen=True)
class LoadedGraph:
    """All that training needs of the stored graph."""

    model_spec: ModelSpec
    hosted: HostedShard
    network: Network
    train: dict[range, Examples]  # by each range of nodes that this machine owns


def _initialise(network: Network, hosted: HostedShard, plan: Plan) -> None:
    """Start a run that has no checkpoint: load inherited weights, and fit the layers to the spectrum."""
    network.load_state_dict(plan.first_weights, strict=False)
    until = plan.model_spec.fitted_until
    graph = replace(hosted.graph(network.task.training_view), at=None if until is None else moment(until))
    spectrum = SharedSpectrum(graph, hosted)
    for layer in network.model.stack:
        layer.fit_spectrum(spectrum)


def _feed(
    network: Network,
    hosted: HostedShard,
    model_spec: ModelSpec,
    train: dict[range, Examples],
    stack: ExitStack,
) -> Feed:
    """Decide how training and validation sample, and build the cache and the GPU placement for that."""
    task = network.task
    config = task.config
    if not task.objective.labels.has_times:  # pin the time, so that a resumed run sees the same rows
        train = {nodes: examples.at(model_spec.fitted_until) for nodes, examples in train.items()}
    fanouts = training_fanouts(network)
    training = sampling_for(network, hosted, task.training_view, fanouts, stack)
    if (given := config.sampling.eval_fanouts) is not None:
        fanouts = fanouts_for(network.model.hops, given, "sampling.eval_fanouts")
    scoring = sampling_for(network, hosted, task.scoring_view, fanouts, stack)
    if config.sampling.exact_outer and not precomputable_hops(network):
        log.log(
            logging.INFO if network.model.has_sparse_inputs else logging.WARNING,
            "sampling.exact_outer does not apply, as this run's first layer cannot be precomputed. "
            "All hops are sampled, with the fanouts %s.",
            fanouts_for(network.model.hops, config.sampling.fanouts, "sampling.fanouts"),
        )
    if training.table != FEATURES:
        log.info("The first layer is exact and precomputed. Steps sample fanouts %s.", training.fanouts)
    training = replace(training, labor=config.sampling.method == "labor")
    hash_tables = sum([task.mutes_edges, model_spec.withholds_inputs])
    hosted = stack.enter_context(tiered(hosted, train, training, config, hash_tables))
    return Feed(task, hosted, train, training, scoring)


@contextmanager
def loaded_graph(
    model_spec: ModelSpec, shard_spec: ShardSpec, worker: Worker, is_restart: bool
) -> Iterator[LoadedGraph]:
    """Host the graph, and read the training examples. Every worker calls this.

    After a restart, each machine keeps the nodes that it already has. A new run ignores the shards of earlier
    runs as it divides the nodes, so that the same seed gives the same result.
    """
    # Pairs' histories vary so much in size that freed memory is seldom reused, so keeping it would waste it.
    if not model_spec.labels.scores_pairs:
        keep_freed_memory()
    hosting = host_shard(shard_spec, worker, model_spec.config.cluster.replicate_edges, is_restart)
    with hosted_for_run(hosting, model_spec, training=True) as hosted:
        stored = hosted.shard_spec.stored
        network = model_spec.build().for_graph(stored, model_spec)
        task = network.task
        with worker.group.together():
            train = {
                nodes: task.examples(stored, nodes, task.training_splits) for nodes in hosted.shard.nodes
            }
            task.completer(stored, 0)  # called now, so that the task reads and caches what its steps need
        yield LoadedGraph(model_spec, hosted, network, train)


@contextmanager
def training_parts(
    plan: Plan, loaded: LoadedGraph, checkpoint: Checkpoint | None, scores: bool = True
) -> Iterator[TrainingParts]:
    """The parts of one training, on a loaded graph. With `scores=False`, no held-out example is read."""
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
            evaluator = Evaluator(network, hosted, feed, scores)
        yield TrainingParts(hosted, network, learner, feed, evaluator)


@contextmanager
def set_up(
    plan: Plan, worker: Worker, checkpoint: Checkpoint | None = None, is_restart: bool = False
) -> Iterator[TrainingParts]:
    """Build the parts of training. Every worker calls this."""
    with (
        loaded_graph(plan.model_spec.before_refit(), plan.shard_spec, worker, is_restart) as loaded,
        training_parts(plan, loaded, checkpoint) as parts,
    ):
        yield parts
