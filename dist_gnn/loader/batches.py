"""The loader: from examples on a hosted graph to mini-batches, sampled ahead on other threads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.prefetch import prefetched
from dist_gnn.loader.sampler import MiniBatch, Sampler, Sampling, derive_seed
from dist_gnn.loader.schedule import Periods, Schedule

Converted = TypeVar("Converted")


@dataclass(frozen=True)
class Step:
    """One worker's part of a step."""

    batch: MiniBatch
    examples: Any  # `Examples`, or whatever `Loader.complete` made of them
    total: int  # the number of the step's examples, over all workers
    seed: int  # for the step's other random choices, such as dropout
    converted: Any = None  # the step in the format that `Loader.converted` was asked for


@dataclass(frozen=True)
class Loader:
    """Samples one worker's mini-batches. All workers must make the same calls, in the same order."""

    hosted: HostedShard
    view: View  # what the batches may see
    sampling: Sampling
    batch_size: int  # over all workers
    seed: int = 0
    complete: Callable[[Examples, int], Any] = lambda examples, step: examples
    """Adds to one step's examples what is too large to hold for a whole epoch, such as negatives."""
    period_starts: np.ndarray = field(default_factory=lambda: np.empty(0))
    """If given, the examples of a step come from one of the periods that start at these times."""

    def shuffled(
        self, examples: Mapping[range, Examples], epoch: int, first_step: int = 0, stop: int | None = None
    ) -> tuple[Schedule, Iterator[Step]]:
        """An epoch's schedule and steps. Which examples share a step does not depend on the workers.

        `examples` maps each range of nodes that this machine owns to that range's examples.
        """
        worker = self.hosted.worker
        schedule = Schedule.agree(examples, worker, self.batch_size, self.seed)
        if len(self.period_starts):
            schedule = replace(schedule, periods=Periods.agree(examples, self.period_starts, worker.group))
        rows_by_step = schedule.epoch(epoch)
        joined = Examples.join(list(examples.values()))

        def sample_step(sampler: Sampler, step: int) -> Step:
            seed = derive_seed(self.seed, epoch, step, worker.position)
            return self._sampled(sampler, joined[rows_by_step[step]], step, schedule.size(step), seed)

        return schedule, self._prefetched(sample_step, range(schedule.steps)[first_step:stop])

    def in_order(self, examples: Examples) -> Iterator[Step]:
        """Steps over this worker's own examples, unshuffled.

        There is one step even if there are no examples. Every call draws the same neighbours.
        """
        worker = self.hosted.worker
        size = max(1, self.batch_size // worker.group.size)

        def sample_step(sampler: Sampler, start: int) -> Step:
            step_examples = examples[start : start + size]
            seed = derive_seed(self.seed, start, worker.position)
            return self._sampled(sampler, step_examples, start // size, len(step_examples), seed)

        return self._prefetched(sample_step, range(0, max(1, len(examples)), size))

    def converted(
        self,
        examples: Callable[[int], Examples],
        steps: range,
        seed_parts: Sequence[int],
        convert: Callable[[Step], Converted],
    ) -> Iterator[Converted]:
        """These steps, each of `examples(step)`, in the caller's own format. No other worker takes part.

        They are sampled and converted on all cores, because the caller's step may take no time at all.
        """

        def sample_step(sampler: Sampler, step: int) -> Step:
            step_examples = examples(step)
            seed = derive_seed(self.seed, step, *seed_parts)
            sampled = self._sampled(sampler, step_examples, step, len(step_examples), seed)
            # Without a placement, the batch was built on the host.
            sampled = replace(sampled, batch=sampled.batch.to(self.hosted.worker.device))
            return replace(sampled, converted=convert(sampled))

        return (step.converted for step in self._prefetched(sample_step, steps, on_all_cores=True))

    def _sampled(self, sampler: Sampler, examples: Examples, step: int, total: int, seed: int) -> Step:
        completed = self.complete(examples, step)
        batch = sampler.sample(completed.nodes, seed, times=completed.node_times)
        return Step(batch, completed.to(self.hosted.worker.device), total, seed)

    def _prefetched(
        self, sample_step: Callable[[Sampler, int], Step], numbers: range, on_all_cores: bool = False
    ) -> Iterator[Step]:
        worker = self.hosted.worker
        sampler = self.sampling.sampler(self.hosted.graph(self.view))
        return prefetched(
            lambda number: sample_step(sampler, number),
            numbers,
            worker.device,
            is_remote=worker.machines > 1,
            size=lambda step: step.batch.size,
            samples_on_gpu=sampler.graph.edges.device.type == "cuda",
            on_all_cores=on_all_cores,
        )
