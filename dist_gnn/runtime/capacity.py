"""What a job asks of a cluster, and what the cluster has."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

import ray
from ray.autoscaler.v2.sdk import get_cluster_status

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import UserError

log = logging.getLogger("dist_gnn")

# A driver cannot ask the autoscaler which machines it may start. So this environment variable tells the
# driver whether workers get GPUs.
GPUS_VARIABLE = "DIST_GNN_GPUS"

Resources = dict[str, float]


def _total_of(machines: Sequence[Resources], name: str) -> float:
    return sum(machine.get(name, 0) for machine in machines)


def cpus_and_gpus(machines: Sequence[Resources]) -> str:
    return f"{_total_of(machines, 'CPU'):g} CPUs and {_total_of(machines, 'GPU'):g} GPUs"


@dataclass(frozen=True)
class Capacity:
    """The cluster at this moment."""

    total: list[Resources]  # the resources of each live machine
    free: list[Resources]
    has_autoscaler: bool
    starting: int  # the number of machines that the autoscaler is starting
    failures: list[str]  # why the autoscaler could not start a machine
    has_waiting_actors: bool = False  # whether any job's actors or tasks are waiting for resources

    @classmethod
    def now(cls) -> "Capacity":
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        live = status.active_nodes + status.idle_nodes
        return cls(
            total=[node.total_resources() for node in live],
            free=[node.available_resources() for node in live],
            # Ray's launcher and KubeRay give each machine an instance id. `ray start` alone does not.
            has_autoscaler=any(node.instance_id for node in live),
            starting=len(status.pending_nodes) + sum(launch.count for launch in status.pending_launches),
            failures=[f"{launch.ray_node_type_name}: {launch.details}" for launch in status.failed_launches],
            has_waiting_actors=bool(status.resource_demands.ray_task_actor_demand),
        )


def _gpus_per_worker(cluster: ClusterConfig) -> int | str:
    """`cluster.gpus`, or the value of `GPUS_VARIABLE` if that setting is "auto" and the variable is set."""
    declared = os.environ.get(GPUS_VARIABLE, "")
    if cluster.gpus != "auto" or not declared:
        return cluster.gpus
    if declared not in ("0", "1"):
        raise UserError(f"{GPUS_VARIABLE} is {declared!r}. Set it to 1 for a GPU per worker, or to 0.")
    return int(declared)


@dataclass(frozen=True)
class ResourceRequest:
    """The least and the most workers that a job takes, and what each worker needs."""

    least: int
    most: int
    resources: dict[str, int]  # what each worker needs

    @classmethod
    def for_cluster(cls, cluster: ClusterConfig) -> "ResourceRequest":
        """The request for these settings. With "auto", workers get GPUs if the cluster has enough."""
        least, most = cluster.worker_range
        cpus = {"CPU": 1 if cluster.cpus == "auto" else cluster.cpus}
        with_gpus = cls(least, most, cpus | {"GPU": 1})
        gpus = _gpus_per_worker(cluster)
        if gpus != "auto":
            return with_gpus if gpus else cls(least, most, cpus)
        machines = Capacity.now().total
        if with_gpus.room_on(machines) >= least:
            return with_gpus
        if live := _total_of(machines, "GPU"):
            log.warning(
                "%g GPU(s) are too few for %d workers, so CPUs are used. Ask for fewer workers.", live, least
            )
        return cls(least, most, cpus)

    @property
    def uses_gpus(self) -> bool:
        return "GPU" in self.resources

    def room_on(self, machines: Sequence[Resources]) -> int:
        """How many of the requested workers fit on these machines."""
        return sum(
            int(min(machine.get(name, 0) // amount for name, amount in self.resources.items()))
            for machine in machines
        )

    def __str__(self) -> str:
        needs = " and ".join(f"{amount} {name}" for name, amount in self.resources.items())
        return f"{self.least} worker(s) with {needs} each"


def workers_to_cover_cluster() -> int:
    """The number of workers that covers the cluster.

    That is one for each live GPU, or else one for each machine with a CPU. An empty cluster gets two.
    """
    machines = Capacity.now().total
    on_gpus = ResourceRequest(1, 1, {"CPU": 1, "GPU": 1}).room_on(machines)
    with_cpus = sum(machine.get("CPU", 0) >= 1 for machine in machines)
    return on_gpus or with_cpus or 2


def hide_others_gpus() -> None:
    """Hide the machine's GPUs from an actor that asked for none. Call this before torch uses CUDA."""
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def has_gpu() -> bool:
    """Whether Ray gave this process a GPU. Raises if torch cannot see it, rather than run on the CPU."""
    import torch  # the supervisor imports this module, and needs no torch

    hide_others_gpus()
    if not ray.get_gpu_ids():
        return False
    if not torch.cuda.is_available():
        cause = (
            f"Check its NVIDIA driver against CUDA {torch.version.cuda}, and that the container is given GPUs"
            if torch.version.cuda
            else "That is a CPU build: install a CUDA build"
        )
        raise UserError(
            f"Ray gave a GPU to a worker on {ray.util.get_node_ip_address()}, but torch {torch.__version__} "
            f"finds none there. {cause}. To use CPUs, set cluster.gpus=0 or DIST_GNN_GPUS=0."
        )
    return True
