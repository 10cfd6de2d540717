"""A run and a graph. `predict`, `evaluate`, `explain`, `load` and `serve` all ask a `Predictor`."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch

from dist_gnn.config import fanouts_for
from dist_gnn.errors import UserError
from dist_gnn.files import Location, PathLike
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.clock import moment
from dist_gnn.loader.examples.labels import read_labels
from dist_gnn.loader.examples.queries.target import with_query
from dist_gnn.loader.examples.queries.times import default_time
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.remote.server import ShardLost
from dist_gnn.loader.remote.service import ShardRole, host_one_shard
from dist_gnn.loader.sampler import TooManyEdges
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.worker import Worker, local_device
from dist_gnn.prediction.drift.measuring import never_failing
from dist_gnn.prediction.drift.ranges import Ranges
from dist_gnn.prediction.drift.reference import Reference
from dist_gnn.prediction.drift.watching import Unmeasured
from dist_gnn.prediction.inference import Inference, Passes, prediction_fanouts
from dist_gnn.prediction.requests import Request, RequestReader
from dist_gnn.run.hosting import hosted_for_run
from dist_gnn.run.saved import SavedModel
from dist_gnn.store.indexes.keys import key_index
from dist_gnn.store.reader import StoredGraph

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A run's model and the graph to apply it to.

    A job sends it to its workers, and each opens it with `hosted`. `load` and `serve` instead call
    `resident`, which keeps it open in this process to answer many requests.
    """

    saved: SavedModel
    shard_spec: ShardSpec
    view: View
    fanouts: list[int]
    _resident: tuple[RequestReader, Inference] | None = None

    @classmethod
    def open(
        cls, run: PathLike, graph: PathLike | None = None, fanouts: Sequence[int] | int | None = None
    ) -> "Predictor":
        saved = SavedModel.read(Location(run))
        return cls.on_graph(saved, saved.graph(graph), fanouts)

    @classmethod
    def on_graph(
        cls, saved: SavedModel, stored: StoredGraph, fanouts: Sequence[int] | int | None = None
    ) -> "Predictor":
        network = saved.model_spec.build()
        if network.model.tied_to_graph and stored.manifest.fingerprint != saved.model_spec.fingerprint:
            raise UserError(
                "This model is built from its own graph's eigenvectors. "
                f"Train a new model on {stored.location}."
            )
        saved.check(stored)
        view = network.task.prediction_view
        by_hop = prediction_fanouts(network)
        if fanouts is not None:
            given = fanouts if isinstance(fanouts, int) else list(fanouts)
            by_hop = fanouts_for(network.model.hops, given, "--fanouts")
        shard_spec = saved.model_spec.shard_spec(TargetedGraph(stored), view)
        predictor = cls(saved, shard_spec, view, by_hop)
        return predictor.with_labels() if saved.model_spec.config.model.label_inputs else predictor

    def for_scoring(self) -> "Predictor":
        """The predictor that sees the graph as training's final scores saw it."""
        model_spec = self.saved.model_spec
        view = model_spec.task().scoring_view
        return replace(self, shard_spec=model_spec.shard_spec(self.stored, view), view=view)

    @property
    def stored(self) -> TargetedGraph:
        return self.shard_spec.stored

    def metadata(self) -> dict[str, str]:
        """What a file of predictions says about itself."""
        versions = {"model": self.saved.name, "graph_version": str(self.stored.manifest.latest.number)}
        return self.saved.metadata() | versions

    def with_labels(self, at: Any = None) -> "Predictor":
        """This predictor, with labels from the run's `labels` or `query` setting, if either is set."""
        model_spec = self.saved.model_spec
        stored = self.stored
        if query := model_spec.config.query:
            stored = with_query(stored, query, model_spec.config.train.every, at=None if at is None else [at])
            return replace(self, shard_spec=model_spec.shard_spec(stored, self.view))
        if at is not None:
            raise UserError(
                "--at needs a run that was trained from a `query`, which can make labels for any time."
            )
        if (path := model_spec.config.labels) is None or stored.target.labels or stored.is_blank:
            return self
        labels = read_labels(
            self.saved.located(path).uri,
            stored,
            model_spec.task().takes_lists,
            model_spec.labels.reads_weights,
        )
        stored = stored.with_target(labels=labels)
        if stored.manifest.fingerprint == model_spec.fingerprint and not model_spec.has_labels_of(stored):
            log.warning("%s has changed since this run was trained on it.", path)
        if labels.has_unread_times:
            log.warning(
                "The times in %s are ignored, because the graph has no times. So each label is predicted "
                "from the whole graph, including any later data. Partition with times to prevent this.",
                path,
            )
        return replace(self, shard_spec=model_spec.shard_spec(stored, self.view))

    @cached_property
    def reference(self) -> Reference | None:
        """The distributions of training, if the run has them."""
        with never_failing():
            if self.saved.distributions:
                return Reference.decoded(self.saved.distributions)
        return None

    @cached_property
    def unmeasured(self) -> Unmeasured:
        """A server's answers whose drift `/metrics` has yet to measure."""
        return Unmeasured()

    def reader(self) -> RequestReader:
        if self._resident:
            return self._resident[0]
        ranges = Ranges(self.saved.model_spec, self.reference)
        return RequestReader(self.saved.model_spec, self.shard_spec, self.view, ranges=ranges)

    @contextmanager
    def hosted(self, worker: Worker, role: ShardRole | None = None) -> Iterator[Inference]:
        """Memory-map the graph and load the model. Every worker calls this."""
        model_spec = self.saved.model_spec
        spec = self.shard_spec
        hosting = host_one_shard(spec, worker, role) if role else host_shard(spec, worker)
        with hosted_for_run(hosting, model_spec) as hosted:
            network = self.saved.network().for_graph(self.stored, model_spec).to(worker.device)
            yield Inference(network, hosted.graph(self.view), hosted, self.fanouts)

    def resident(self, role: ShardRole | None = None) -> "Predictor":
        """The predictor, opened in this process until it is freed. It no longer needs the graph's files."""
        stored = self.stored
        stack = ExitStack()
        inference = stack.enter_context(
            self.hosted(Worker(stored.scratch or Scratch(), local_device("auto")), role)
        )
        inference = replace(inference, passes=Passes(inference))
        edges = inference.hosted.graph(replace(self.view, muted_edges=None)).edges
        ranges = Ranges(self.saved.model_spec, self.reference)
        reader = RequestReader(self.saved.model_spec, self.shard_spec, self.view, edges, ranges)
        predictor = replace(self, _resident=(reader, inference))
        weakref.finalize(predictor, stack.close)
        for node_type in range(len(stored.manifest.node_types)):
            index = key_index(stored, node_type)
            index.find(pa.array([0]).cast(index.type))  # loads its compiled search
        if stored.manifest.time:
            default_time(stored)  # caches what it reads, so requests need not read the graph's files
        return predictor

    def warm_up(self) -> None:
        """Runs the model once, so that start-up delays and errors come before the first request."""
        inference = self.for_request(Request())
        task = inference.network.task
        times = moment(task.default_time(self.stored))[None] if self.stored.manifest.time else None
        with suppress(TooManyEdges, ShardLost):
            inference.batched.outputs_of(torch.zeros(1, dtype=torch.int32), times)
        if task.recommends:
            inference.recommending.recommender(None)

    def reaches_all_shards(self) -> bool:
        assert self._resident
        try:
            for peer in self._resident[1].hosted.machines.peers.values():
                peer.ping()
        except ShardLost:
            return False
        return True

    def for_request(self, request: Request, is_bounded: bool = False) -> Inference:
        assert self._resident
        return self._resident[1].for_request(request, is_bounded)

    def answer(self, request: Request, is_bounded: bool = False) -> pa.Table:
        """Answer in this process. The predictor must be `resident`.

        A request that is too large for mini-batches normally falls back on a pass over the whole graph.
        With `is_bounded`, this method raises `TooManyEdges` instead.
        """
        with self.for_request(request, is_bounded).answers(request) as tables:
            return pa.concat_tables(tables)
