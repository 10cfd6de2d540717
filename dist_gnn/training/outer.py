"""An exact outermost hop that costs a step nothing (after VR-GCN: Chen, Zhu and Song, 2018).

Where the first layer aggregates all neighbours' raw features, the result never changes. It is computed once,
and kept beside the shard. Steps then sample only the inner hops, and read that table instead of the features.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from dist_gnn.config import fanouts_for
from dist_gnn.files.arrays import mapped
from dist_gnn.files.scratch import digest
from dist_gnn.kernels.row_format import LARGEST_HALF, RowFormat
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.sampler import Sampling
from dist_gnn.loader.sources import FEATURES, NodeTable
from dist_gnn.models.aggregation import Aggregation
from dist_gnn.models.stack import Model
from dist_gnn.prediction.layerwise import layerwise
from dist_gnn.run.spec import Network

log = logging.getLogger("dist_gnn")

_CHUNK_VALUES = 1 << 22


def precomputable_hops(network: Network) -> int:
    """How many of the outermost hops can be precomputed."""
    return 0 if network.task.mutes_edges else network.model.precomputable_hops


def training_fanouts(network: Network) -> list[int]:
    """`sampling.fanouts`, with -1 for the hops that `sampling.exact_outer` makes exact."""
    sampling = network.task.config.sampling
    fanouts = fanouts_for(network.model.hops, sampling.fanouts, "sampling.fanouts")
    exact = precomputable_hops(network) if sampling.exact_outer else 0
    return fanouts[: len(fanouts) - exact] + [-1] * exact


def sampling_for(
    network: Network, hosted: HostedShard, view: View, fanouts: Sequence[int], stack: ExitStack
) -> Sampling:
    """Decide which hops are sampled, and precompute the first layer if it takes all neighbours.

    Every worker calls this. The precomputed table is held until `stack` closes.
    """
    model = network.model
    inner = fanouts[: len(fanouts) - precomputable_hops(network)]
    if isinstance(model, Model) and set(fanouts[len(inner) :]) == {-1}:
        aggregation = Aggregation(model, network.task.config.model)
        if precomputed := _precomputed(aggregation, hosted, view, stack):
            table, row_format = precomputed
            reads_degrees = bool(inner) and not model.stack[1].reads_table
            return Sampling(inner, table, False, reads_degrees, model.prepare, row_format)
    return Sampling(
        fanouts,
        FEATURES,
        model.reads_table,
        model.reads_degrees,
        model.prepare,
        expands_once=model.expands_once,
    )


def _precomputed(
    aggregation: Aggregation, hosted: HostedShard, view: View, stack: ExitStack
) -> tuple[NodeTable, RowFormat] | None:
    """Find or compute the table of the first layer's aggregation. None if a machine has no room for it."""
    spec = hosted.shard_spec
    scratch = hosted.worker.scratch
    group = hosted.worker.group
    width = aggregation.shape.outputs
    narrow = spec.encoders[0].row_format.repeated(width // aggregation.shape.inputs)
    made_from = spec.features_key, spec.stored.target.key_for(view), view, aggregation.description
    row_formats = [narrow, RowFormat(width)] if narrow.bits == 16 else [narrow]  # float16 may overflow
    tables = {
        row_format: NodeTable(
            "aggregated",
            spec.stored.versioned(digest(*made_from, row_format.bits)),
            row_format.stored_width,
            dtype=row_format.dtype.name,
        )
        for row_format in row_formats
    }
    for row_format, table in tables.items():
        with group.together():
            folder = stack.enter_context(scratch.finished(hosted.local.entry(table.key)))
        if not group.any(not folder):
            return table, row_format
    size = 4 * width * len(hosted.shard.nodes)
    with group.together():
        for table in tables.values():
            scratch.discard_other_versions(table.key)
        has_room = scratch.makes_room(2 * size)  # the pass keeps its messages beside the table
    if group.any(not has_room):
        log.warning(
            "The scratch folder has no room for the precomputed first layer (%.1f GB a machine, and as much "
            "again while it is made). Each step reads all neighbours instead, which is far slower near hubs. "
            "Free some disk, or set sampling.exact_outer=false and give no fanout of -1.",
            size / 1e9,
        )
        return None
    model = aggregation.as_model()
    work = layerwise(model, hosted.graph(view), hosted, [-1] * model.hops, activity="precomputing")
    with work as done:
        # A plain sum over a hub's neighbours may be too large for float16.
        overflows = narrow.bits == 16 and group.any(_overflows_float16(done.outputs_file, width))
        row_format = RowFormat(width) if overflows else narrow
        table = tables[row_format]
        save = partial(_save_table, done.outputs_file, table, row_format)
        with group.together():
            stack.enter_context(scratch.kept(hosted.local.entry(table.key), save, 0))
    return table, row_format


def _chunks(file: Path, width: int) -> list[np.ndarray]:
    rows = mapped(file, np.float32, (width,))
    step = 1 + _CHUNK_VALUES // width
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _overflows_float16(file: Path, width: int) -> bool:
    return any(np.abs(chunk).max() > LARGEST_HALF for chunk in _chunks(file, width))


def _save_table(file: Path, table: NodeTable, row_format: RowFormat, folder: Path) -> None:
    if not row_format.is_narrow:
        file.rename(folder / table.name)
        return
    with open(folder / table.name, "wb") as narrow:
        narrow.writelines(row_format.stored(chunk).data for chunk in _chunks(file, row_format.width))
