"""Building a shard in the scratch folder, unless an earlier run has left it there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from dist_gnn.files.arrays import Arrays, write_arrays
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.shard.arrays import SourcedRange, edge_arrays, feature_arrays
from dist_gnn.loader.shard.changes import changed_edge_arrays, changed_features
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.shard import Mapped, Shard
from dist_gnn.loader.shard.spec import ShardSpec


def held_nodes(spec: ShardSpec, scratch: Scratch) -> Ranges:
    """The nodes whose features this machine has from earlier shards."""
    with scratch.finished(spec.features_key) as folders:
        return Ranges.union(nodes for folder in folders for nodes in Mapped(folder).nodes)


@contextmanager
def open_shard(spec: ShardSpec, nodes: Ranges, scratch: Scratch, all_edges: bool = False) -> Iterator[Shard]:
    """The shard of these nodes. With `all_edges`, it has other nodes' edges too."""
    manifest = spec.stored.manifest
    base = spec.base
    base_nodes = nodes & base.all_nodes
    destinations = base.all_nodes if all_edges else base_nodes
    edge_specs = [base]
    if manifest.time and spec.view.hides_nodes:
        # A span that is sorted by time cannot also begin with what training sees, so each view gets its own
        # edge arrays.
        edge_specs = [replace(base, view=spec.view.with_all_nodes())]
        if spec.hides_nodes:
            edge_specs.append(base)
    with ExitStack() as stack:
        builder = _Builder(base, scratch, "nodes", spec.features_key, feature_arrays)
        features = stack.enter_context(builder.kept(base_nodes, base.features_size(base_nodes)))
        edges = []
        for edge_spec in edge_specs:
            builder = _Builder(edge_spec, scratch, "edges", edge_spec.edges_key, edge_arrays)
            edges.append(stack.enter_context(builder.kept(destinations, base.edges_size(destinations))))
        sizes = manifest.base.size, manifest.size
        shard = Shard(nodes, features, edges[0], edges[-1], *sizes, manifest.metagraph, manifest.fingerprint)

        def changes(name: str, chunks: Iterator[Arrays], *details: object) -> Mapped:
            key = shard.key(name, *details)
            kept = scratch.kept(key, lambda folder: write_arrays(folder, chunks), 0)
            return Mapped(stack.enter_context(kept))

        if manifest.is_updated:
            shard = replace(
                shard, changed_features=changes("features", changed_features(spec, features, nodes))
            )
        if manifest.is_updated or manifest.has_link_history:
            shard = replace(
                shard,
                changed_edges={
                    hides: changes("edges", changed_edge_arrays(spec, shard, hides), hides, spec.edges_key)
                    for hides in {False, spec.hides_nodes}
                },
            )
        yield shard


@dataclass(frozen=True)
class _Builder:
    """Builds either a shard's features or its edges."""

    spec: ShardSpec
    scratch: Scratch
    table: str  # the stored table that the arrays come from
    key: str
    arrays: Callable[[ShardSpec, Sequence[SourcedRange]], Iterator[Arrays]]

    @contextmanager
    def kept(self, nodes: Ranges, size: int) -> Iterator[Mapped]:
        """The arrays of these nodes, built unless the scratch folder has them. `size` is in bytes."""
        build = partial(self._build, nodes)
        # Features and edges are copied from earlier shards, so evict those shards only if the disk is full.
        earlier = (self.spec.features_key, self.spec.edges_key)
        with self.scratch.kept(f"{self.key}-{nodes.key}", build, size, spares=earlier) as folder:
            yield Mapped(folder, is_sampled=True)

    def _build(self, nodes: Ranges, folder: Path) -> None:
        """Write the arrays, copying from earlier shards where they have the nodes."""
        copied = []
        missing = nodes
        with self.scratch.finished(self.key) as folders:
            for earlier in map(Mapped, folders):
                for held in (missing & earlier.nodes).ranges:
                    before = earlier.nodes[: earlier.nodes.row(held.start)]
                    copied.append(SourcedRange(held, earlier.arrays, before))
                missing -= earlier.nodes
        # Verifying reads whole files, which is not worth it for a few moved nodes. Their Parquet pages have
        # checksums anyway.
        if not copied:
            self.spec.stored.verify(self.table, nodes)
        ranges = sorted(
            [*copied, *map(SourcedRange, missing.ranges)], key=lambda sourced: sourced.nodes.start
        )
        bounds = np.array([(node_range.start, node_range.stop) for node_range in nodes])
        write_arrays(folder, chain([{"ranges": bounds}], self.arrays(self.spec, ranges)))
