"""`evaluate --log`: scoring the answers that a server logged, once their labels are known.

The model does not run again. Each label is matched with one logged answer, and the task scores those.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.worker import Group
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.store.updates.delta import row_reader
from dist_gnn.store.updates.delta_nodes import NodeIds
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.rows import Rows
from dist_gnn.tables.schema.definition import NO_TIME
from dist_gnn.tables.source import Source
from dist_gnn.tasks.objectives.objective import Labels

log = logging.getLogger("dist_gnn")

_BATCH_BYTES = 64 << 20  # so much of the log is matched with the labels at a time
_BATCH_FILES = 2000
_SEPARATOR = "\x1f"
_LEAST = torch.finfo(torch.float32).tiny


def _label_rows(predictor: Predictor, source: Source, is_about_edges: bool) -> Rows:
    """The rows of the table that have a label."""
    stored = predictor.stored
    definition = stored.target_relation if is_about_edges else stored.target_type
    rows = row_reader(stored).examples(definition, source, "label", labels=predictor.reader().label_text)
    if "label" not in rows.columns:
        rows.table.require("label")
    rows = rows.take(np.flatnonzero(rows.columns["label"].is_valid()))
    if not len(rows):
        raise UserError(f"{rows.name} has no labels. Add some.")
    if "time" in rows.columns:
        is_empty = rows.columns["time"].to_numpy() == NO_TIME
        rows.refuse("time", is_empty, "is empty. Give the `time` of the logged answer, or drop the column.")
    return rows


def _key_parts(stored: TargetedGraph, columns: Mapping[str, pa.Array]) -> list[pa.Array]:
    """What an answer and its label share, as text: the id or the two ends, and then any time."""
    ids = NodeIds(stored, drops_unknown=False, is_request=True)
    if "id" in columns:
        parts = [ids.text(stored.target.node_type, columns["id"])]
    else:
        ends = zip(stored.manifest.ends(stored.target.relation), ("src", "dst"), strict=True)
        parts = [ids.text(node_type, columns[end]) for node_type, end in ends]
        if stored.target_relation.direction == "undirected":
            parts = [pc.min_element_wise(*parts), pc.max_element_wise(*parts)]
    if "time" in columns:
        parts.append(pa.array(known_at_times(columns["time"])).cast(pa.string()))
    return parts


def _keys(stored: TargetedGraph, columns: Mapping[str, pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*_key_parts(stored, columns), _SEPARATOR)


def _answers(
    folder: Location, model: str, names: Sequence[str], by_model: Counter[str]
) -> Iterator[pa.Table]:
    """These columns of the model's answers, in batches. All models' answers are counted in `by_model`."""
    batch, size = list[pa.Table](), 0
    for name in folder.files():
        if not name.endswith(".parquet") or name.rpartition("/")[2].startswith((".", "_")):
            continue
        try:
            with (folder / name).open() as opened:
                file = pq.ParquetFile(opened)
                present = file.schema_arrow.names
                if not {"model", "answered_at"} <= set(present):
                    raise UserError(f"`serve --log` did not write {folder / name}. Move it, or check --log.")
                table = file.read([column for column in ("model", *names) if column in present])
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {folder / name}: {error}. Move it out of the log.") from None
        by_model.update({row["values"]: row["counts"] for row in table["model"].value_counts().to_pylist()})
        if len(table := table.filter(pc.equal(table["model"], model))):
            if missing := [column for column in names if column not in present]:
                raise UserError(f"{folder / name} has no column {missing[0]!r}. Check --log and --graph.")
            batch.append(table.select(names))
            size += table.get_total_buffer_size()
        if size > _BATCH_BYTES or len(batch) == _BATCH_FILES:
            yield pa.concat_tables(batch).combine_chunks()
            batch, size = [], 0
    if batch:
        yield pa.concat_tables(batch).combine_chunks()


def _first_of_each(answers: pa.Table) -> pa.Table:
    """For each `label_row`, its first answer. One with changed values counts only if there is no other."""
    answers = answers.sort_by([(name, "ascending") for name in ("label_row", "has_changes", "answered_at")])
    return answers.filter(np.diff(answers["label_row"].to_numpy(), prepend=-1) != 0)


def _outputs(answers: pa.Table, labels: Labels) -> Tensor:
    """The head's outputs that give these answers: the inverse of `Objective.predictions`."""
    if not labels.classes:
        return (torch.tensor(answers["label"].to_numpy())[:, None] - labels.mean) / labels.spread
    scores = torch.tensor(pc.list_flatten(answers["scores"]).to_numpy()).view(len(answers), -1).double()
    logits = scores.clamp(min=_LEAST).log()
    return logits - (1 - scores).clamp(min=_LEAST).log() if labels.several else logits


