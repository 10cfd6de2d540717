"""A machine's nodes as memory-mapped arrays. Their features and their edges are kept apart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dist_gnn.graph.ranges import Ranges
from dist_gnn.graph.shard_arrays import Run, edge_arrays, feature_arrays
from dist_gnn.graph.shard_spec import ShardSpec
from dist_gnn.store.scratch import Arrays, Scratch, digest, open_arrays, write_arrays
from dist_gnn.tables.schema import Metagraph


class Mapped:
    """A folder of arrays for some nodes. It is sent to another process as its path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.arrays = open_arrays(folder)
        self.nodes = Ranges.of(range(*run) for run in self.arrays.pop("ranges").tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.folder,)

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


@dataclass(frozen=True)
class Shard:
    features: Mapped  # of the nodes that the machine owns
    edges: Mapped  # into those nodes, or into all
    training_edges: Mapped  # the same, unless the graph has time and training hides nodes
    graph_nodes: int
    metagraph: Metagraph

    @property
    def nodes(self) -> Ranges:
        return self.features.nodes

    def edges_for(self, hides_nodes: bool) -> Mapped:
        return self.training_edges if hides_nodes else self.edges

    @property
    def has_all_edges(self) -> bool:
        return len(self.edges.nodes) == self.graph_nodes

    @property
    def key(self) -> str:
        return digest(self.features.folder.parent.name, self.training_edges.folder.parent.name)


def held_nodes(spec: ShardSpec, scratch: Scratch) -> Ranges:
    """The nodes whose features this machine has from earlier shards."""
    with scratch.found(spec.features_key) as folders:
        return Ranges.of(run for folder in folders for run in Mapped(folder).nodes)


@contextmanager
def open_shard(spec: ShardSpec, nodes: Ranges, scratch: Scratch, all_edges: bool = False) -> Iterator[Shard]:
    """The shard of these nodes, built unless an earlier run left it."""
    ends = spec.all_nodes if all_edges else nodes
    features = _Builder(spec, scratch, "nodes", spec.features_key, feature_arrays)
    # A span that is sorted by time cannot also begin with what training sees. So each view gets its edges.
    has_two = spec.stored.manifest.time and spec.view.hides_nodes
    specs = [replace(spec, view=spec.view.with_all_nodes()), spec] if has_two else [spec]
    with ExitStack() as stack:
        of_nodes = stack.enter_context(features.kept(nodes, spec.features_size(nodes)))
        builders = [_Builder(each, scratch, "edges", each.edges_key, edge_arrays) for each in specs]
        of_edges = [stack.enter_context(each.kept(ends, spec.edges_size(ends))) for each in builders]
        yield Shard(
            of_nodes, of_edges[0], of_edges[-1], spec.stored.manifest.nodes, spec.stored.manifest.metagraph
        )


@dataclass(frozen=True)
class _Builder:
    spec: ShardSpec
    scratch: Scratch
    table: str  # the stored one that it reads
    key: str
    arrays: Callable[[ShardSpec, Sequence[Run]], Iterator[Arrays]]

    @contextmanager
    def kept(self, nodes: Ranges, size: int) -> Iterator[Mapped]:
        build = partial(self._build, nodes)
        earlier = (self.spec.features_key, self.spec.edges_key)  # both halves copy from them
        with self.scratch.kept(f"{self.key}-{nodes.key}", build, size, spares=earlier) as folder:
            yield Mapped(folder)

    def _build(self, nodes: Ranges, folder: Path) -> None:
        runs = []
        missing = nodes
        with self.scratch.found(self.key) as folders:
            for earlier in map(Mapped, folders):
                held = (missing & earlier.nodes).runs
                runs += [
                    Run(run, earlier.arrays, earlier.nodes[: earlier.nodes.row(run.start)]) for run in held
                ]
                missing -= earlier.nodes
        if not runs:  # a few moved nodes are not worth reading whole files: each page has a checksum too
            self.spec.stored.verify(self.table, nodes)
        runs = sorted([*runs, *map(Run, missing.runs)], key=lambda run: run.nodes.start)
        ranges = np.array([(run.start, run.stop) for run in nodes])
        write_arrays(folder, chain([{"ranges": ranges}], self.arrays(self.spec, runs)))
