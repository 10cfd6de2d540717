"""Comparing the ROC AUC of two link models that are equal up to rounding.

A random destination is often a true one, so a true pair meets its own logit among the false ones. Such a tie
counts half. But a matrix product may round a row differently at another place in its batch, and the tie then
counts 0 or 1.
"""

import torch

from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.worker import Worker
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.scoring import scored_network
from dist_gnn.tables.schema.definition import SPLITS

ROUNDING = 1e-6


def scored_logits(run, split):
    """A row for each edge of the split: its logit, and those of its random pairs."""
    job = Predictor.open(run).for_scoring()
    stored = job.shard_spec.stored
    with job.hosted(Worker(Scratch(), torch.device("cpu"))) as inference:
        examples = inference.network.task.scored_examples(
            stored, range(stored.manifest.size), [SPLITS.index(split)]
        )
        with scored_network(inference, examples) as model:
            return model.outputs(examples)


def assert_same_ranking(one, other, scores, split):
    """Both runs give the same logits, and each of the `scores` is their ROC AUC, however ties are broken."""
    ours, theirs = (scored_logits(run, split) for run in (one, other))
    for columns in (slice(0, 1), slice(1, None)):
        found, expected = (each[:, columns].flatten().sort().values for each in (ours, theirs))
        torch.testing.assert_close(found, expected, atol=ROUNDING, rtol=0)
    gaps = (ours[:, :1] - ours[:, 1:].reshape(1, -1)).double()
    lowest, highest = (float((gaps > margin).double().mean()) for margin in (ROUNDING, -ROUNDING))
    assert all(lowest <= score <= highest for score in scores), (lowest, scores, highest)
