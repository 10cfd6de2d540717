"""What `/metrics` tells Prometheus. Each replica counts for itself, under its own label."""

import os
import socket

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from dist_gnn.prediction.serving.drift_metrics import DriftMetrics
from dist_gnn.prediction.serving.live import Live, versions_of

_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._replica = f"{socket.gethostname()}-{os.getpid()}"
        self._registry = registry = CollectorRegistry()
        labels = ["replica"]
        self._requests = Counter(
            "dist_gnn_requests", "Requests to /predict.", [*labels, "status"], registry=registry
        )
        self._errors = Counter(
            "dist_gnn_errors", "Requests that were not answered with 200.", labels, registry=registry
        )
        self._seconds = Histogram(
            "dist_gnn_request_seconds",
            "The latency of requests.",
            labels,
            registry=registry,
            buckets=_BUCKETS,
        )
        self._version = Gauge(
            "dist_gnn_graph_version", "The live version of the graph.", labels, registry=registry
        )
        self._model = Gauge("dist_gnn_model", "1 for the live model.", [*labels, "model"], registry=registry)
        self._is_stuck = Gauge(
            "dist_gnn_follow_failing", "1 while a successor is refused.", labels, registry=registry
        )
        self._logged = Counter(
            "dist_gnn_log_rows", "Rows written or dropped.", [*labels, "outcome"], registry=registry
        )
        self._drift = DriftMetrics(registry, self._replica)
        self._errors.labels(self._replica)

    def count_logged(self, outcome: str, rows: int) -> None:
        self._logged.labels(self._replica, outcome).inc(rows)

    def count(self, status: int, seconds: float) -> None:
        """Record one request to /predict or /explain."""
        self._requests.labels(self._replica, status).inc()
        self._errors.labels(self._replica).inc(status != 200)
        self._seconds.labels(self._replica).observe(seconds)

    def text(self) -> bytes:
        """The current metrics, in Prometheus's text format."""
        versions = versions_of(self._live.predictor)
        self._version.labels(self._replica).set(versions["graph_version"])
        self._model.clear()
        self._model.labels(self._replica, versions["model"]).set(1)
        self._is_stuck.labels(self._replica).set(self._live.problem is not None)
        self._drift.refresh(self._live.predictor)
        return generate_latest(self._registry)
