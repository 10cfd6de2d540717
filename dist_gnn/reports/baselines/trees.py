"""Boosted trees on a node's own features, and on its windows or else the mean of its neighbours' features."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.narrow import widened
from dist_gnn.kernels.records import TypedRows
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.features.fitting import Fitter
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import InputReader, TrainingData
from dist_gnn.loader.inputs.windows.input import WindowReader, Windows
from dist_gnn.loader.sources import FEATURES
from dist_gnn.pool import Threads
from dist_gnn.prediction.inference import Inference
from dist_gnn.training.planning.specs import last_training_time

_WIDEST = 128  # wider features are cut down to their principal components
_FANOUT = 32
_PIECE = 1024


def _windows(inference: Inference) -> InputReader | None:
    """The model's windows, or else those that `model.windows: auto` would give it."""
    graph, spec, task = inference.graph, inference.hosted.shard_spec, inference.network.task
    reader = next((extra for extra in graph.extras if isinstance(extra, WindowReader)), None)
    if reader or not graph.clock or inference.additions:
        return reader
    view = replace(task.scoring_view, until=last_training_time(task, spec.stored))
    fitter = Fitter(spec.stored, view, lambda: Threads(1))
    config = ModelConfig(windows="auto")
    windows = Windows.fit(TrainingData(config, spec.stored, view, spec.encoders, fitter.relation_encoder))
    return windows.open_views(spec.stored, [task.scoring_view]) if windows else None


class Trees:
    """Every worker fits the same trees, to the same sample."""

    def __init__(self, inference: Inference, train: Examples, val: Examples) -> None:
        from sklearn.decomposition import PCA
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        self._graph = replace(inference.graph, extras=())
        self._type = inference.hosted.shard_spec.stored.target.node_type
        self._objective = inference.network.task.objective
        self._windows = _windows(inference)
        features, windows = self._columns(train)
        count = min(_WIDEST, len(train))
        self._narrowing = (
            PCA(count, random_state=0).fit(features[:5000]) if features.shape[1] > _WIDEST else None
        )
        is_regression = train.targets.is_floating_point()
        val = val if is_regression else val[torch.isin(val.targets, train.targets)]
        kind = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
        held_out = (
            {"X_val": self._joined(*self._columns(val)), "y_val": val.targets.numpy()} if len(val) else {}
        )
        rounds = (
            300 if self._objective.width <= 2 else 1000 // self._objective.width + 30
        )  # each has a tree a class
        self._model = kind(
            learning_rate=0.05 if self._objective.width <= 2 else 0.1,
            max_iter=rounds,
            l2_regularization=1,
            max_features=0.3,
            early_stopping=bool(held_out),
            random_state=0,
        )
        self._model.fit(self._joined(features, windows), train.targets.numpy(), **held_out)

    def _rows(self, graph: Graph, nodes: Tensor) -> TypedRows:
        rows = widened(graph.inputs(FEATURES, nodes))
        return (
            rows
            if isinstance(rows, TypedRows)
            else TypedRows([rows], torch.zeros_like(nodes), torch.arange(len(nodes)))
        )

    def _neighbour_means(self, examples: Examples) -> list[Tensor]:
        """For each type of neighbour."""
        found = self._graph.as_of(examples.times).neighbours(examples.nodes, Draw(_FANOUT, repeatable=True))
        owner = owners(offsets(found.counts), len(found.sources))
        rows = self._rows(
            self._graph.as_of(None if examples.times is None else examples.times[owner]), found.sources
        )
        means = []
        for of, table in enumerate(rows.tables):
            own = owner[rows.types == of]
            sums = table.new_zeros(len(examples), table.shape[1]).index_add_(
                0, own, table[rows.index[rows.types == of]]
            )
            means.append(sums / torch.bincount(own, minlength=len(examples)).clamp(min=1)[:, None])
        return means

    def _columns(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        features, windows = [], []
        for some in (examples[rows] for rows in examples.slices(_PIECE)):
            rows = self._rows(self._graph.as_of(some.times), some.nodes)
            own = [rows.tables[self._type][rows.index]]
            summed = [torch.empty(len(some), 0)]
            if self._windows and some.times is not None:
                summed += self._windows.columns(self._graph.as_of(some.times), self._type, some.nodes)
            features.append(torch.cat(own + (self._neighbour_means(some) if len(summed) == 1 else []), 1))
            windows.append(torch.cat(summed, 1))
        return torch.cat(features).numpy(), torch.cat(windows).numpy()

    def _joined(self, features: np.ndarray, windows: np.ndarray) -> np.ndarray:
        return np.hstack([self._narrowing.transform(features) if self._narrowing else features, windows])

    def outputs(self, examples: Examples) -> Tensor:
        outputs = torch.zeros(len(examples), self._objective.width)
        if not len(examples):
            return outputs
        rows = self._joined(*self._columns(examples))
        if examples.targets.is_floating_point():
            return torch.from_numpy(self._model.predict(rows)).float()[:, None]
        outputs[:, self._model.classes_] = torch.from_numpy(self._model.predict_proba(rows)).float()
        return self._objective.from_votes(outputs)
