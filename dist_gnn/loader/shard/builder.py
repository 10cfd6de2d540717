"""Building a shard in the scratch folder, unless an earlier run has left it there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from dist_gnn.files.scratch import Arrays, Scratch, write_arrays
from dist_gnn.loader.shard.arrays import Run, edge_arrays, feature_arrays
from dist_gnn.loader.shard.changes import changed_edge_arrays, changed_features
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.shard import Mapped, Shard
from dist_gnn.loader.shard.spec import ShardSpec


def held_nodes(spec: ShardSpec, scratch: Scratch) -> Ranges:
    """The nodes whose features this machine has from earlier shards."""
    with scratch.found(spec.features_key) as folders:
        return Ranges.from_runs(run for folder in folders for run in Mapped(folder).nodes)


@contextmanager
def open_shard(spec: ShardSpec, nodes: Ranges, scratch: Scratch, all_edges: bool = False) -> Iterator[Shard]:
    """The shard of these nodes. With `all_edges`, it has other nodes' edges too."""
    manifest = spec.stored.manifest
    base = spec.base
    old = nodes & base.all_nodes
    ends = base.all_nodes if all_edges else old
    specs = [base]
    if manifest.time and spec.view.hides_nodes:
        # A span that is sorted by time cannot also begin with what training sees, so each view has its edges.
        specs = [replace(base, view=spec.view.with_all_nodes()), *specs * spec.hides_nodes]
    with ExitStack() as stack:
        builder = _Builder(base, scratch, "nodes", spec.features_key, feature_arrays)
        features = stack.enter_context(builder.kept(old, base.features_size(old)))
        builders = [_Builder(each, scratch, "edges", each.edges_key, edge_arrays) for each in specs]
        edges = [stack.enter_context(each.kept(ends, base.edges_size(ends))) for each in builders]
        sizes = manifest.base.size, manifest.size
        shard = Shard(nodes, features, edges[0], edges[-1], *sizes, manifest.metagraph, manifest.fingerprint)

        def changes(name: str, pieces: Iterator[Arrays], *details: object) -> Mapped:
            build = partial(write_arrays, pieces=pieces)
            return Mapped(stack.enter_context(scratch.kept(shard.key(name, *details), build, 0)))

        if manifest.is_updated:
            shard = replace(
                shard,
                changed_features=changes("features", changed_features(spec, features, nodes)),
                changed_edges={
                    hides: changes("edges", changed_edge_arrays(spec, shard, hides), hides, spec.edges_key)
                    for hides in {False, spec.hides_nodes}
                },
            )
        yield shard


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
            yield Mapped(folder, is_sampled=True)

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
