"""A linear model on the features alone. Every worker fits the same one, to the same sample."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.kernels.narrow import widened
from dist_gnn.kernels.records import TypedRows
from dist_gnn.kernels.segments import owners
from dist_gnn.loader.clock import moment
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.sources import FEATURES
from dist_gnn.prediction.inference import Inference
from dist_gnn.reports.baselines.sampling import fitting_samples
from dist_gnn.tasks.pair_training import PairTraining
from dist_gnn.tasks.pairs import pair_logits
from dist_gnn.tasks.task import Task

_PENALTIES = (1.0, 0.1, 0.01)  # L2 penalties, which suit rows of about unit length
_ITERATIONS = 30
_LINK_WIDTH = 16
_MOST_NEGATIVES = 20


def _unit_scale(rows: Tensor) -> float:
    """The factor that gives these rows a mean squared length of 1."""
    length = float(rows.square().sum() / max(1, len(rows))) ** 0.5
    return 1 / length if length else 1.0


class LinearModel(nn.Module):
    """Outputs the mean of a linear map of an example's nodes' features, plus a map of any edge features.

    For a link, the logit is instead the dot product of its two ends' mapped features.
    """

    def __init__(self, task: Task, graph: Graph, train: Examples) -> None:
        super().__init__()
        self._graph = graph  # without extra inputs
        self._objective = task.objective
        self._is_link = isinstance(task, PairTraining)
        tables = self._read(train.nodes, train.node_times).tables
        self._scales = [_unit_scale(rows) for rows in tables]
        width = _LINK_WIDTH if self._is_link else task.objective.width
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self._maps = [nn.Linear(rows.shape[1], width) for rows in tables]
        self.maps = nn.ModuleList(self._maps)
        self.edge_map = nn.Parameter(torch.zeros(train.features.shape[1], width))

    def _read(self, nodes: Tensor, times: Tensor | None = None) -> TypedRows:
        """The nodes' features. Without times, a node that comes twice is read once."""
        if times is None:
            nodes, index = nodes.unique(return_inverse=True)
        else:
            index = torch.arange(len(nodes))
        rows = widened(self._graph.as_of(times).inputs(FEATURES, nodes))
        if isinstance(rows, TypedRows):
            return TypedRows(rows.tables, rows.types[index], rows.index[index])
        return TypedRows([rows], torch.zeros_like(index), index)

    def _mapped(self, rows: TypedRows) -> Tensor:
        return rows.mapped(
            [
                partial(functional.linear, weight=scale * layer.weight, bias=layer.bias)
                for layer, scale in zip(self._maps, self._scales, strict=True)
            ]
        )

    def _outputs(self, rows: TypedRows, examples: Examples) -> Tensor:
        z = self._mapped(rows)
        if self._is_link:
            return pair_logits(z, len(examples))
        sums = z.new_zeros(len(examples), z.shape[1]).index_add(0, owners(examples.indptr, len(z)), z)
        return sums / examples.sizes[:, None] + examples.features @ self.edge_map

    @torch.no_grad()
    def vectors(self, nodes: Tensor, times: Tensor | None) -> Tensor:
        return self._mapped(self._read(nodes, times))

    @torch.no_grad()
    def outputs(self, examples: Examples) -> Tensor:
        return self._outputs(self._read(examples.nodes, examples.node_times), examples)

    def _loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """The built-in loss, even with `train.loss`, which only training may call."""
        return self._objective.weighted_sum(self._objective.losses(outputs, examples.targets), examples)

    @torch.enable_grad()
    def fit(self, train: Examples, val: Examples) -> None:
        """Fit by L-BFGS with ever weaker penalties, and keep the fit with the lowest validation loss."""
        rows = self._read(train.nodes, train.node_times)
        weights = [weight for name, weight in self.named_parameters() if "bias" not in name]
        fits = []
        for penalty in _PENALTIES:
            optimizer = torch.optim.LBFGS(
                self.parameters(), max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
            )

            def closure(penalty: float = penalty) -> Tensor:
                self.zero_grad()
                loss = self._loss(self._outputs(rows, train), train)
                loss = (loss + penalty / 2 * sum(weight.square().sum() for weight in weights)) / len(train)
                loss.backward()
                return loss

            optimizer.step(closure)
            loss = float(self._loss(self.outputs(val), val)) if len(val) else 0.0
            fits.append((loss, {name: value.clone() for name, value in self.state_dict().items()}))
        self.load_state_dict(min(fits, key=lambda fit: fit[0])[1])


def fitted_linear_model(inference: Inference, train: Examples) -> LinearModel:
    """A `LinearModel`, fitted to a sample of all workers' `train`. Every worker calls this."""
    task, spec = inference.network.task, inference.hosted.shard_spec
    train, val = fitting_samples(inference, train, max(encoder.width for encoder in spec.encoders))
    if isinstance(task, PairTraining):
        with_negatives = task.with_negatives(
            spec.stored, 0, min(_MOST_NEGATIVES, task.config.train.negatives)
        )
        train, val = with_negatives(train), with_negatives(val)
    graph = replace(inference.graph, extras=())
    model = LinearModel(
        task, graph.as_of(moment(task.default_time(spec.stored)) if graph.clock else None), train
    )
    model.fit(train, val)
    return model
