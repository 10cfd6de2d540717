"""The HTTP interface on Ray Serve. Each replica memory-maps the whole graph, or one shard of it."""

import logging
import os
import signal
import time
from typing import Any

import ray
from ray import serve

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.prediction.serving.answer_log import LogSettings
from dist_gnn.prediction.serving.app import TOKEN_VARIABLE
from dist_gnn.runtime import ray_internals
from dist_gnn.runtime.capacity import Capacity, ResourceRequest, has_gpu
from dist_gnn.runtime.session import ray_session
from dist_gnn.runtime.waiting import PlacementWatch

log = logging.getLogger("dist_gnn")

_NAME = "dist-gnn"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


def _rank() -> int:
    return serve.get_replica_context().rank.rank


@serve.deployment(
    max_ongoing_requests=16, max_queued_requests=64, health_check_period_s=2, logging_config=_QUIET
)
@serve.ingress()
class Replica:
    def __init__(
        self,
        run: str,
        graph: str | None,
        fanouts: list[int] | None,
        token: str | None,
        follow: bool,
        log_to: LogSettings | None,
        shards: int,
    ) -> None:
        from dist_gnn.prediction.serving.app import build_app
        from dist_gnn.prediction.serving.live import Live, spare_libraries_from_collection

        has_gpu()  # raises if torch cannot see the replica's GPU
        spare_libraries_from_collection()
        self._role = None
        if shards > 1:
            from dist_gnn.loader.remote.service import ShardRole

            key_prefix = f"{serve.get_replica_context().app_name}/"
            self._role = ShardRole(
                _rank() % shards,
                shards,
                ray.util.get_node_ip_address(),
                lambda key, value: ray_internals.publish(key_prefix + key, value),
                lambda key: ray_internals.look_up(key_prefix + key),
            )
        self._app = build_app(Live(run, graph, fanouts, self._role), token, follow, log_to)

    def check_health(self) -> None:
        """Fail if this replica's rank no longer matches its shard.

        A replacement may start before the lost replica's rank is free, and get that rank only later. It
        then holds the wrong shard, so it fails this check, and Ray Serve starts it again.
        """
        if self._role and self._role.number != _rank() % self._role.count:
            raise RuntimeError("This replica's rank has changed, so it must start again with another shard.")

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def application(arguments: dict[str, Any]) -> Any:
    """The application for a Serve config.

    Takes `run`, `graph`, `fanouts`, `follow`, `shards`, `log` and `log_features`.
    """
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        raise UserError(
            f"Others can reach this service, so it needs a token. Set {TOKEN_VARIABLE} on the cluster."
        )
    served = arguments["run"], arguments.get("graph"), arguments.get("fanouts")
    shards = arguments.get("shards", 1)
    deployment = Replica.options(num_replicas=shards)  # type: ignore[attr-defined]
    folder = arguments.get("log")
    log_to = LogSettings(Location(folder), arguments.get("log_features", False)) if folder else None
    return deployment.bind(*served, token, arguments.get("follow", False), log_to, shards)


def _are_placed() -> bool:
    """Whether no replica is waiting for a machine."""
    return not Capacity.now().has_waiting_actors


def _deploy(watch: PlacementWatch, arguments: tuple[Any, ...], shards: int) -> None:
    """Start the replicas, and return once every replica answers."""
    request = watch.request
    gpus = {"num_gpus": request.resources.get("GPU", 0)}
    placement: dict[str, Any] = {"placement_group_bundles": [request.resources]}
    if shards > 1:
        capacity = Capacity.now()
        machines = shards
        if not capacity.has_autoscaler:
            machines = sum(request.room_on([machine]) > 0 for machine in capacity.total)
        placement = {"max_replicas_per_node": -(-shards // max(1, machines))}
        if machines < shards:
            log.warning("There are %d shards but only %d machine(s), so some share one.", shards, machines)
    deployment = Replica.options(num_replicas=request.least, ray_actor_options=gpus, **placement)  # type: ignore[attr-defined]
    serve.run_many(
        [serve.RunTarget(deployment.bind(*arguments, shards), _NAME)], wait_for_applications_running=False
    )
    while (app := serve.status().applications[_NAME]).status != "RUNNING":
        if app.status == "DEPLOY_FAILED":
            causes = "".join(status.message for status in app.deployments.values()) or app.message
            _, is_user_error, message = causes.rpartition("UserError: ")
            if is_user_error:
                raise UserError(message.strip())
            raise RuntimeError(causes)
        watch.check()
        time.sleep(0.2)


def serve_replicas(
    count: int, shards: int, wait: float | None, host: str, port: int, *arguments: Any
) -> None:
    """Serve on `count` replicas until interrupted."""
    with ray_session(count):
        watch = PlacementWatch(
            ResourceRequest.for_cluster(ClusterConfig(workers=count)),
            wait,
            _are_placed if shards > 1 else None,
        )
        # If Ray Serve already runs, we could neither choose its address nor shut it down.
        if serve.status().proxies:
            raise UserError(
                "Ray Serve already runs on this cluster. "
                "Add dist_gnn.runtime.serve:application to its config."
            )
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            serve.start(
                proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=_QUIET
            )
            _deploy(watch, arguments, shards)
            log.info("Serving on http://%s:%d with %d replica(s); /docs describes it.", host, port, count)
            while True:
                time.sleep(3600)
        finally:
            serve.shutdown()
            signal.signal(signal.SIGTERM, previous_handler)
