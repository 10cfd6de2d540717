"""Building the parts that training needs, each once."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from dist_gnn.columns import TRAIN
from dist_gnn.config import Config, fanouts_for
from dist_gnn.graph.device import Placement
from dist_gnn.kernels.allocator import keep_freed_memory
from dist_gnn.run.network import Network
from dist_gnn.training.cache import SamplingLoad, as_cache, open_cache, own_visit_rates
from dist_gnn.training.evaluation import Evaluator
from dist_gnn.training.feed import Feed
from dist_gnn.training.learner import Learner
from dist_gnn.training.plan import Plan
from dist_gnn.training.schedule import Schedule
from dist_gnn.training.spectrum import SharedSpectrum
from dist_gnn.workers.hosting import HostedShard, host_shard
from dist_gnn.workers.worker import Worker

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Parts:
    hosted: HostedShard
    network: Network
    learner: Learner
    feed: Feed
    evaluator: Evaluator

    def initialise(self, plan: Plan) -> None:
        """For a run without a checkpoint: inherited weights, and what layers take from the spectrum."""
        self.network.load_state_dict(plan.first_weights, strict=False)
        spectrum = SharedSpectrum(self.hosted.graph(self.network.task.training_view), self.hosted.worker)
        for layer in self.network.model.stack:
            layer.calibrate(spectrum)


def _placement(hosted: HostedShard, config: Config, load: SamplingLoad) -> Placement | None:
    worker = hosted.worker
    share = None if config.cluster.gpu_features == "auto" else config.cluster.gpu_features
    if worker.device.type == "cpu" and share is None:
        return None
    heat = partial(own_visit_rates, hosted, load)
    placement = Placement.choose(hosted.shard, worker.scratch, worker.device, share, heat)
    edges = "and the edges" if placement.structure else "but not the edges"
    log.info("On the device: %.0f%% of the features, %s.", 100 * placement.share, edges)
    return placement


def _for_sampling(hosted: HostedShard, config: Config, load: SamplingLoad, stack: ExitStack) -> HostedShard:
    """The shard on the worker's device, with a cache of other machines' nodes."""
    placement = _placement(hosted, config, load)
    cache = None
    if hosted.worker.machines > 1 and config.sampling.cache:
        arrays = stack.enter_context(open_cache(hosted, config.sampling.cache, load))
        fits = placement is None or (placement.share == 1 and arrays["features"].nbytes <= placement.room)
        cache = as_cache(arrays, hosted.shard.graph_nodes, hosted.worker.device, resident=fits)
    return replace(hosted, placement=placement, cache=cache)


@contextmanager
def set_up(plan: Plan, worker: Worker) -> Iterator[Parts]:
    """Every worker calls this."""
    keep_freed_memory()
    config = plan.model_spec.config
    with host_shard(plan.shard_spec, worker) as hosted, ExitStack() as stack, torch.random.fork_rng([]):
        network = plan.model_spec.build().to(worker.device)
        learner = Learner(network, worker)
        fanouts = fanouts_for(network.model.hops, config.sampling.fanouts, "sampling.fanouts")
        with worker.group.together():
            train = network.task.examples(plan.shard_spec.stored, hosted.shard.nodes, [TRAIN])
        schedule = Schedule.agree(len(train), worker, config.train.batch_size, config.seed)
        load = SamplingLoad(train.nodes, 1 / (schedule.steps * schedule.local_workers), fanouts)
        with worker.group.together():
            feed = Feed(network, _for_sampling(hosted, config, load, stack), train, fanouts)
            evaluator = Evaluator(network, hosted, feed)
        yield Parts(hosted, network, learner, feed, evaluator)
