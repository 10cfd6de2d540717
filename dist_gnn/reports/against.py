"""Compares two runs on the same examples, for `evaluate --against`."""

import logging
from dataclasses import replace
from typing import Any

from dist_gnn.errors import UserError
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.reports.verdict import BEATS, difference, outcomes_in_words, verdict
from dist_gnn.run.spec import ModelSpec
from dist_gnn.tasks.metrics.intervals import MODEL

log = logging.getLogger("dist_gnn")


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


def _with_spec(predictor: Predictor, spec: ModelSpec, held_out_up_to: int | None) -> Predictor:
    spec = spec.model_copy(update={"held_out_up_to": held_out_up_to})
    shard_spec = spec.shard_spec(predictor.stored, predictor.view)
    return replace(predictor, saved=replace(predictor.saved, model_spec=spec), shard_spec=shard_spec)


def comparable(run: Predictor, other: Predictor) -> tuple[Predictor, Predictor]:
    """Both runs, to be scored by the first's metric on the nodes that both held out.

    Refuses runs that answer different questions.
    """
    spec, other_spec = run.saved.model_spec, other.saved.model_spec
    if other_spec.config.task == spec.config.task and other_spec.labels.several == spec.labels.several:
        other_spec = other_spec.changed({"train.metric": spec.task().metric})
    theirs = _question(other_spec)
    for name, ours in _question(spec).items():
        if ours != theirs[name]:
            raise _refusal(run, other, f"their {name} differ ({ours!s:.80} and {theirs[name]!s:.80})")
    limits = {spec.held_out_up_to, other_spec.held_out_up_to}
    common = min((limit for limit in limits if limit is not None), default=None)
    if common != spec.held_out_up_to:
        log.info("%s held out fewer nodes, so both runs are scored on only those.", other.saved.run)
    return _with_spec(run, spec, common), _with_spec(other, other_spec, common)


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
