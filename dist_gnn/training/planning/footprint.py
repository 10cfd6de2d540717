"""What each machine of a cluster would hold, worked out from one machine that holds the whole graph."""

import math
from dataclasses import dataclass
from typing import Any

from dist_gnn.config import Config

_WORKERS_PER_MACHINE = (1, 2, 4, 8)
_SHARD_SERVER_BYTES = 250_000_000  # a process beside each worker, on several machines; mostly its imports


@dataclass(frozen=True)
class Footprint:
    """What a dry run found on one machine."""

    nodes: int
    examples: int  # of an epoch, on all machines
    edge_bytes: int
    table_bytes: int  # the features, and the precomputed tables
    row_bytes: int  # a row of the table that steps read
    worker_bytes: int  # one worker's private memory

    def on_busiest_machine(self, config: Config, workers: int, workers_each: int) -> dict[str, Any]:
        """The needs of a machine that has `workers_each` of the `workers`.

        Its memory is unknown. So it is taken to have room for its rows, and for a copy of all edges.
        """
        share = workers_each / workers
        owned = math.ceil(share * self.nodes)
        cached = min(int(config.sampling.cache * owned), self.nodes - owned)
        edge_bytes = self.edge_bytes if config.cluster.replicate_edges else math.ceil(share * self.edge_bytes)
        server_bytes = _SHARD_SERVER_BYTES if workers_each < workers else 0
        return {
            "machines": math.ceil(workers / workers_each),
            "disk_bytes": edge_bytes + math.ceil(share * self.table_bytes) + cached * self.row_bytes,
            "memory_bytes": workers_each * (self.worker_bytes + server_bytes),
            "edge_bytes": edge_bytes,
            "row_bytes": {
                "memory": (owned + cached) * self.row_bytes,
                "disk": 0,
                "other_machines": (self.nodes - owned - cached) * self.row_bytes,
            },
        }

    def layouts(self, config: Config, workers: int) -> list[dict[str, int]]:
        """Each machine's disk and memory, for the usual ways to place the workers, and for one machine."""
        rows = []
        for each in [*(each for each in _WORKERS_PER_MACHINE if each < workers), workers]:
            needs = self.on_busiest_machine(config, workers, each)
            sizes = {name: needs[name] for name in ("disk_bytes", "memory_bytes")}
            rows.append({"machines": needs["machines"], "workers_each": each, **sizes})
        return rows
