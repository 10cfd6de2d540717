"""The HTTP interface on Ray Serve. Each replica maps the whole graph from its machine's scratch folder."""

import logging
import os
import signal
import time
from typing import Any

from ray import serve

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import UserError
from dist_gnn.prediction.app import TOKEN_VARIABLE
from dist_gnn.runtime.capacity import ResourceRequest, has_gpu
from dist_gnn.runtime.session import ray_session
from dist_gnn.runtime.waiting import PlacementWatch

log = logging.getLogger("dist_gnn")

_NAME = "dist-gnn"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


@serve.deployment(
    max_ongoing_requests=16, max_queued_requests=64, health_check_period_s=2, logging_config=_QUIET
)
@serve.ingress()
class Replica:
    def __init__(
        self, run: str, graph: str | None, fanouts: list[int] | None, token: str | None, follow: bool
    ) -> None:
        from dist_gnn.prediction.app import build_app
        from dist_gnn.prediction.live import Live, spare_libraries_from_collection

        has_gpu()  # raises if torch cannot see the replica's GPU
        spare_libraries_from_collection()
        self._app = build_app(Live(run, graph, fanouts), token, follow)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def application(arguments: dict[str, Any]) -> Any:
    """The application for a Serve config. Takes `run`, `graph`, `fanouts` and `follow`."""
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        raise UserError(
            f"Others can reach this service, so it needs a token. Set {TOKEN_VARIABLE} on the cluster."
        )
    served = arguments["run"], arguments.get("graph"), arguments.get("fanouts")
    return Replica.bind(*served, token, arguments.get("follow", False))  # type: ignore[attr-defined]


def _deploy(watch: PlacementWatch, arguments: tuple[Any, ...]) -> None:
    """Returns once every replica answers."""
    resources = watch.request.resources
    deployment = Replica.options(  # type: ignore[attr-defined]
        num_replicas=watch.request.least,
        ray_actor_options={"num_gpus": resources.get("GPU", 0)},
        placement_group_bundles=[resources],
    )
    serve.run_many([serve.RunTarget(deployment.bind(*arguments), _NAME)], wait_for_applications_running=False)
    while (app := serve.status().applications[_NAME]).status != "RUNNING":
        if app.status == "DEPLOY_FAILED":
            causes = "".join(each.message for each in app.deployments.values()) or app.message
            _, is_mistake, mistake = causes.rpartition("UserError: ")
            raise UserError(mistake.strip()) if is_mistake else RuntimeError(causes)
        watch.check()
        time.sleep(0.2)


def serve_replicas(count: int, wait: float | None, host: str, port: int, *arguments: Any) -> None:
    """Serve on `count` replicas until interrupted."""
    with ray_session(count):
        watch = PlacementWatch(ResourceRequest.for_cluster(ClusterConfig(workers=count)), wait)
        if serve.status().proxies:  # we could neither choose its address nor shut it down
            raise UserError(
                "Ray Serve already runs on this cluster. "
                "Add dist_gnn.runtime.serve:application to its config."
            )
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            serve.start(
                proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=_QUIET
            )
            _deploy(watch, arguments)
            log.info("Serving on http://%s:%d with %d replica(s); /docs describes it.", host, port, count)
            while True:
                time.sleep(3600)
        finally:
            serve.shutdown()
            signal.signal(signal.SIGTERM, handler)
