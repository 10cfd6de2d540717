"""Boosted trees on a node's own features, and on its windows or else the mean of its neighbours' features."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.narrow import widened
from dist_gnn.kernels.records import TypedRows
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.fitting import Fitter
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import InputReader, TrainingData
from dist_gnn.loader.inputs.windows.input import WindowReader, Windows
from dist_gnn.loader.sources import FEATURES
from dist_gnn.pool import Threads
from dist_gnn.prediction.inference import Inference
from dist_gnn.reports.baselines.sampling import fitting_samples
from dist_gnn.training.planning.specs import last_training_time

_WIDEST = 128  # wider features are cut down to their principal components
_LEAVES = 31
_FEW_LEAVES = 6  # larger trees learn the entities by heart, where few of them recur at many times
_FANOUT = 32
_CHUNK_NODES = 1024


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


def _ordinary_places(encoder: Encoder) -> list[int]:
    """The inputs that come from neither lists nor texts. The narrowest columns come first."""
    spans = [span for column, span in encoder.places() if column.feature.kind not in ("list", "text")]
    return [place for span in sorted(spans, key=len) for place in span][: 2 * _WIDEST]


class Trees:
    """The baseline of boosted trees. Every worker fits the same trees, to the same sample."""

    def __init__(self, inference: Inference, train: Examples, val: Examples) -> None:
        from sklearn.decomposition import PCA
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        self._graph = replace(inference.graph, extras=())
        self._type = inference.hosted.shard_spec.stored.target.node_type
        self._objective = inference.network.task.objective
        self._windows = _windows(inference)
        features, windows = self._columns(train)
        self._pca = None
        if features.shape[1] > _WIDEST:
            self._pca = PCA(min(_WIDEST, len(train)), random_state=0).fit(features[:5000])
        encoder = inference.hosted.shard_spec.encoders[self._type]
        self._ordinary = _ordinary_places(encoder)
        own_width = len(self._ordinary) if self._pca else encoder.width
        is_regression = train.targets.is_floating_point()
        if not is_regression:  # scikit-learn refuses a class that it was not trained on
            val = val[torch.isin(val.targets, train.targets)]
        rows, val_rows = (
            self._joined(features, windows),
            self._joined(*self._columns(val)) if len(val) else None,
        )
        if self._objective.width <= 2:
            learning_rate, rounds = 0.05, 1000 if len(val) else 300
        else:  # each round grows a tree for every class
            learning_rate, rounds = 0.1, 1000 // self._objective.width + 30
        estimator = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier

        def fitted(columns: slice, leaves: int) -> tuple[Any, slice]:
            held_out = (
                {} if val_rows is None else {"X_val": val_rows[:, columns], "y_val": val.targets.numpy()}
            )
            model = estimator(
                learning_rate=learning_rate,
                max_iter=rounds,
                max_leaf_nodes=leaves,
                l2_regularization=1,
                max_features=0.3,
                early_stopping=bool(held_out),
                random_state=0,
            )
            return model.fit(rows[:, columns], train.targets.numpy(), **held_out), columns

        fits = [fitted(slice(None), _LEAVES)]
        if len(val) and self._objective.width <= 2:
            fits.append(fitted(slice(None), _FEW_LEAVES))
            if own_width:  # the neighbours may only add noise
                fits.append(fitted(slice(own_width), _LEAVES))
            fits.sort(key=lambda fit: -fit[0].validation_score_[-1])
        self._model, self._read = fits[0]

    def _rows(self, graph: Graph, nodes: Tensor) -> TypedRows:
        rows = widened(graph.inputs(FEATURES, nodes))
        if isinstance(rows, TypedRows):
            return rows
        return TypedRows([rows], torch.zeros_like(nodes), torch.arange(len(nodes)))

    def _neighbour_means(self, examples: Examples) -> list[Tensor]:
        """For each node type: the mean features of each example's neighbours of that type."""
        draw = Draw(_FANOUT, repeatable=True)
        neighbours = self._graph.as_of(examples.times).neighbours(examples.nodes, draw)
        example_rows = owners(offsets(neighbours.counts), len(neighbours.sources))
        times = None if examples.times is None else examples.times[example_rows]
        rows = self._rows(self._graph.as_of(times), neighbours.sources)
        means = []
        for node_type, table in enumerate(rows.tables):
            has_type = rows.types == node_type
            sums = table.new_zeros(len(examples), table.shape[1])
            sums.index_add_(0, example_rows[has_type], table[rows.index[has_type]])
            counts = torch.bincount(example_rows[has_type], minlength=len(examples))
            means.append(sums / counts.clamp(min=1)[:, None])
        return means

    def _window_inputs(self, examples: Examples) -> list[Tensor]:
        """The examples' window sums, for each relation that has windows."""
        if not self._windows or examples.times is None:
            return []
        return self._windows.columns(self._graph.as_of(examples.times), self._type, examples.nodes)

    def _columns(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """The examples' features and their windows. Without windows, neighbours' means join the features."""
        features, windows = [], []
        for part in examples.slices(_CHUNK_NODES):
            chunk = examples[part]
            rows = self._rows(self._graph.as_of(chunk.times), chunk.nodes)
            window_inputs = self._window_inputs(chunk)
            means = [] if window_inputs else self._neighbour_means(chunk)
            features.append(torch.cat([rows.tables[self._type][rows.index], *means], 1))
            windows.append(torch.cat([torch.empty(len(chunk), 0), *window_inputs], 1))
        return torch.cat(features).numpy(), torch.cat(windows).numpy()

    def _joined(self, features: np.ndarray, windows: np.ndarray) -> np.ndarray:
        if self._pca:  # components would blur the thresholds of ordinary columns, so those are kept too
            features = np.hstack([features[:, self._ordinary], self._pca.transform(features)])
        return np.hstack([features, windows])

    def outputs(self, examples: Examples) -> Tensor:
        outputs = torch.zeros(len(examples), self._objective.width)
        if not len(examples):
            return outputs
        rows = self._joined(*self._columns(examples))[:, self._read]
        if examples.targets.is_floating_point():
            return torch.from_numpy(self._model.predict(rows)).float()[:, None]
        outputs[:, self._model.classes_] = torch.from_numpy(self._model.predict_proba(rows)).float()
        return self._objective.from_votes(outputs)


def fitted_trees(inference: Inference, train: Examples) -> Trees | None:
    """`Trees` on a sample of all workers' `train`. None for lists of classes, or if all labels are equal."""
    width = 2 * sum(encoder.width for encoder in inference.hosted.shard_spec.encoders)
    train, val = fitting_samples(inference, train, width)
    if inference.network.task.objective.labels.several or len(train.targets.unique()) < 2:
        return None
    return Trees(inference, train, val)
