"""The trainer as a client of the loader: it asks the task for each epoch's examples and view."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dist_gnn.loader.batches import Loader, Step
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.sampler import MiniBatch, Sampling
from dist_gnn.loader.schedule import Schedule
from dist_gnn.tasks.task import Task


@dataclass(frozen=True)
class Feed:
    """A worker's supply of mini-batches. Every worker must make the same calls, in the same order."""

    task: Task
    hosted: HostedShard
    train: Mapping[range, Examples]  # the training examples of each range of nodes that this machine owns
    training: Sampling
    scoring: Sampling

    def epoch(
        self, epoch: int, first_step: int = 0, stop: int | None = None
    ) -> tuple[Schedule, Iterator[Step]]:
        """An epoch's schedule, and its steps from `first_step` up to `stop`."""
        task, stored = self.task, self.hosted.shard_spec.stored
        examples = {}
        for nodes, train in self.train.items():
            examples[nodes], view = task.epoch(stored, train, epoch)
        loader = Loader(
            self.hosted,
            view,
            self.training,
            task.config.train.batch_size,
            task.config.seed,
            complete=task.completer(stored, epoch),
            period_starts=task.periods(stored),
        )
        return loader.shuffled(examples, epoch, first_step, stop)

    def validation(self, examples: Examples) -> Iterator[tuple[MiniBatch, Examples]]:
        """The validation batches, which are sampled with the same seed in every epoch."""
        task, stored = self.task, self.hosted.shard_spec.stored
        loader = Loader(
            self.hosted,
            task.scoring_view,
            self.scoring,
            task.config.train.batch_size,
            task.config.seed,
            complete=lambda some, step: task.with_history(stored, some),
        )
        return ((step.batch, step.examples) for step in loader.in_order(examples))