def logged_scores(predictor: Predictor, folder: Location, source: Source) -> dict[str, Any]:
    """The run's metrics on its answers in `folder`, against the labels in `source`."""
    saved, stored = predictor.saved, predictor.stored
    labels, task_name = saved.model_spec.labels, saved.model_spec.config.task
    if not task_name.endswith(("classification", "regression")):
        raise UserError(
            f"--log scores classification and regression, but this run's task is {task_name}. "
            "Add the later rows to the graph with `update`, and evaluate without --log."
        )
    task = saved.network().task  # with the fitted threshold
    rows = _label_rows(predictor, source, task.unit.name == "edges")
    key_names = [name for name in ("id", "src", "dst", "time") if name in rows.columns]
    keys = _keys(stored, rows.columns)
    is_repeat = pc.index_in(keys, keys).to_numpy() != np.arange(len(keys))
    rows.refuse(key_names[0], is_repeat, f"repeats a row. Keep one label for each {' and '.join(key_names)}.")

    by_model = Counter[str]()
    names = [*key_names, "scores" if labels.classes else "label", "answered_at", "has_changes"]
    kept, matched = list[pa.Table](), 0
    for batch in _answers(folder, saved.name, names, by_model):
        places = pc.index_in(_keys(stored, {name: batch[name].chunk(0) for name in key_names}), keys)
        batch = batch.append_column("label_row", places).filter(places.is_valid())
        matched += len(batch)
        kept = [_first_of_each(pa.concat_tables([*kept, batch]))]
    if not by_model:
        raise UserError(f"{folder} has no answers. Give the folder of `serve --log`.")
    own = by_model.pop(saved.name, 0)
    if not own:
        raise UserError(
            f"{folder} has no answer of this run's model, {saved.name}, but only of {listed(by_model)}. "
            "Give the run that was served."
        )
    if not matched:
        raise UserError(
            f"None of the {own:,} logged answers has a label in {rows.name}. "
            f"They are matched by {' and '.join(key_names)}, so check that those are as in the log."
            + (f" Another {sum(by_model.values()):,} answers are of other models." if by_model else "")
        )

    (answers,) = kept
    # In the order of the keys, so that the order of the labels does not move the interval.
    label_rows = answers["label_row"].to_numpy()
    order = pc.sort_indices(keys.take(label_rows)).to_numpy()
    answers, label_rows = answers.take(order), label_rows[order]
    if labels.has_times and "time" not in key_names and matched > len(answers):
        log.warning("%s has no `time`, so each label is matched with its first answer.", rows.name)
    entities = _key_parts(stored, rows.columns)[0].take(label_rows).dictionary_encode().indices
    targets = task.objective.targets(rows.columns["label"].take(label_rows))
    examples = replace(Examples.from_columns(np.arange(len(answers))), targets=targets)
    outputs = _outputs(answers, labels)
    figures = task.scores(outputs, examples, Group(), brief=False)
    score = figures.get(task.metric)
    estimate = task.estimate(score, outputs, examples, torch.tensor(entities.to_numpy()).long(), Group())
    return {
        "metric": task.metric,
        "score": score,
        "interval": estimate.interval,
        "count": len(answers),
        "left_out": {
            "repeats": matched - len(answers),
            "unlabelled": own - matched,
            "other_models": by_model.total(),
        },
        "unanswered_labels": len(keys) - len(answers),
    } | figures
