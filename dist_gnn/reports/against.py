"""Compares two runs on the same examples, for `evaluate --against`."""

from dataclasses import replace
from typing import Any

from dist_gnn.errors import UserError
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.reports.verdict import BEATS, difference, outcomes_in_words, verdict
from dist_gnn.run.spec import ModelSpec
from dist_gnn.tasks.metrics.intervals import MODEL


def _refusal(run: Predictor, other: Predictor, reason: str) -> UserError:
    return UserError(
        f"{run.saved.run} cannot be compared with {other.saved.run}: {reason}. "
        "--against needs two runs that answer the same question, on the same examples."
    )


def _question(spec: ModelSpec) -> dict[str, object]:
    """What must agree in two runs that are compared."""
    task = spec.task()
    target = list(spec.encoders)[spec.target_type]
    if task.trains_on in ("edges", "links") or task.takes_lists:
        target = spec.relations[spec.target_relation].name
    return {
        "tasks": spec.config.task,
        "targets": target,
        "classes": spec.labels.classes,
        "kinds of label": "lists of classes" if spec.labels.several else "single labels",
        # A ranking without repeats is not judged by the destinations that a source already has.
        "settings of model.repeats": task.ranks_all_destinations and spec.labels.repeats,
    }


def comparable(run: Predictor, other: Predictor) -> Predictor:
    """`other`, to be scored by the run's metric. Refuses a run that answers another question."""
    spec = run.saved.model_spec
    other_spec = other.saved.model_spec
    if other_spec.config.task == spec.config.task and other_spec.labels.several == spec.labels.several:
        other_spec = other_spec.changed({"train.metric": spec.task().metric})
    theirs = _question(other_spec)
    for name, ours in _question(spec).items():
        if ours != theirs[name]:
            raise _refusal(run, other, f"their {name} differ ({ours!s:.80} and {theirs[name]!s:.80})")
    return replace(other, saved=replace(other.saved, model_spec=other_spec))


def beside_other(
    run: Predictor, scores: dict[str, Any], other: Predictor, other_scores: dict[str, Any]
) -> dict[str, Any]:
    """`scores` after the comparison with the other run. Both are results of the job `evaluate`."""
    counts = scores["count"], other_scores["count"]
    if counts[0] != counts[1] or scores["digest"].examples != other_scores["digest"].examples:
        raise _refusal(run, other, f"they have other examples to score ({counts[0]:,} and {counts[1]:,})")
    if not scores["digest"].has_labels_of(other_scores["digest"]):
        raise _refusal(run, other, "their examples have other labels")
    metric = scores["metric"]
    row = difference(metric, scores["estimates"][MODEL], other_scores["estimates"][MODEL])
    if row["difference"] is None:
        sentence, beats = f"The runs' {metric} is undefined, so there is nothing to compare.", None
    else:
        outcomes = outcomes_in_words({str(other.saved.run).partition("?")[0]: row})
        sentence, beats = verdict(metric, scores["score"], outcomes), row["outcome"] == BEATS
    comparison = {
        "verdict": f"{sentence} {scores.get('verdict', '')}".rstrip(),
        "against": row["score"],
        "beats_against": beats,
        "differences": {"against": row} | scores.get("differences", {}),
    }
    return comparison | scores | comparison
