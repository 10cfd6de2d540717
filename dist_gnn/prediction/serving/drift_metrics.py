"""The drift of recent requests, for `/metrics`. The work is done when Prometheus asks, not in a request."""

import threading

import torch
from prometheus_client import CollectorRegistry, Gauge

from dist_gnn.prediction.drift.measuring import never_failing
from dist_gnn.prediction.drift.watching import Recent
from dist_gnn.prediction.predictor import Predictor


class DriftMetrics:
    def __init__(self, registry: CollectorRegistry, replica: str) -> None:
        self._replica = replica
        self._lock = threading.Lock()
        self._model = ""
        labels = ["replica", "of", "column"]
        self._index = Gauge(
            "dist_gnn_drift", "The population stability index of recent requests.", labels, registry=registry
        )
        self._drifted = Gauge(
            "dist_gnn_drifted", "1 if the index is over 0.25 and beyond chance.", labels, registry=registry
        )
        self._examples = Gauge(
            "dist_gnn_drift_examples",
            "The recent examples that were compared.",
            ["replica"],
            registry=registry,
        )

    def refresh(self, predictor: Predictor) -> None:
        with self._lock, never_failing(), torch.inference_mode():
            if predictor.saved.name != self._model:
                self._model, self._recent = predictor.saved.name, Recent(predictor.saved.model_spec)
                for gauge in (self._index, self._drifted, self._examples):
                    gauge.clear()
            answers = predictor.unmeasured.taken()
            if not answers or not predictor.reference:
                return
            for answered in answers:
                graph = predictor.for_request(answered.request).graph
                self._recent.add(answered, graph, predictor.stored.manifest.size)
            drift = self._recent.drift(predictor.reference)
            found = {("columns", name): index for name, index in drift.columns.items()}
            others = {("degree", ""): drift.degree, ("scores", ""): drift.scores}
            found |= {name: index for name, index in others.items() if index is not None}
            drifted = {(of, name) for of, name, _ in drift.drifted}
            self._index.clear()
            self._drifted.clear()
            self._examples.labels(self._replica).set(drift.count)
            for name, index in found.items():
                self._index.labels(self._replica, *name).set(index)
                self._drifted.labels(self._replica, *name).set(name in drifted)
