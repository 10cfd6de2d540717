"""How often `evaluate`'s intervals cover the true score, in simulation, and what they cost."""

import time

import numpy as np
import torch

from dist_gnn.config import build_config
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.worker import Group
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels

POPULATION = 2_000_000  # examples, whose score counts as the true one
SHARED = 0.7  # the share of each quantity's variance that an entity's examples have in common
METRICS = ("accuracy", "roc_auc", "average_precision", "r2", "difference")
# The number of examples, and the mean number for each entity.
SETS = ((182, 1), (182, 7), (1000, 1), (1000, 7))
TRIALS = 150


class Simulation:
    """A label that is a signal plus noise, and two models that see the signal with errors of their own.

    A class is 1 in three examples of ten. `difference` is the first model's accuracy minus the second's.
    """

    def __init__(self, metric, seed=0):
        self._is_regression, self._is_difference = metric == "r2", metric == "difference"
        task = "node_regression" if self._is_regression else "node_classification"
        name = "accuracy" if self._is_difference else metric
        config = build_config({"graph": "graph", "output": "run", "task": task, "train.metric": name})
        self._task = task_type(task)(config, Labels(classes=[] if self._is_regression else [0, 1]))
        self._random = np.random.default_rng(seed)

    def drawn(self, count, repeats):
        """The examples, a hash of each one's entity, and each model's outputs."""
        random, entities = self._random, count // repeats
        owners = random.integers(entities, size=count) if repeats > 1 else np.arange(count)
        common, own = random.normal(size=(4, entities))[:, owners], random.normal(size=(4, count))
        signal, noise, *errors = torch.from_numpy(SHARED**0.5 * common + (1 - SHARED) ** 0.5 * own).float()
        labels = signal + 0.6 * noise
        outputs = [(signal + size * error)[:, None] for size, error in zip((0.3, 0.6), errors, strict=True)]
        if not self._is_regression:
            labels = (labels > 0.6).long()
            outputs = [torch.cat([torch.full_like(values, 0.6), values], 1) for values in outputs]
        nodes = torch.from_numpy(owners).int()
        examples = Examples(nodes, torch.ones_like(nodes), labels, torch.empty(count, 0))
        hashes = torch.from_numpy(random.integers(2**63, size=entities)[owners])
        return examples, hashes, outputs[: 1 + self._is_difference]

    def _score(self, outputs, examples):
        return self._task.scores(outputs, examples, Group(), brief=True)[self._task.metric]

    def true_score(self, population=POPULATION):
        examples, _, models = self.drawn(population, 1)
        first, *second = (self._score(outputs, examples) for outputs in models)
        return first - sum(second)

    def interval(self, examples, entities, models):
        first, *second = (
            self._task.estimate(self._score(outputs, examples), outputs, examples, entities, Group())
            for outputs in models
        )
        return (first - second[0] if second else first).interval

    def coverage(self, true, count, repeats, trials, together=True):
        """The share of the trials whose interval holds `true`. Unless `together`, entities are ignored."""
        covered = 0
        for _ in range(trials):
            examples, entities, models = self.drawn(count, repeats)
            ends = self.interval(examples, entities if together else torch.arange(count), models)
            covered += ends is not None and ends[0] <= true <= ends[1]
        return covered / trials


def main():
    torch.set_num_threads(1)
    sets = [f"{count:,} examples of {count // repeats:,} entities" for count, repeats in SETS]
    print("| score |", " | ".join(sets), "| mean | seconds for 182 | seconds for 2M |")
    print("| --- " * (len(sets) + 4) + "|")
    for seed, metric in enumerate(METRICS):
        simulation = Simulation(metric, seed)
        true = simulation.true_score()
        shares = [simulation.coverage(true, *size, TRIALS) for size in SETS]
        cells = [f"{100 * share:.1f}" for share in (*shares, np.mean(shares))]
        for count in (182, 2_000_000):
            drawn, started = simulation.drawn(count, 1), time.process_time()
            simulation.interval(*drawn)
            cells.append(f"{time.process_time() - started:.2f}")
        print(f"| {metric} |", " | ".join(cells), "|", flush=True)
    print(f"\n{TRIALS} trials a cell, in {time.process_time():.0f} seconds of CPU.")


if __name__ == "__main__":
    main()
