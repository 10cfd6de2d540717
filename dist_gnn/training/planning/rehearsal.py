"""Trying a user's loss, metric and optimiser on made-up values, before any worker starts."""

import logging

import torch

from dist_gnn.config import TrainConfig
from dist_gnn.errors import UserError
from dist_gnn.loader.worker import Group
from dist_gnn.tasks.metrics.users_metric import is_users_metric
from dist_gnn.tasks.task import Task
from dist_gnn.training.learner import weight_decay
from dist_gnn.training.optimizer import build_optimizer, optimizer_tensors

log = logging.getLogger("dist_gnn")

_EXAMPLES = 200  # besides one for each class
_LOWER_IS_BETTER = ("_error", "_loss", "_deviance")  # how scikit-learn's names of such metrics end


def _try_optimizer(settings: TrainConfig, decay: float) -> None:
    parameter = torch.nn.Parameter(torch.ones(2, 2))
    parameter.grad = torch.ones(2, 2)
    optimizer = build_optimizer(settings, [parameter], decay)
    try:
        optimizer.step()
    except Exception as error:
        raise UserError(
            f"The optimiser was called as {type(optimizer).__name__}.step(), with dense gradients and no "
            f"closure. It raised {type(error).__name__}: {error}. Choose another train.optimizer."
        ) from error
    optimizer_tensors(optimizer, steps=1)


def rehearse(task: Task) -> None:
    """Raise the errors that the run's loss, metric or optimiser would raise on a worker."""
    settings, objective = task.config.train, task.objective
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        if settings.optimizer or settings.optimizer_args:
            _try_optimizer(settings, weight_decay(task))
        if settings.loss:
            outputs, targets = objective.made_up(_EXAMPLES + objective.width)
            objective.training_losses(outputs.requires_grad_(), targets)
        if is_users_metric(task.metric):
            objective.scores(
                *objective.made_up(_EXAMPLES + objective.width), Group(), task.metric, brief=True
            )
    if task.metric.startswith("sklearn.") and task.metric.endswith(_LOWER_IS_BETTER):
        log.warning(
            "Training keeps the epoch with the highest %s, which is the worst. "
            "Name a function that returns its negative, or a built-in metric.",
            task.metric,
        )
