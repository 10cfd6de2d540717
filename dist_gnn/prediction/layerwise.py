"""Every node's outputs, one hop at a time. The state lies in files, and only a few chunks are in memory."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_gnn.events import Advanced, announce
from dist_gnn.files.arrays import mapped
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.narrow import widened
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw
from dist_gnn.kernels.sampling.relabel import relabel
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.prefetch import side_by_side
from dist_gnn.loader.sampler import derive_seed
from dist_gnn.loader.shard.local import nodes_in, rows_in, shared
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.sources import FEATURES, NodeTable
from dist_gnn.models.base import NodeOutputs
from dist_gnn.models.layer import Sent, State
from dist_gnn.models.stack import Model, as_tensor

_CHUNK_VALUES = 1 << 22  # nodes × width
_EDGES_PER_NODE = 16


@dataclass(frozen=True)
class _SentTables:
    """What all nodes send and keep in one hop: a `Sent` whose tensors are tables in files."""

    message: NodeTable
    kept: dict[str, NodeTable]
    projected: bool


class LayerwisePass:
    """One worker's share of the work. It writes its nodes' rows, and reads any node's messages."""

    def __init__(
        self, model: Model, graph: Graph, hosted: HostedShard, job: str, embeddings: bool, activity: str
    ) -> None:
        self._model = model
        self._graph = graph
        self._worker = hosted.worker
        self._job = job
        self._wants_embeddings = embeddings
        self._activity = activity
        self._local = hosted.local
        self._share = hosted.share
        stored = hosted.shard.graph_size
        if any(nodes.stop == stored for nodes in self._share):  # whoever has the last node takes the new ones
            self._share |= Ranges.between(stored, graph.size)
        encoders = hosted.shard_spec.encoders
        width = sum(encoders[edge_type.src].width for edge_type in hosted.shard.metagraph.edge_types)
        self._chunk_nodes = max(64, _CHUNK_VALUES // max(256, width, model.input_width))
        self._sent: dict[int, _SentTables] = {}  # by hop
        self._results: dict[str, NodeTable] = {}

    def _chunks(self) -> Iterator[Tensor]:
        """This worker's nodes in chunks. Even an idle worker gets one, so it learns the tables' widths."""
        for start in range(0, max(1, len(self._share)), self._chunk_nodes):
            nodes = nodes_in(self._share[start : start + self._chunk_nodes])
            edges_so_far = self._graph.neighbours(nodes, COUNT).totals.cumsum(0)
            chunks = edges_so_far // (self._chunk_nodes * _EDGES_PER_NODE)
            yield from nodes.split(chunks.unique_consecutive(return_counts=True)[1].tolist() or [0])

    def _write(self, name: str, nodes: Tensor, values: Tensor) -> NodeTable:
        table = NodeTable(name, self._job, values.shape[1], is_temporary=True)
        self._local.write(table, nodes, values)
        return table

    def _send(self, hop: int, nodes: Tensor, state: State, degrees: Tensor) -> None:
        """Store what these nodes send in `hop`, or their outputs after the last one."""
        if hop == self._model.hops:
            outputs, embeddings = self._model.finish(state["h"], nodes.to(self._worker.device))
            self._results["outputs"] = self._write("outputs", nodes, outputs)
            state = {"h": embeddings}
        if self._wants_embeddings and hop == self._model.embedding_hop:
            self._results["embeddings"] = self._write("embeddings", nodes, as_tensor(state["h"]))
        if hop < self._model.hops:
            sent = self._model.send(hop, state, degrees, dense=True)
            is_features = hop == 0 and sent.message is state["h"] and not self._model.type_maps
            message = FEATURES if is_features else self._write(f"{hop}.message", nodes, sent.message)
            kept = {name: self._write(f"{hop}.kept.{name}", nodes, rows) for name, rows in sent.kept.items()}
            self._sent[hop] = _SentTables(message, kept, sent.projected)

    def _written(self, hop: int) -> list[NodeTable]:
        """The tables that were written for a hop. The stored features are not among them."""
        sent = self._sent[hop]
        return [table for table in (sent.message, *sent.kept.values()) if table.is_temporary]

    @torch.no_grad()
    def start(self) -> None:
        """Stores what this worker's nodes send in the first hop."""
        for nodes in self._chunks():
            features = self._graph.inputs(FEATURES, nodes).to(self._worker.device)
            features = self._model.enter(self._model.embedded(features))
            self._send(0, nodes, {"h": features}, self._graph.degrees(nodes).to(self._worker.device))
            if not self._results and not self._written(0):  # the features are sent as they are
                return

    def hop(self, hop: int, fanout: int) -> None:
        """Lets this worker's nodes receive one hop's messages, and stores what they send next."""
        device = self._worker.device
        tables = self._sent[hop]
        kept = {
            name: shared(mapped(self._local.path_of(table), np.float32, (table.width,)))
            for name, table in tables.kept.items()
        }
        seed = derive_seed(0, self._model.hops - 1 - hop)  # the seed that a mini-batch has for this hop
        draw = Draw(fanout, seed, repeatable=True)

        def fetch(nodes: Tensor) -> tuple[Tensor, Block, Any]:
            neighbours = self._graph.neighbours(nodes, draw)
            takes_table = tables.message != FEATURES or (self._model.takes_table and not self._graph.extras)
            if device.type == "cpu" and takes_table:
                return nodes, *self._graph.block_on_table(tables.message, nodes, neighbours)
            sources, indices = relabel(nodes, neighbours.sources)  # only these rows are uploaded
            return nodes, neighbours.block(indices), self._graph.inputs(tables.message, sources)

        @torch.no_grad()
        def compute(fetched: tuple[Tensor, Block, Any]) -> int:
            nodes, block, message = fetched
            block = block.to(device)
            rows = rows_in(self._local.shard.nodes, nodes)
            kept_rows = {name: values.index_select(0, rows).to(device) for name, values in kept.items()}
            message = message.to(device)
            if tables.message == FEATURES:
                message = self._model.embedded(widened(message) if block.own_rows is None else message)
            state = self._model.receive(hop, block, Sent(message, kept_rows, tables.projected))
            self._send(hop + 1, nodes, state, block.degrees)
            return len(nodes)

        if device.type == "cpu":
            counts = side_by_side(lambda nodes: compute(fetch(nodes)), self._chunks())
        else:  # the host's cores gather, and this thread drives the GPU
            counts = map(compute, side_by_side(fetch, self._chunks(), ahead=1))
        for done in accumulate(counts, initial=hop * len(self._share)):
            announce(Advanced(self._activity, done, self._model.hops * len(self._share)))

    def discard(self, hop: int) -> None:
        """Removes a hop's files, once all workers have received its messages."""
        for table in self._written(hop):
            self._local.path_of(table).unlink(missing_ok=True)

    @property
    def outputs_file(self) -> Path:
        """The file with the outputs of this machine's nodes."""
        return self._local.path_of(self._results["outputs"])

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        results = {name: self._graph.read(table, nodes).values() for name, table in self._results.items()}
        embeddings = results.get("embeddings", torch.empty(len(nodes), 0))
        return NodeOutputs(results["outputs"].to(self._worker.device), embeddings.to(self._worker.device))


@contextmanager
def layerwise(
    model: Model,
    graph: Graph,
    hosted: HostedShard,
    fanouts: Sequence[int],
    embeddings: bool = False,
    activity: str = "predicting",
) -> Iterator[LayerwisePass]:
    """Run a pass over the whole graph. Every worker calls this, and can then ask for any node's outputs."""
    group = hosted.worker.group
    job = group.gather(uuid.uuid4().hex)[0]
    work = LayerwisePass(model, graph, hosted, job, embeddings, activity)
    with ExitStack() as stack:
        with group.together():
            stack.enter_context(hosted.worker.scratch.temporary(hosted.local.entry(job)))
            work.start()
        for hop, fanout in enumerate(reversed(fanouts)):
            with group.together():
                work.hop(hop, fanout)
            work.discard(hop)
        yield work
        group.barrier()  # others may still be reading
