"""What a cluster can give."""

import logging
import math
from dataclasses import dataclass

import ray
from ray._private.state import state

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import UserError

log = logging.getLogger("dist_gnn")


def _machines() -> list[tuple[dict[str, float], float]]:
    """The resources and number of each kind of machine that is running."""
    return [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


def _possible_machines() -> list[tuple[dict[str, float], float]]:
    """The same for those that an autoscaler may start."""
    config = state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [(dict(group.resources), math.inf if group.max_count < 0 else group.max_count) for group in groups]


@dataclass(frozen=True)
class Demand:
    least: int
    most: int
    resources: dict[str, int]  # of each worker

    @classmethod
    def of(cls, cluster: ClusterConfig) -> "Demand":
        least, most = cluster.workers if isinstance(cluster.workers, tuple) else (cluster.workers,) * 2
        cpus = {"CPU": 1 if cluster.cpus == "auto" else cluster.cpus}
        with_gpus = cls(least, most, cpus | {"GPU": 1})
        if cluster.gpus == 1 or (cluster.gpus == "auto" and not with_gpus.shortfall()):
            return with_gpus
        if cluster.gpus == "auto" and (gpus := ray.cluster_resources().get("GPU")):
            log.warning(
                "%g GPU(s) are too few for %d workers, so CPUs are used. Ask for fewer workers.", gpus, least
            )
        return cls(least, most, cpus)

    def _room(self, machines: list[tuple[dict[str, float], float]]) -> float:
        each = [
            (min(has.get(n, 0) // amount for n, amount in self.resources.items()), count)
            for has, count in machines
        ]
        return sum(workers * count for workers, count in each if workers)

    def shortfall(self) -> UserError | None:
        room = max(self._room(_machines()), self._room(_possible_machines()))
        if room >= self.least:
            return None
        needs = " and ".join(f"{amount} {name}" for name, amount in self.resources.items())
        totals = ray.cluster_resources()
        remedy = (
            "Lower cluster.workers, set cluster.gpus=0"
            if "GPU" in self.resources
            else "Lower cluster.workers"
        )
        return UserError(
            f"{self.least} worker(s) with {needs} each are wanted, but the cluster has room for {room:g}: "
            f"it has {totals.get('CPU', 0):g} CPUs and {totals.get('GPU', 0):g} GPUs. "
            f"{remedy} or add machines."
        )
