"""Every node's outputs, one hop at a time, with the state in files and a few bounded chunks in memory."""

import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph, Neighbours, Rows, StateTable
from dist_gnn.graph.local import shared, state_folder
from dist_gnn.kernels.sample import COUNT, Draw
from dist_gnn.models.layer import State
from dist_gnn.models.stack import Model
from dist_gnn.sampling.prefetch import side_by_side
from dist_gnn.sampling.sampler import derive_seed
from dist_gnn.store.arrays import mapped
from dist_gnn.workers.hosting import HostedShard

log = logging.getLogger("dist_gnn")

_CHUNK_VALUES = 1 << 22  # nodes × width
_EDGES_PER_NODE = 16


class _Pass:
    """One worker's share of the work. It writes its own nodes' rows, and reads anyone's messages."""

    def __init__(self, model: Model, graph: Graph, hosted: HostedShard, job: str, hidden: bool) -> None:
        self.model, self.graph, self.worker, self.job, self.hidden = model, graph, hosted.worker, job, hidden
        self.local, self.first_row = hosted.local(), hosted.shard.nodes.start
        span = self.worker.span(hosted.shard.graph_nodes)
        is_last = self.worker.position == self.worker.group.size - 1
        self.span = range(span.start, graph.size if is_last else span.stop)  # the last also takes new nodes
        self.step = max(64, _CHUNK_VALUES // max(256, hosted.shard_spec.encoder.width))
        self.tables: dict[str, StateTable] = {}

    def chunks(self) -> Iterator[Tensor]:
        """At least one, even if empty, so that every worker learns the tables' widths."""
        span = self.span
        for start in range(span.start, max(span.stop, span.start + 1), self.step):
            nodes = torch.arange(start, min(start + self.step, span.stop), dtype=torch.int32)
            shares = self.graph.neighbours(nodes, COUNT).totals.cumsum(0) // (self.step * _EDGES_PER_NODE)
            yield from nodes.split(shares.unique_consecutive(return_counts=True)[1].tolist() or [0])

    def write(self, name: str, nodes: Tensor, values: Tensor) -> None:
        self.tables[name] = table = StateTable(self.job, name, values.shape[1])
        path, flags = self.local.state_path(table), os.O_WRONLY | os.O_CREAT
        with self.worker.scratch.reporting(), open(os.open(path, flags, 0o644), "wb") as file:
            file.seek(4 * table.width * (int(nodes[0]) - self.first_row) if len(nodes) else 0)
            file.write(values.float().cpu().contiguous().numpy().data)

    def advance(self, hop: int, nodes: Tensor, state: State, degrees: Tensor) -> None:
        """Store what `hop` needs of these nodes, or else their outputs."""
        if hop == self.model.hops:
            outputs, hidden = self.model.finish(state[0], nodes.to(self.worker.device))
            self.write("outputs", nodes, outputs)
        if self.hidden and hop == self.model.hidden_hop:
            self.write("hidden", nodes, hidden if hop == self.model.hops else state[0])
        if hop < self.model.hops:
            sent = self.model.send(hop, state, degrees, dense=True)
            if (
                hop > 0 or len(sent) > 1 or sent[0] is not state[0]
            ):  # features that go as they are need no copy
                for place, values in enumerate(sent):
                    self.write(f"{hop}.{place}", nodes, values)

    def start(self) -> None:
        for nodes in self.chunks():
            rows = self.graph.read(nodes)
            features, degrees = (rows.values(table).to(self.worker.device) for table in (0, 1))
            self.advance(0, nodes, (features,), degrees)
            if not self.tables:
                return

    def hop(self, hop: int, fanout: int) -> None:
        tables = [table for name, table in self.tables.items() if name.startswith(f"{hop}.")]
        kept = [
            shared(mapped(self.local.state_path(table), np.float32, (table.width,))) for table in tables[1:]
        ]
        device = self.worker.device
        draw = Draw(fanout, derive_seed(0, self.model.hops - 1 - hop), steady=True)  # as a mini-batch draws

        def fetch(nodes: Tensor) -> tuple[Tensor, Neighbours, Rows]:
            found = self.graph.neighbours(nodes, draw)
            rows = self.graph.read(torch.cat([nodes, found.sources]), tables[0] if tables else None)
            return nodes, found, rows if device.type == "cpu" else rows.narrowed()

        @torch.no_grad()
        def compute(fetched: tuple[Tensor, Neighbours, Rows]) -> Tensor:
            nodes, found, rows = fetched
            block = found.block(rows.index[len(nodes) :], rows.index[: len(nodes)]).to(device)
            own = tuple(table.index_select(0, nodes - self.first_row).to(device) for table in kept)
            state = self.model.receive(hop, block, rows.tables[0].to(device), own)
            self.advance(hop + 1, nodes, state, block.degrees)
            return nodes

        if device.type == "cpu":
            finished = side_by_side(lambda nodes: compute(fetch(nodes)), self.chunks())
        else:  # the host's cores gather, and this thread drives the GPU
            finished = map(compute, side_by_side(fetch, self.chunks(), ahead=1))
        for nodes in finished:
            done = hop * len(self.span) + (int(nodes[-1]) + 1 - self.span.start if len(nodes) else 0)
            log.debug("predicting", extra={"progress": (done, self.model.hops * len(self.span))})

    def discard(self, hop: int) -> None:
        for name, table in self.tables.items():
            if name.startswith(f"{hop}."):
                self.local.state_path(table).unlink(missing_ok=True)


@contextmanager
def layerwise(
    model: Model, graph: Graph, hosted: HostedShard, fanouts: Sequence[int], hidden: bool
) -> Iterator[Callable[[Tensor], list[Tensor]]]:
    """Every worker calls this. The function it gives reads any nodes' outputs and, if asked, hidden layer."""
    group = hosted.worker.group
    job = group.gather(uuid.uuid4().hex)[0]
    work = _Pass(model, graph, hosted, job, hidden)
    with ExitStack() as stack:
        with torch.no_grad():
            with group.together():
                stack.enter_context(hosted.worker.scratch.temporary(state_folder(job, hosted.shard)))
                work.start()
            for hop, fanout in enumerate(reversed(fanouts)):
                with group.together():
                    work.hop(hop, fanout)
                work.discard(hop)
        names = ["outputs", *["hidden"] * hidden]
        yield lambda nodes: [graph.read(nodes, work.tables[name]).values() for name in names]
        group.gather(None)  # others may still be reading
